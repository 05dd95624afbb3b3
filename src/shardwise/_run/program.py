"""The user's functions, traced once: what is digested is exactly what then runs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.extend.core import ClosedJaxpr  # pyright: ignore[reportPrivateImportUsage]
from jax.ref import AbstractRef

from shardwise._compat import callback_function
from shardwise._run import structure
from shardwise._run.digest import function_digest
from shardwise._run.inputs import Inputs
from shardwise._run.leaves import Leaf, is_key, to_data, to_host
from shardwise._trace.jaxprs import find

# Under vmap, the draws of these generators depend on the first key of the batch.
_BATCH_DEPENDENT = ("rbg", "unsafe_rbg")
_SWITCHES = (jax.enable_x64, jax.threefry_partitionable)


class Key(NamedTuple):
    """The run's key. Members get raw keys if this one was given raw."""

    leaf: Leaf
    data: np.ndarray
    raw: bool

    @classmethod
    def of(cls, key: Any) -> "Key":
        is_array = isinstance(key, jax.Array | np.ndarray)
        raw = is_array and not is_key(key)
        if not is_array or (raw and not _is_raw_key(key)):
            found = Leaf.of(key) if is_array else type(key).__name__
            raise TypeError(
                f"`key` must be a key, but got {found}. Use jax.random.key."
            )
        typed = jax.random.wrap_key_data(jnp.asarray(key)) if raw else key
        if typed.shape:
            raise ValueError(
                f"`key` must be a single key, but got a batch of shape {typed.shape}. "
                "`run` derives each member's key. To choose them, pass inputs=keys."
            )
        return cls(Leaf.of(typed), to_host(typed), raw)


def _is_raw_key(array: Any) -> bool:
    words = jax.eval_shape(lambda: jax.random.PRNGKey(0)).shape
    return array.dtype == np.uint32 and array.shape[-len(words) :] == words


class Program:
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
            _refuse_batch_dependent(name, leaf)

        arguments = []
        if key:
            raw = jax.ShapeDtypeStruct(key.data.shape, key.data.dtype)
            arguments.append(raw if key.raw else key.leaf.abstract())
        if inputs.given:
            arguments.append(
                inputs.treedef.unflatten(x.abstract() for x in inputs.leaves)
            )
        traced, outputs = _trace(member, arguments)
        judge = _trace_valid(valid or _has_no_nan, outputs)

        types, self.treedef = jax.tree.flatten(outputs)
        self.leaves = [Leaf.of(x) for x in types]
        self.structure = structure.describe(outputs)
        _check_types(self.structure, types, [*traced.consts, *judge.consts])
        self._traced, self._judge = traced, judge if valid else None
        self.calls_python = _calls_python(traced) or _calls_python(judge)
        self.shared = (key.data if key else None, traced.consts, judge.consts)
        derive = key and functools.partial(_member_key, key.leaf, key.raw)
        self.function = _assemble(derive, inputs.leaves, traced, judge)
        self._settings = [(switch, switch.value) for switch in _SWITCHES]

    @functools.cached_property
    def digest(self) -> str:
        return function_digest(self._traced)

    @functools.cached_property
    def valid_digest(self) -> str | None:
        return None if self._judge is None else function_digest(self._judge)

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """Restore the settings of JAX under which the program was traced."""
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


def _refuse_batch_dependent(name: str, leaf: Leaf) -> None:
    if leaf.generator in _BATCH_DEPENDENT:
        raise ValueError(
            f"`{name}` uses the generator {leaf.generator!r}, whose draws depend on "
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


def _calls_python(closed: ClosedJaxpr) -> bool:
    """Whether it prints, or has a host callback besides those of `error_if`."""
    callbacks = map(callback_function, find(closed.jaxpr, {"pure_callback"}))
    homes = {getattr(f, "__module__", None) for f in callbacks}
    return bool(closed.effects or homes - {"equinox._errors"})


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
            Leaf.of(verdict) if hasattr(verdict, "dtype") else type(verdict).__name__
        )
        raise TypeError(
            "`valid` must return one boolean for one member's outputs, but it "
            f"returned {found}. Reduce it, for example with jnp.all."
        )
    return jaxpr


def _member_key(leaf: Leaf, raw: bool, data: jax.Array, index: jax.Array) -> jax.Array:
    key = jax.random.fold_in(leaf.wrap(data), index)
    return to_data(key) if raw else key


def _assemble(
    derive: Callable[..., jax.Array] | None,
    row_types: Sequence[Leaf],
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
