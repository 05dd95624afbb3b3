"""Trace one member, once for each kind of call."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.api_util import debug_info
from jax.core import ShapedArray, Tracer
from jax.extend.core import ClosedJaxpr, Jaxpr

from shardwise._compat import weakref_lru_cache
from shardwise._jaxpr.closures import State, Watch
from shardwise._jaxpr.editing import build
from shardwise._jaxpr.hashing import closed_fingerprint
from shardwise._jaxpr.nesting import primitives_in
from shardwise._jaxpr.tracing import trace
from shardwise._jaxpr.types import plain_type
from shardwise._regions import Variation

from ..devices import placement
from ..keys import is_tracked
from ..layout import UNNAMED_AXIS, Layout
from .arguments import (
    Call,
    Leaf,
    broadcast_axes,
    by_own_rules,
    find_members,
    split_result,
)
from .launching import Staged
from .prelude import split_prelude

# Closed-over arrays up to this size stay in the jaxpr, where a compiler can fold them.
_SMALL = 256
# They cannot cross from one region to the next.
_REFERENCES = "the member uses mutable references"


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """The arguments of `ensemble`. Traces are cached for one such object.

    Attributes:
        first: If this took another's place when something changed, the first of them.
        watch: What its traces may have read.
    """

    member: Callable[..., Any]
    in_axes: Any
    out_axes: Any
    axis_name: Hashable | None
    mesh: Any
    backend: str
    record: bool = False
    first: "Options | None" = None
    watch: Watch = dataclasses.field(default_factory=Watch, init=False)

    def renewed(self) -> "Options":
        """The same arguments, without their traces."""
        return dataclasses.replace(self, first=self.first or self)

    def apply(self, call: Call, traced: Sequence[Any]) -> Any:
        """Call the member. When recording, the last result stands for its failure."""
        args, kwargs = call.rebuild(traced)
        with self.watch.tracing(self.member, *State([args, kwargs]).code):
            outputs = self.member(*args, **kwargs)
        return (outputs, False) if self.record else outputs


class UnboundAxisError(ValueError, NameError):
    """A member used a collective over an axis that nothing names."""


def _parameters(member: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(member).parameters.values()
    except (TypeError, ValueError):  # Some built-in callables have no signature.
        return []
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def members_of(
    options: Options, call: Call, avals: Sequence[Any]
) -> tuple[Call, list[Leaf], int]:
    return find_members(call, avals, options.in_axes, _parameters(options.member))


def _trace_member(
    options: Options,
    call: Call,
    avals: Sequence[Any],
    names: tuple[str, ...],
    axis: Hashable,
    size: int,
) -> tuple[Jaxpr, list[Any], Call]:
    """One member's jaxpr, the arrays it closes over, and its results' structure."""
    found = []

    def member(*traced: Any) -> list[Any]:
        rest, leaves = split_result(options.apply(call, traced))
        found.append(rest)
        return leaves

    origin = debug_info("ensemble", options.member, (), {})
    try:
        return *trace(member, avals, {axis: size}, origin, names), found[0]
    except NameError as error:
        if "unbound axis name" not in str(error):
            raise
        raise UnboundAxisError(
            f"The member uses a collective, but axis_name={options.axis_name!r} does "
            f"not name its axis ({str(error).split('.')[0]}).\nPass that name to "
            "`ensemble` as `axis_name`."
        ) from error


def _keep_small(jaxpr: Jaxpr, values: list[Any]) -> tuple[ClosedJaxpr, list[Any]]:
    """Close `jaxpr` over the small, plain `values`. The others remain its operands."""
    small = {
        var: x
        for var, x in zip(jaxpr.invars, values)
        if not (isinstance(x, Tracer) or placement.sharding_of(x))
        and not (jnp.size(x) > _SMALL or is_tracked(var.aval))
    }
    invars = [var for var in jaxpr.invars if var not in small]
    operands = [x for var, x in zip(jaxpr.invars, values) if var not in small]
    return build(jaxpr, small, invars, jaxpr.eqns, jaxpr.outvars), operands


def _output_axes(
    options: Options, rest: Call, jaxpr: ClosedJaxpr, varies: Sequence[bool], size: int
) -> tuple[Call, list[int | None]]:
    """The structure of all members' results, and the members' axis in each array."""
    out_tree = rest.treedef
    try:
        axes = broadcast_axes(options.out_axes, out_tree)
    except ValueError as error:
        raise ValueError(
            f"`out_axes` must be a prefix of the member's result, but "
            f"{options.out_axes!r} is not a prefix of {out_tree}.\nGive one int for "
            "all results, or a pytree of ints and None with their structure."
        ) from error
    avals: Any = jaxpr.out_avals
    paths = jax.tree.leaves_with_path(out_tree.unflatten(range(len(axes))))
    arrays = [(path, axes[i]) for path, i in paths if rest.static[i] is None]
    rest, axes = by_own_rules(rest, avals, [axis for _, axis in arrays], size)
    for i, (path, _) in enumerate(arrays):
        name, axis, rank = (
            f"`result{jax.tree_util.keystr(path)}`",
            axes[i],
            avals[i].ndim,
        )
        if axis is None and varies[i]:
            raise ValueError(
                f"`out_axes` is None for {name}, but it differs between members.\nGive "
                "it an axis, or combine the members' values with `jax.lax.pmean`."
            )
        if axis is not None and not -rank - 1 <= axis <= rank:
            raise ValueError(
                f"`out_axes` puts the members of {name} on axis {axis}, but one "
                f"member's has shape {avals[i].shape}.\nUse {-rank - 1} to {rank}."
            )
    return rest, axes


def _left_to_vmap(options: Options, reason: str) -> str:
    if options.backend == "lanes":
        raise ValueError(
            f'backend="lanes" cannot run this member: {reason}.\n'
            'Pass backend="auto" to leave it to XLA.'
        )
    return reason


@weakref_lru_cache
def stage(
    options: Options,
    call: Call,
    types: tuple[tuple[Any, Any], ...],
    settings: Any,
) -> tuple[Staged, list[Any]] | str:
    """Trace the member, and give the arrays that it closes over.

    `types` has each traced leaf's type and sharding. For a member that only plain
    vmap can run, the result is the reason.
    """
    avals, shardings = zip(*types) if types else ((), ())
    call, leaves, size = members_of(options, call, avals)
    if not all(isinstance(aval, ShapedArray) for aval in avals):
        return _left_to_vmap(options, _REFERENCES)
    if any(jax.export.is_symbolic_dim(n) for aval in avals for n in aval.shape):
        return _left_to_vmap(options, "a shape is symbolic")
    axis = UNNAMED_AXIS if options.axis_name is None else options.axis_name
    rows = [
        plain_type(a, tuple(n for i, n in enumerate(a.shape) if i != leaf.axis))
        for a, leaf in zip(avals, leaves)
    ]
    names = tuple(leaf.name.strip("`") for leaf in leaves)
    jaxpr, consts, rest = _trace_member(options, call, rows, names, axis, size)
    made = [*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    inside = any(primitives_in(eqn) & {"new_ref", "empty_ref"} for eqn in jaxpr.eqns)
    if inside or not all(isinstance(var.aval, ShapedArray) for var in made):
        return _left_to_vmap(options, _REFERENCES)

    closed, consts = _keep_small(jaxpr, consts)
    in_axes = [None] * len(consts) + [leaf.axis for leaf in leaves]
    mapped = tuple(axis is not None for axis in in_axes)
    varies = Variation(axis, pooled=True)(closed, mapped)
    rest, out_axes = _output_axes(options, rest, closed, varies, size)
    apart = Variation(axis, pooled=False, unchecked=True)(closed, mapped)
    if any(bit and axis is None for bit, axis in zip(apart, out_axes)):
        return _left_to_vmap(options, "a shared result comes from Equinox's `unvmap_*`")
    inputs = [(leaf.name, s, leaf.axis) for leaf, s in zip(leaves, shardings)]
    inputs += [("A closed-over array", placement.sharding_of(x), None) for x in consts]
    layout = Layout(
        size=size,
        mapped=mapped,
        out_mapped=tuple(axis is not None for axis in out_axes),
        axis=axis,
        backend=options.backend,
        placement=placement.choose(options.mesh, inputs),
        settings=settings,
        record=options.record,
    )
    staged = Staged(*split_prelude(closed, layout), in_axes, out_axes, rest)
    staged.plans()  # Planning finds the remaining mistakes, before any work starts.
    return staged, consts


@dataclasses.dataclass(frozen=True)
class _Known:
    """Equal to another whose results are the same. Its derivatives may differ."""

    program: Hashable
    staged: Staged = dataclasses.field(compare=False)


@weakref_lru_cache
def _first_known(_: Options, known: _Known) -> Staged:
    return known.staged


@weakref_lru_cache
def _program(staged: Staged) -> Hashable:
    parts = filter(None, [staged.prelude, staged.members])
    traces = tuple((closed_fingerprint(jaxpr), layout) for jaxpr, layout in parts)
    return traces, tuple(staged.in_axes), tuple(staged.out_axes), staged.structure


def compiled_before(first: Options, staged: Staged) -> Staged:
    """An earlier trace that computes the same, since a change may not bear on it."""
    return _first_known(first, _Known(_program(staged), staged))
