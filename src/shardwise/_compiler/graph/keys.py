"""Defines JAX's key primitives by their generators' functions."""

from collections.abc import Callable
from math import prod
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from shardwise import _compat
from shardwise._generators import COUNTER_BASED

from ..parameters import ANY_ORDER, accepts
from ..unsupported import Unsupported
from . import tracing

_WORD = ((), np.dtype(np.uint32), False)


def _split_at(*words: Any, generator: str, size: int) -> Any:
    return COUNTER_BASED[generator].split_at(words[:-1], words[-1], size)


def _bits_at(*words: Any, generator: str, size: int, width: int, streams: int) -> Any:
    counter, key, index = COUNTER_BASED[generator], words[:-1], words[-1]
    if streams == 1:
        return counter.bits_at(key, index, size, width)
    return counter.streams_at(key, index, size, width, streams)


def _raw_at(*words: Any, generator: str, size: int) -> Any:
    return COUNTER_BASED[generator].raw_at(words[:-1], words[-1], size)


def _fold_in(*words: Any, generator: str) -> Any:
    return COUNTER_BASED[generator].fold_in(words[:-1], words[-1])


def _seed(seed: Any, *, generator: str) -> Any:
    return COUNTER_BASED[generator].seed(seed)


def generator_of(eqn: Any) -> Any:
    atom = eqn.outvars[0] if eqn.primitive.name == "random_seed" else eqn.invars[0]
    return _compat.key_generator(atom.aval.dtype)


def scalar_definition(eqn: Any) -> tuple[str, Any] | None:
    """For a counter-based generator: a node's name, and its function of words."""
    generator, name, params = generator_of(eqn), eqn.primitive.name, eqn.params
    if generator.name not in COUNTER_BASED or name in _SAMPLERS:
        return None
    words = (_WORD,) * (prod(generator.key_shape) + 1)
    known: dict[str, Any] = {"generator": generator.name}
    if name == "random_seed":
        seed = tracing.signature([eqn.invars[0].aval], scalar=True)
        return "scalar", tracing.trace(_seed, seed, known)
    if name == "random_fold_in":
        return "scalar", tracing.trace(_fold_in, words, known)
    known["size"] = prod(params["shape"])
    if name == "random_bits":
        known |= {"width": params["bit_width"], "streams": params.get("num_streams", 1)}
    draw = {"random_split": _split_at, "random_bits": _bits_at, "raw_bits": _raw_at}
    return "draw", tracing.trace(draw[name], words, known, [eqn.outvars[0].aval])


def _each(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    for _ in range(rank):
        function = jax.vmap(function)
    return function


def _wrap(words: Any, generator: Any) -> Any:
    return jax.random.wrap_key_data(words, impl=generator)


def _any_seed(seed: Any, *, impl: Any) -> Any:
    return _wrap(_each(impl.seed, seed.ndim)(seed), impl)


@accepts("out_sharding")
def _any_split(key: Any, *, shape: tuple[int, ...]) -> Any:
    generator = _compat.key_generator(key.dtype)
    split = _each(lambda words: generator.split(words, shape), key.ndim)
    return _wrap(split(jax.random.key_data(key)), generator)


def _any_fold_in(key: Any, data: Any) -> Any:
    generator = _compat.key_generator(key.dtype)
    shape = jnp.broadcast_shapes(key.shape, data.shape)
    words = jax.random.key_data(jnp.broadcast_to(key, shape))
    fold_in = _each(generator.fold_in, len(shape))
    return _wrap(fold_in(words, jnp.broadcast_to(data, shape)), generator)


@accepts("out_sharding", order=ANY_ORDER)
def _any_bits(
    key: Any, *, bit_width: int, shape: tuple[int, ...], num_streams: int = 1
) -> Any:
    generator = _compat.key_generator(key.dtype)

    def bits(words: Any) -> Any:
        return _compat.generator_bits(generator, words, bit_width, shape, num_streams)

    return _each(bits, key.ndim)(jax.random.key_data(key))


def _any_raw_bits(key: Any, *, shape: tuple[int, ...]) -> NoReturn:
    raise Unsupported("lanes have it for JAX's counter-based generators only")


@accepts("out_sharding")
def _gamma(key: Any, a: Any, *, log_space: bool) -> Any:
    return _compat.gamma_draws(key, a, log_space=log_space)


@accepts("out_sharding")
def _poisson(key: Any, rate: Any, *, dtype: np.dtype) -> Any:
    return _compat.poisson_draws(key, rate, dtype=dtype)


_SAMPLERS = {"random_gamma": _gamma, "random_poisson": _poisson}
# For any generator, on whole arrays. `scalar_definition` reads the same parameters.
ARRAY_DEFINITIONS: dict[str, Callable[..., Any]] = {
    "random_seed": _any_seed,
    "random_split": _any_split,
    "random_fold_in": _any_fold_in,
    "random_bits": _any_bits,
    "raw_bits": _any_raw_bits,
    **_SAMPLERS,
}
