"""The user's functions, traced once: what is digested is exactly what then runs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.extend.core import Jaxpr
from jax.ref import AbstractRef

from shardwise._compat import ClosedJaxpr, callback_function
from shardwise._jaxpr.nesting import find, primitives

from ..serialise import structure
from ..serialise.leaves import LeafType, is_key, to_data, to_host
from .callbacks import CALLBACKS, Journal
from .digest import Identity, identify
from .inputs import Inputs, batches_itself
from .rewriting import map_equations, with_own_constants

# Under vmap, the draws of these generators depend on the first key of the batch.
_BATCH_DEPENDENT = ("rbg", "unsafe_rbg", "rng_bit_generator", "rng_uniform")
_SWITCHES = (jax.enable_x64, jax.threefry_partitionable)


class Key(NamedTuple):
    """The run's key. Members get raw keys if this one was given raw."""

    leaf: LeafType
    data: np.ndarray
    raw: bool

    @classmethod
    def of(cls, key: Any) -> "Key":
        is_array = isinstance(key, jax.Array | np.ndarray)
        raw = is_array and not is_key(key)
        if not is_array or (raw and not _is_raw_key(key)):
            found = LeafType.of(key) if is_array else type(key).__name__
            raise TypeError(
                f"`key` must be a key, but got {found}. Use jax.random.key."
            )
        typed = jax.random.wrap_key_data(jnp.asarray(key)) if raw else key
        if typed.shape:
            raise ValueError(
                f"`key` must be a single key, but got a batch of shape {typed.shape}. "
                "`run` derives each member's key. To choose them, pass inputs=keys."
            )
        return cls(LeafType.of(typed), to_host(typed), raw)


def _is_raw_key(array: Any) -> bool:
    words = jax.eval_shape(lambda: jax.random.PRNGKey(0)).shape
    return array.dtype == np.uint32 and array.shape[-len(words) :] == words


class Job:
    """One member, from its index and its row of inputs to its outputs.

    `function(index, rows, shared)` returns the data of each output leaf, and whether
    the member is valid. `shared` holds the key and all closed-over arrays.
    """

    def __init__(
        self,
        member: Callable[..., Any],
        key: Key | None,
        inputs: Inputs,
        valid: Callable[[Any], Any] | None,
    ):
        self.key = key
        self.inputs = inputs
        named = [("key", key.leaf)] if key else []
        for name, leaf in [*named, *zip(inputs.names, inputs.leaves)]:
            _refuse_batch_dependent(name, {leaf.generator})

        arguments = []
        if key:
            raw = jax.ShapeDtypeStruct(key.data.shape, key.data.dtype)
            arguments.append(raw if key.raw else key.leaf.abstract())
        if inputs.given:
            arguments.append(
                inputs.treedef.unflatten(x.abstract() for x in inputs.leaves)
            )
        traced, outputs = _trace(member, arguments)
        if batches_itself(outputs):
            raise TypeError(
                "`member` must not return a sparse matrix, or another node with its "
                "own rule for vmap: rows and statistics are kept array by array. "
                "Return `x.todense()`, or `(x.data, x.indices)`."
            )
        judge = _trace_valid(valid or _has_no_nan, outputs)

        types, self.treedef = jax.tree.flatten(outputs)
        self.leaves = [LeafType.of(x) for x in types]
        self.structure = structure.describe(outputs)
        _check_types(self.structure, types, [*traced.consts, *judge.consts])
        self.traced, self.judge = traced, judge if valid else None
        self.has_effects = bool(traced.effects or judge.effects)
        self.journal = Journal()
        self.shared = (key.data if key else None, traced.consts, judge.consts)
        derive = key and functools.partial(_member_key, key.leaf, key.raw)
        runnable = (
            map_equations(f, lambda eqn: self.journal.watch(with_own_constants(eqn)))
            for f in (traced, judge)
        )
        self.function = _assemble(derive, inputs.leaves, *runnable)
        self._settings = [(switch, switch.value) for switch in _SWITCHES]

    @functools.cached_property
    def identities(self) -> dict[str, Identity]:
        """Of `member` and, if it was given, `valid`. All processes must ask."""
        functions = {"member": self.traced, "valid": self.judge}
        found = {name: identify(f) for name, f in functions.items() if f is not None}
        for name, identity in found.items():
            _refuse_batch_dependent(name, identity.generators)
        return found

    @property
    def digest(self) -> str:
        return self.identities["member"].digest

    @property
    def valid_digest(self) -> str | None:
        return None if self.judge is None else self.identities["valid"].digest

    @property
    def is_proven(self) -> bool:
        """Whether the digests cover all that can change a row."""
        return not any(identity.unproven for identity in self.identities.values())

    @property
    def calls_python(self) -> bool:
        """Whether it may run Python, besides the callbacks of `error_if`."""
        found = (eqn for x in self._jaxprs for eqn in find(x, {"pure_callback"}))
        homes = {getattr(callback_function(eqn), "__module__", None) for eqn in found}
        others = bool(homes - {"equinox._errors"})
        return not self.is_proven or self.has_effects or others

    @property
    def may_raise(self) -> bool:
        """Whether a member's own code can end a computation."""
        used = {name for jaxpr in self._jaxprs for name in primitives(jaxpr)}
        return not (self.is_proven and used.isdisjoint({*CALLBACKS, "linear_solve"}))

    @property
    def _jaxprs(self) -> list[Jaxpr]:
        return [f.jaxpr for f in (self.traced, self.judge) if f is not None]

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """Restore the settings of JAX under which the job was traced."""
        with neutral_context(), contextlib.ExitStack() as stack:
            for switch, value in self._settings:
                stack.enter_context(switch(value))
            yield


