"""The user's functions, traced once: what is digested is exactly what then runs."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.extend.core import Jaxpr, JaxprEqn
from jax.ref import AbstractRef
from jax.typing import ArrayLike

from shardwise._compat import ClosedJaxpr
from shardwise._jaxpr.control import CALLBACKS
from shardwise._jaxpr.conversions import Renewal
from shardwise._jaxpr.editing import map_equations, with_children
from shardwise._jaxpr.nesting import find
from shardwise._jaxpr.types import PyTree, is_inexact

from ..grid import Grid
from ..members import Members
from ..serialise import structure
from ..serialise.leaves import LeafType, Shaped, to_data
from . import points
from .callbacks import Journal, is_error_ifs
from .digest import Identity, identify
from .inputs import Inputs, batches_itself
from .key import RunKey, refuse_batch_dependent

# `replay` compiles on its first call, which may be under other values of these.
_SWITCHES = (jax.enable_x64, jax.threefry_partitionable)

MemberFunction: TypeAlias = Callable[..., PyTree]
Validity: TypeAlias = Callable[[PyTree], ArrayLike]


class Recipe:
    """One member, from its index and its row of inputs to its outputs.

    `function(index, rows, shared)` returns the data of each output leaf, and whether
    the member is valid. `shared` holds the key, the grid and all closed-over arrays.

    In a sweep, `prepare(index, shared)` first makes the key and the point's values,
    which `function` takes in place of the index. Inside the member that work would be
    repeated by a whole vector whenever one of its lanes is refilled.
    """

    def __init__(
        self,
        member: MemberFunction,
        key: RunKey | None,
        inputs: Inputs,
        valid: Validity | None,
        grid: Grid = Grid(),  # noqa: B008
    ):
        self.key = key
        self.grid = grid
        self.inputs = inputs
        named = [("key", key.leaf)] if key else []
        for name, leaf in [*named, *zip(inputs.names, inputs.leaves)]:
            refuse_batch_dependent(name, {leaf.generator})

        arguments = [key.abstract()] if key else []
        arguments += [inputs.abstract()] if inputs.given else []
        axes = points.axes(grid)
        types = [LeafType.of(axis.values, skip=1).abstract() for axis in axes]
        traced, outputs = _trace(member, arguments, dict(zip(grid.coordinates, types)))
        if batches_itself(outputs):
            raise TypeError(
                "`member` must not return a sparse matrix, or another node with its "
                "own rule for vmap: rows and statistics are kept array by array. "
                "Return `x.todense()`, or `(x.data, x.indices)`."
            )
        judge = _trace_valid(_has_no_nan if valid is None else valid, outputs)

        types, self.treedef = jax.tree.flatten(outputs)
        self.leaves = [LeafType.of(x) for x in types]
        self.structure = structure.describe(outputs)
        _check_types(self.structure, types, [*traced.consts, *judge.consts])
        # The default judge is ours, so it is not digested, and no store depends on it.
        self.traced = {"member": traced} | ({} if valid is None else {"valid": judge})
        self.has_effects = bool(traced.effects or judge.effects)
        self.journal = Journal()
        self.shared = (key.data if key else None, axes, traced.consts, judge.consts)
        edit = lambda e: self.journal.watch(with_children(e, _with_own_constants))
        runnable = (map_equations(f, edit).jaxpr for f in (traced, judge))
        self.function = _assemble(key, inputs.leaves, *runnable)
        self.prepare = _assemble_preparation(key) if axes else None
        self._settings = [(switch, switch.value) for switch in _SWITCHES]

    def indices(self, members: Members) -> list[np.ndarray]:
        """What tells `function` which members to run, `by_point`."""
        if not self.grid.shape:
            return [np.arange(members.span.start, members.span.stop, dtype=np.uint32)]
        return list(members.by_point())

    @property
    def signature(self) -> object:
        """Equal for recipes whose `function` can be one compiled code."""
        return self.identities, self.key and self.key.leaf, self.grid.shape

    @functools.cached_property
    def identities(self) -> dict[str, Identity]:
        """Of `member` and, if it was given, `valid`. All processes must ask."""
        found = {name: identify(f) for name, f in self.traced.items()}
        for name, identity in found.items():
            refuse_batch_dependent(name, identity.generators)
        return found

    def digest(self, name: Literal["member", "valid"]) -> str | None:
        return self.identities[name].digest if name in self.traced else None

    @property
    def is_proven(self) -> bool:
        """Whether the digests cover all that can change a row."""
        return not any(identity.unproven for identity in self.identities.values())

    @property
    def calls_python(self) -> bool:
        """Whether it may run Python, besides the callbacks of `error_if`."""
        # A callback whose result is unused is not in the digest, yet it may be called.
        others = not all(map(is_error_ifs, self._find({"pure_callback"})))
        return not self.is_proven or self.has_effects or others

    @property
    def may_raise(self) -> bool:
        """Whether a member's own code can end a computation."""
        # Lineax's solve has an `error_if`, which shows only once it is lowered.
        return not self.is_proven or bool(self._find(CALLBACKS | {"linear_solve"}))

    def _find(self, names: Set[str]) -> list[JaxprEqn]:
        return [eqn for f in self.traced.values() for eqn in find(f.jaxpr, names)]

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """Restore the settings of JAX under which the recipe was traced."""
        with neutral_context(), contextlib.ExitStack() as stack:
            for switch, value in self._settings:
                stack.enter_context(switch(value))
            yield


