"""JAX's key primitives, by their generators' functions.

A counter-based generator gives any one element from the key's words and its position,
so a draw needs no array. Any other generator is traced on whole arrays.
"""

from collections.abc import Callable
from functools import wraps
from math import prod
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from shardwise import _compat
from shardwise._generators import BLOCK_FUNCTIONS, COUNTER_BASED, Words
from shardwise._jaxpr.types import Aval, avals_of, is_key, is_rbg

from ...registry import (
    ANY_ORDER,
    Accepted,
    Unsupported,
    elementwise,
    harmless,
    structure,
)
from ...registry.parameters import Function
from ..definitions import Definition, Kind, by_function
from ..nodes import part_dtypes
from ..tracing import signature, trace

_WORD = ((), np.dtype(np.uint32), False)
_SHARDED = harmless("out_sharding")
Shape = tuple[int, ...]

# JAX binds these itself wherever a generator is traced on whole arrays.
for _name, _block in BLOCK_FUNCTIONS.items():
    elementwise(_name)(_block)


def _key_type(eqn: JaxprEqn) -> Aval:
    return next(filter(is_key, avals_of((*eqn.invars, *eqn.outvars))))


def _by_words(
    kind: Kind, function: Function, eqn: JaxprEqn, **params: object
) -> Definition:
    key, results = _key_type(eqn), avals_of(eqn.outvars)
    if is_key(eqn.invars[0].aval):
        # After the key's words comes one more: a position, or the data to fold in.
        operands = (_WORD,) * (len(part_dtypes(key.dtype)) + 1)
    else:
        operands = signature(avals_of(eqn.invars), scalar=True)
    known = {"generator": _compat.key_generator(key.dtype).name, **params}
    return Definition(kind, (trace(function, operands, known, results),))


def _key_primitive(
    name: str, words: tuple[Kind, Function] | None = None, accepts: Accepted = _SHARDED
) -> Callable[[Function], None]:
    """Registers a function of whole arrays, and one of `words` to use where it can."""

    def register(whole: Function) -> None:
        @structure(name, accepts=accepts)
        @wraps(whole)  # The registry takes the parameters from its signature.
        def define(eqn: JaxprEqn, **params: object) -> Definition:
            dtype = _key_type(eqn).dtype
            if is_rbg(dtype):
                raise Unsupported(
                    "under vmap, rbg draws depend on the first key of the batch"
                )
            if words and _compat.key_generator(dtype).name in COUNTER_BASED:
                return _by_words(*words, eqn, **params)
            return by_function(Kind.CALL, whole, eqn, params)

    return register


def _each(function: Callable[..., Array], rank: int) -> Callable[..., Array]:
    for _ in range(rank):
        function = jax.vmap(function)
    return function


def _seed_words(seed: Array, *, generator: str, impl: object) -> Words:
    return COUNTER_BASED[generator].seed(seed)


@_key_primitive("random_seed", (Kind.SCALAR, _seed_words))
def _seed(seed: Array, *, impl: Any) -> Array:
    return jax.random.wrap_key_data(_each(impl.seed, seed.ndim)(seed), impl=impl)


def _split_at(*words: Array, generator: str, shape: Shape) -> Words:
    return COUNTER_BASED[generator].split_at(words[:-1], words[-1], prod(shape))


@_key_primitive("random_split", (Kind.DRAW, _split_at))
def _split(key: Array, *, shape: Shape) -> Array:
    generator = _compat.key_generator(key.dtype)
    split = _each(lambda words: generator.split(words, shape), key.ndim)
    return jax.random.wrap_key_data(split(jax.random.key_data(key)), impl=generator)


def _fold_in_words(*words: Array, generator: str) -> Words:
    return COUNTER_BASED[generator].fold_in(words[:-1], words[-1])


@_key_primitive("random_fold_in", (Kind.SCALAR, _fold_in_words))
def _fold_in(key: Array, data: Array) -> Array:
    generator = _compat.key_generator(key.dtype)
    shape = jnp.broadcast_shapes(key.shape, data.shape)
    words = jax.random.key_data(jnp.broadcast_to(key, shape))
    folded = _each(generator.fold_in, len(shape))(words, jnp.broadcast_to(data, shape))
    return jax.random.wrap_key_data(folded, impl=generator)


def _bits_at(
    *words: Array, generator: str, bit_width: int, shape: Shape, num_streams: int = 1
) -> Array | Words:
    counter, key, index = COUNTER_BASED[generator], words[:-1], words[-1]
    if num_streams == 1:
        return counter.bits_at(key, index, prod(shape), bit_width)
    return counter.streams_at(key, index, prod(shape), bit_width, num_streams)


@_key_primitive(
    "random_bits", (Kind.DRAW, _bits_at), harmless("out_sharding", order=ANY_ORDER)
)
def _bits(key: Array, *, bit_width: int, shape: Shape, num_streams: int = 1) -> Array:
    generator = _compat.key_generator(key.dtype)

    def bits(words: Array) -> Array:
        return _compat.generator_bits(generator, words, bit_width, shape, num_streams)

    return _each(bits, key.ndim)(jax.random.key_data(key))


def _raw_at(*words: Array, generator: str, shape: Shape) -> Words:
    return COUNTER_BASED[generator].raw_at(words[:-1], words[-1], prod(shape))


@_key_primitive("raw_bits", (Kind.DRAW, _raw_at))
def _raw_bits(key: Array, *, shape: Shape) -> NoReturn:
    raise Unsupported("lanes have it for JAX's counter-based generators only")


@_key_primitive("random_gamma")
def _gamma(key: Array, a: Array, *, log_space: bool) -> Array:
    return _compat.gamma_draws(key, a, log_space=log_space)


@_key_primitive("random_poisson")
def _poisson(key: Array, rate: Array, *, dtype: np.dtype) -> Array:
    return _compat.poisson_draws(key, rate, dtype=dtype)
