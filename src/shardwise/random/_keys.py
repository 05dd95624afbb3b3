"""Make keys by a generator's name, and register generators."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import ParamSpec, TypeVar

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np

from shardwise import _generators
from shardwise._jaxpr.types import is_key

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _accepting_our_names(
    function: Callable[_P, _R], parameter: str
) -> Callable[_P, _R]:
    signature = inspect.signature(function)

    @functools.wraps(function, assigned=("__name__", "__qualname__"))
    def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        bound = signature.bind(*args, **kwargs)
        for name in (parameter, "dtype"):
            if isinstance(bound.arguments.get(name), str):
                bound.arguments[name] = _generators.resolve(bound.arguments[name])
        return function(*bound.args, **bound.kwargs)

    wrapped.__doc__ = (
        f"`jax.random.{function.__name__}`, where `{parameter}` may also be the name "
        "of a registered generator."
    )
    return wrapped


key = _accepting_our_names(jax.random.key, "impl")
PRNGKey = _accepting_our_names(jax.random.PRNGKey, "impl")
wrap_key_data = _accepting_our_names(jax.random.wrap_key_data, "impl")
key_dtype = _accepting_our_names(jax.random.key_dtype, "impl_spec")


def key_impl(keys: jax.Array) -> Hashable:
    """`jax.random.key_impl`, which also gives a registered generator's name."""
    if is_key(keys):
        name = _generators.name_of(keys)
        if name in generators() and key_dtype(name) == keys.dtype:
            return name
    return jax.random.key_impl(keys)


def generators() -> tuple[str, ...]:
    """The names that `key(seed, impl=name)` accepts."""
    return _generators.names()


def register(
    name: str,
    *,
    key_shape: Sequence[int],
    seed: Callable[[jax.Array], jax.Array],
    split: Callable[[jax.Array, tuple[int, ...]], jax.Array],
    fold_in: Callable[[jax.Array, jax.Array], jax.Array],
    bits: Callable[[jax.Array, int, tuple[int, ...]], jax.Array],
) -> None:
    """Add a generator, so that `key(seed, impl=name)` makes typed keys of it.

    Each function is JAX code for one key `K`, a `uint32[key_shape]` array. Batches
    come from `jax.vmap`.

    Args:
        name: What `key`, `wrap_key_data` and stores call the generator.
        key_shape: The shape of one key's words, with at least one axis.
        seed: `seed(integer) -> K`.
        split: `split(K, shape) -> uint32[*shape, *key_shape]`.
        fold_in: `fold_in(K, uint32) -> K`.
        bits: `bits(K, bit_width, shape)`, an array of that shape whose dtype is the
            unsigned integer of 8, 16, 32 or 64 bits. It may raise
            `NotImplementedError` for widths other than 32.

    Raises:
        ValueError: If the name is taken, or a function returns the wrong shape.
        TypeError: If a function returns the wrong dtype.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"`name` must be a non-empty string, but got {name!r}.")
    words = _checked_key_shape(key_shape)
    functions = {"seed": seed, "split": split, "fold_in": fold_in, "bits": bits}
    for role, function in functions.items():
        if not callable(function):
            raise TypeError(f"`{role}` must be a function, but got {function!r}.")

    # JAX trusts these results, so they are checked at every trace, not only now.
    def checked(
        role: str, shape: Sequence[int], width: int, *args: object
    ) -> jax.Array:
        result = functions[role](*args)
        _check_result(f"`{role}` of generator {name!r}", result, tuple(shape), width)
        return jnp.asarray(result)

    parts: dict[str, Callable[..., jax.Array]] = {
        "seed": lambda x: checked("seed", words, 32, x),
        "split": lambda k, shape: checked("split", (*shape, *words), 32, k, shape),
        "fold_in": lambda k, data: checked("fold_in", words, 32, k, data),
        "random_bits": lambda k, n, shape: checked("bits", shape, n, k, n, shape),
    }
    jax.eval_shape(functools.partial(_exercise, parts), 0)
    impl = jax.extend.random.define_prng_impl(
        key_shape=words, name=name, tag=name, **parts
    )
    _generators.add(name, impl)


def _checked_key_shape(key_shape: Sequence[int]) -> tuple[int, ...]:
    expected = "`key_shape` must be one or more positive integers, such as (2,)"
    try:
        words = tuple(map(operator.index, key_shape))
    except TypeError:
        raise TypeError(f"{expected}, but got {key_shape!r}.") from None
    if not words or min(words) < 1:
        raise ValueError(f"{expected}, but got {key_shape!r}.")
    return words


def _check_result(
    what: str, result: jax.Array, shape: tuple[int, ...], width: int
) -> None:
    expected = f"{what} must return uint{width}{list(shape)}"
    if not hasattr(result, "dtype"):
        raise TypeError(f"{expected}, but it returned a {type(result).__name__}.")
    message = f"{expected}, but it returned {result.dtype}{list(result.shape)}."
    if result.dtype != np.dtype(f"uint{width}"):
        raise TypeError(message)
    if result.shape != shape:
        raise ValueError(message)


def _exercise(parts: dict[str, Callable[..., jax.Array]], x: jax.Array) -> None:
    seed, split, fold_in, random_bits = parts.values()
    words = seed(x)
    fold_in(words, x.astype(np.uint32))
    for shape in ((3,), (2, 5)):
        split(words, shape)
    for shape in ((), (3,), (2, 5)):
        random_bits(words, 32, shape)
    has_64 = jax.dtypes.canonicalize_dtype(np.uint64) == np.uint64
    for width in (8, 16, 64) if has_64 else (8, 16):
        with contextlib.suppress(NotImplementedError):
            random_bits(words, width, (3,))
