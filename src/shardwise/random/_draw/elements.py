"""One element of a large draw, taken from JAX's own sampler.

The sampler is traced for a single value. Its jaxpr is then replayed with each request
for random bits answered by the bits that the element would get in the large draw. So
the arithmetic, the options and the settings are those of the installed JAX.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from shardwise import _generators
from shardwise._generators import BoundThreefry2x32, CounterBased, Word
from shardwise._jaxpr.control import Rules, callee
from shardwise._jaxpr.interpreter import bind, by_primitive, evaluate

# An element's position is a uint32, and some modes use two or four values for each.
MOST_ELEMENTS = 2**30 - 1

_GENERATORS = _generators.COUNTER_BASED | {"threefry2x32": BoundThreefry2x32()}


def counter_based(key: Array) -> CounterBased | None:
    """The key's generator, if any element of its draws can be computed alone."""
    name = _generators.name_of(key)
    # `jax.extend` lets anybody define another generator with the name of one of JAX's.
    known = name in _GENERATORS and key.dtype == jax.random.key_dtype(name)
    return _GENERATORS[name] if known else None


@dataclasses.dataclass(frozen=True)
class Positions:
    """Where the random values of an element lie among those of the whole draw.

    JAX lays them out as `[*copies, outer, width, inner]`, where `outer * inner` is
    `size`. An element uses `width` values, such as one for each category, of each copy.
    """

    size: int
    width: int = 1
    inner: int = 1

    def of(self, index: Array, local: Word) -> Array:
        """The position of value number `local` of element `index`."""
        size, width, inner = map(np.uint32, (self.size, self.width, self.inner))
        if self.width == 1:
            return cast(Array, local * size + index)
        copy, column = lax.div(local, width), lax.rem(local, width)
        outer, offset = lax.div(index, inner), lax.rem(index, inner)
        return copy * (size * width) + (outer * width + column) * inner + offset


def child(key: Array, position: Array, count: int) -> Array:
    """`split(key, count)[position]`, without the others."""
    generator = _GENERATORS[_generators.name_of(key)]
    words = generator.split_at(tuple(jax.random.key_data(key)), position, count)
    return jax.random.wrap_key_data(jnp.stack(words), impl=jax.random.key_impl(key))


def _own_bits(
    eqn: JaxprEqn, key: Array, index: Array, positions: Positions
) -> Sequence[Array]:
    """What a `random_bits` equation gives to element `index` of the whole draw."""
    shape, width = eqn.params["shape"], eqn.params["bit_width"]
    streams = eqn.params.get("num_streams", 1)
    generator = _GENERATORS[_generators.name_of(key)]
    words, count = tuple(jax.random.key_data(key)), math.prod(shape)

    def one(local: Word) -> Sequence[Array]:
        where = words, positions.of(index, local), count * positions.size
        if streams == 1:
            return [generator.bits_at(*where, width)]
        return generator.streams_at(*where, width, streams)

    if not shape:
        return one(np.uint32(0))
    return [x.reshape(shape) for x in jax.vmap(one)(lax.iota(np.uint32, count))]


def element_of(
    sampler: Callable[..., Array], positions: Positions
) -> Callable[..., Array]:
    """`element(index, key, *values)`, from a `sampler(key, *values)` of one element."""

    def element(index: Array, *args: Array) -> Array:
        def other(eqn: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
            body = callee(eqn, Rules.NONE)
            if body is None:
                return bind(eqn, operands)
            return evaluate(body, operands, rule)

        def bits(eqn: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
            return _own_bits(eqn, operands[0], index, positions)

        rule = by_primitive({"random_bits": bits}, other)
        return evaluate(jax.make_jaxpr(sampler)(*args), args, rule)[0]

    return element