@contextlib.contextmanager
def neutral_context() -> Iterator[None]:
    """Put aside the caller's mesh and `disable_jit`, which would change the trace."""
    try:
        no_mesh = jax.set_mesh(None)
    except ValueError:
        raise TypeError(
            "A run cannot be traced. Call it outside jit, grad and vmap, or use "
            "`ensemble` there."
        ) from None
    with no_mesh, jax.disable_jit(False):
        yield


def _refuse_batch_dependent(name: str, generators: Set[str | None]) -> None:
    if found := [x for x in _BATCH_DEPENDENT if x in generators]:
        raise ValueError(
            f"`{name}` uses the generator {found[0]!r}, whose draws depend on "
            "how members are batched, so a run could be neither resumed nor replayed. "
            "Use a counter-based one, such as threefry2x32 or philox4x32."
        )


def _trace(f: Callable[..., Any], arguments: Sequence[Any]) -> tuple[ClosedJaxpr, Any]:
    # JAX caches traces by function, so it would miss a global that has changed since.
    @functools.wraps(f, updated=())
    def afresh(*args: Any) -> Any:
        return f(*args)

    return jax.make_jaxpr(afresh, return_shape=True)(*arguments)


def _check_types(
    tree: structure.Structure, outputs: Sequence[Any], consts: Sequence[Any]
) -> None:
    if any(isinstance(jax.typeof(x), AbstractRef) for x in consts):
        raise TypeError(
            "`member` and `valid` must not close over a mutable `jax.Ref`, or a run "
            "could be neither resumed nor replayed. Close over `ref[...]`."
        )
    for path, x in zip(structure.paths(tree), outputs):
        if x.dtype == jax.dtypes.float0:
            raise TypeError(
                f"`{structure.show('outputs', path)}` must hold numbers or keys, but "
                "it is the gradient of an integer, which has no values. Leave it out."
            )


def _has_no_nan(outputs: Any) -> jax.Array:
    floats = (
        x for x in jax.tree.leaves(outputs) if jnp.issubdtype(x.dtype, jnp.inexact)
    )
    return ~functools.reduce(
        jnp.logical_or, (jnp.isnan(x).any() for x in floats), jnp.bool_(False)
    )


def _trace_valid(valid: Callable[[Any], Any], outputs: Any) -> ClosedJaxpr:
    try:
        jaxpr, verdict = _trace(valid, [outputs])
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise TypeError(
            "`valid` is traced like `member`, so it must be written in JAX: use "
            "jax.numpy, and `&`, `|` and `~` in place of `and`, `or` and `not`."
        ) from error
    if not (
        hasattr(verdict, "dtype") and verdict.dtype == bool and verdict.shape == ()
    ):
        found = (
            LeafType.of(verdict)
            if hasattr(verdict, "dtype")
            else type(verdict).__name__
        )
        raise TypeError(
            "`valid` must return one boolean for one member's outputs, but it "
            f"returned {found}. Reduce it, for example with jnp.all."
        )
    return jaxpr


def _member_key(
    leaf: LeafType, raw: bool, data: jax.Array, index: jax.Array
) -> jax.Array:
    key = jax.random.fold_in(leaf.wrap(data), index)
    return to_data(key) if raw else key


def _assemble(
    derive: Callable[..., jax.Array] | None,
    row_types: Sequence[LeafType],
    member: ClosedJaxpr,
    judge: ClosedJaxpr,
) -> Callable[..., Any]:
    def function(index: jax.Array, rows: list[jax.Array], shared: Any) -> Any:
        key_data, member_consts, judge_consts = shared
        keys = [derive(key_data, index)] if derive else []
        rows = [leaf.wrap(row) for leaf, row in zip(row_types, rows)]
        outputs = eval_jaxpr(member.jaxpr, member_consts, *keys, *rows)
        (is_valid,) = eval_jaxpr(judge.jaxpr, judge_consts, *outputs)
        return [to_data(jnp.asarray(x)) for x in outputs], is_valid

    return function