@contextlib.contextmanager
def neutral_context() -> Iterator[None]:
    """Put aside the caller's mesh and `disable_jit`, which would change the trace."""
    try:
        no_mesh = jax.set_mesh(None)
    except ValueError:  # JAX lets no mesh be set inside a trace.
        raise TypeError(
            "A run cannot be traced. Call it outside jit, grad and vmap, or use "
            "`ensemble` there."
        ) from None
    with no_mesh, jax.disable_jit(False):
        yield


def _trace(
    f: MemberFunction, arguments: Sequence[PyTree], keywords: Mapping[str, PyTree]
) -> tuple[ClosedJaxpr, PyTree]:
    # JAX caches traces by function, so it would miss a global that has changed since.
    @functools.wraps(f, updated=())
    def afresh(*args: PyTree, **named: Mapping[str, PyTree]) -> PyTree:
        return f(*args, **named.get("point", {}))

    # JAX would sort plain keywords, and so change the order of the jaxpr's inputs.
    named = {"point": collections.OrderedDict(keywords)} if keywords else {}
    jaxpr, outputs = jax.make_jaxpr(afresh, return_shape=True)(*arguments, **named)
    return Renewal(f).jaxpr(jaxpr), outputs


def _check_types(
    tree: structure.Structure, outputs: Sequence[Shaped], consts: Sequence[object]
) -> None:
    if any(isinstance(jax.typeof(x), AbstractRef) for x in consts):
        raise TypeError(
            "`member` and `valid` must not close over a mutable `jax.Ref`, or a run "
            "could be neither resumed nor replayed. Close over `ref[...]`."
        )
    for name, x in zip(structure.labels("outputs", tree), outputs):
        if x.dtype == jax.dtypes.float0:
            raise TypeError(
                f"`{name}` must hold numbers or keys, but it is the gradient of an "
                "integer, which has no values. Leave it out."
            )


def _has_no_nan(outputs: PyTree) -> jax.Array:
    floats = filter(is_inexact, jax.tree.leaves(outputs))
    nans = (jnp.isnan(x).any() for x in floats)
    return ~functools.reduce(jnp.logical_or, nans, jnp.bool_(False))


def _trace_valid(valid: Validity, outputs: PyTree) -> ClosedJaxpr:
    try:
        jaxpr, verdict = _trace(valid, [outputs], {})
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise TypeError(
            "`valid` is traced like `member`, so it must be written in JAX: use "
            "jax.numpy, and `&`, `|` and `~` in place of `and`, `or` and `not`."
        ) from error
    is_array = hasattr(verdict, "dtype")
    found = LeafType.of(verdict) if is_array else type(verdict).__name__
    if found != LeafType((), np.dtype(bool)):
        raise TypeError(
            "`valid` must return one boolean for one member's outputs, but it "
            f"returned {found}. Reduce it, for example with jnp.all."
        )
    return jaxpr


def _with_own_constants(closed: ClosedJaxpr) -> ClosedJaxpr:
    """An inner `jit` refers to the caller's NumPy arrays, which may change later."""
    if not any(isinstance(x, np.ndarray) for x in closed.consts):
        return closed
    copies = [np.array(x) if isinstance(x, np.ndarray) else x for x in closed.consts]
    return ClosedJaxpr(closed.jaxpr, copies)


# Compiled code outlives its recipe, so these are no methods: they must not hold inputs.
def _assemble_preparation(key: RunKey | None) -> MemberFunction:
    def prepare(index: list[jax.Array], shared: PyTree) -> PyTree:
        (point, replicate), (key_data, axes, _, _) = index, shared
        values, words = points.look_up(axes, point)
        return [key.for_member(key_data, [*words, replicate])] if key else [], values

    return prepare


def _assemble(
    key: RunKey | None,
    row_types: Sequence[LeafType],
    member: Jaxpr,
    judge: Jaxpr,
) -> MemberFunction:
    def function(own: PyTree, rows: list[jax.Array], shared: PyTree) -> PyTree:
        key_data, axes, member_consts, judge_consts = shared
        if axes:
            keys, values = own
        else:
            keys, values = [key.for_member(key_data, own)] if key else [], []
        rows = [leaf.wrap(row) for leaf, row in zip(row_types, rows)]
        outputs = eval_jaxpr(member, member_consts, *keys, *rows, *values)
        (is_valid,) = eval_jaxpr(judge, judge_consts, *outputs)
        return [to_data(jnp.asarray(x)) for x in outputs], is_valid

    return function
