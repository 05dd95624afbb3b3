"""Trace one member, once for each kind of call. Nothing here touches a device."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.api_util import debug_info
from jax.core import ShapedArray, Tracer
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.sharding import NamedSharding

from shardwise._compat import weakref_lru_cache
from shardwise._compiler import Settings
from shardwise._jaxpr.conversions import Renewal
from shardwise._jaxpr.editing import build
from shardwise._jaxpr.hashing import closed_fingerprint
from shardwise._jaxpr.nesting import primitives
from shardwise._jaxpr.tracing import trace
from shardwise._jaxpr.types import Aval, aval_of, avals_of, plain_type
from shardwise._regions import MapJob, Plan, Report, Variation, describe, plan_for

from ..devices import placement
from ..keys import is_tracked
from ..layout import Layout
from ..primitive import pruned
from .arguments import Skeleton
from .axes import Argument, place_members
from .options import Options
from .prelude import Mapped, split_prelude

# Closed-over arrays up to this size stay in the jaxpr, where a compiler can fold them.
_SMALL = 256
# They cannot cross from one region to the next.
_REFERENCES = "the member uses mutable references"


class UnboundAxisError(ValueError, NameError):
    """A member used a collective over an axis that nothing names."""


class Unstaged(NamedTuple):
    """A member that only plain vmap can run."""

    size: int
    reason: str


@dataclasses.dataclass(frozen=True, eq=False)
class Staged:
    """A traced member. Its operands are the closed-over arrays, then the arguments."""

    prelude: Mapped | None
    members: Mapped
    in_axes: tuple[int | None, ...]
    out_axes: tuple[int | None, ...]
    results: Skeleton

    @property
    def layout(self) -> Layout:
        return self.members.layout

    def parts(self) -> list[Mapped]:
        return list(filter(None, [self.prelude, self.members]))

    def _jobs(self) -> list[MapJob]:
        needed = (pruned(*part) for part in self.parts())
        return [layout.job(jaxpr) for jaxpr, layout, _ in needed]

    def plans(self) -> list[Plan]:
        return [plan_for(job, self.layout.platform) for job in self._jobs()]

    def explain(self) -> Report:
        layout = self.layout
        return describe(self._jobs(), layout.platform, layout.devices, layout.heading())


def _trace(
    options: Options,
    call: Skeleton,
    avals: Sequence[Aval],
    leaves: Sequence[Argument],
    size: int,
) -> tuple[Jaxpr, list[Array], Skeleton]:
    """One member's jaxpr, the arrays that it closes over, and its results' skeleton."""
    found: list[Skeleton] = []

    def member(*traced: Array) -> list[Array]:
        rest, arrays = options.apply(call, traced)
        found.append(rest)
        return arrays

    rows = [
        plain_type(a, tuple(n for i, n in enumerate(a.shape) if i != leaf.axis))
        for a, leaf in zip(avals, leaves)
    ]
    names = tuple(leaf.name.strip("`") for leaf in leaves)
    origin = debug_info("ensemble", options.member, (), {})
    try:
        return *trace(member, rows, {options.axis: size}, origin, names), found[0]
    except NameError as error:
        # JAX raises a bare one for an axis. Python's own carry the variable's name.
        if type(error) is not NameError or error.name is not None:
            raise
        raise UnboundAxisError(
            f"The member uses a collective, but axis_name={options.axis_name!r} does "
            f"not name its axis ({str(error).split('.')[0]}).\nPass that name to "
            "`ensemble` as `axis_name`."
        ) from error


def _uses_references(jaxpr: Jaxpr) -> bool:
    made = [*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    is_plain = all(isinstance(var.aval, ShapedArray) for var in made)
    return not (is_plain and primitives(jaxpr).isdisjoint({"new_ref", "empty_ref"}))


def _keep_small(jaxpr: Jaxpr, values: list[Array]) -> tuple[ClosedJaxpr, list[Array]]:
    """Close `jaxpr` over the small, plain `values`. The others remain its operands."""
    small = {
        var: x
        for var, x in zip(jaxpr.invars, values)
        if not (isinstance(x, Tracer) or placement.sharding_of(x))
        and not (aval_of(var).size > _SMALL or is_tracked(var.aval))
    }
    invars = [var for var in jaxpr.invars if var not in small]
    operands = [x for var, x in zip(jaxpr.invars, values) if var not in small]
    return build(jaxpr, small, invars, jaxpr.eqns, jaxpr.outvars), operands


def _unstaged(options: Options, size: int, reason: str) -> Unstaged:
    if options.backend == "lanes":
        raise ValueError(
            f'backend="lanes" cannot run this member: {reason}.\n'
            'Pass backend="auto" to leave it to XLA.'
        )
    return Unstaged(size, reason)


@weakref_lru_cache
def _stage(
    options: Options,
    call: Skeleton,
    avals: tuple[Aval, ...],
    shardings: tuple[NamedSharding | None, ...],
    settings: Settings,
) -> tuple[Staged, list[Array]] | Unstaged:
    call, leaves, size = options.members(call, avals)
    if not all(isinstance(aval, ShapedArray) for aval in avals):
        return _unstaged(options, size, _REFERENCES)
    lengths = size, *(n for aval in avals for n in aval.shape)
    if any(map(jax.export.is_symbolic_dim, lengths)):
        return _unstaged(options, size, "a shape is symbolic")
    jaxpr, consts, results = _trace(options, call, avals, leaves, size)
    if _uses_references(jaxpr):
        return _unstaged(options, size, _REFERENCES)

    renewal = Renewal(options.member, call.static)
    closed, consts = _keep_small(jaxpr, renewal.constants(consts))
    closed = renewal.jaxpr(closed)
    in_axes = (None,) * len(consts) + tuple(leaf.axis for leaf in leaves)
    mapped = tuple(axis is not None for axis in in_axes)
    varies = Variation(options.axis, pooled=True)(closed, mapped)
    types = avals_of(closed.jaxpr.outvars)
    results, out_axes = place_members(results, types, options.out_axes, varies, size)
    # vmap accepts such a result as shared, but a kernel has one for each member.
    apart = Variation(options.axis, pooled=False, unchecked=True)(closed, mapped)
    if any(bit and axis is None for bit, axis in zip(apart, out_axes)):
        reason = "a shared result comes from Equinox's `unvmap_*`"
        return _unstaged(options, size, reason)
    inputs = [(leaf.name, s, leaf.axis) for leaf, s in zip(leaves, shardings)]
    inputs += [("A closed-over array", placement.sharding_of(x), None) for x in consts]
    layout = Layout(
        size=size,
        mapped=mapped,
        out_mapped=tuple(axis is not None for axis in out_axes),
        axis=options.axis,
        backend=options.backend,
        placement=placement.choose(options.mesh, inputs),
        settings=settings,
        record=options.record,
        meter=options.meter(size),
    )
    staged = Staged(*split_prelude(closed, layout), in_axes, tuple(out_axes), results)
    staged.plans()  # Planning finds the remaining mistakes, before any work starts.
    return staged, consts


def stage(
    options: Options, call: Skeleton, traced: Sequence[Array], settings: Settings
) -> tuple[Staged, list[Array]] | Unstaged:
    """Trace the member for arrays like `traced`, and give those that it closes over."""
    shardings = tuple(map(placement.sharding_of, traced))
    return _stage(options, call, tuple(map(jax.typeof, traced)), shardings, settings)


@dataclasses.dataclass(frozen=True)
class _Alike:
    """Equal to another whose results are the same. Its derivatives may differ."""

    program: Hashable
    staged: Staged = dataclasses.field(compare=False)


@weakref_lru_cache
def _first_alike(_: Options, alike: _Alike) -> Staged:
    return alike.staged


@weakref_lru_cache
def _program(staged: Staged) -> Hashable:
    traces = ((closed_fingerprint(jaxpr), layout) for jaxpr, layout in staged.parts())
    return tuple(traces), staged.in_axes, staged.out_axes, staged.results


def compiled_before(first: Options, staged: Staged) -> Staged:
    """An earlier trace that computes the same, since a change may not bear on it."""
    return _first_alike(first, _Alike(_program(staged), staged))
