"""One element of a large draw, taken from JAX's own sampler.

The sampler is traced for a single value. Its jaxpr is then replayed with each request
for random bits answered by the bits that the element would get in the large draw. So
the arithmetic, the options and the settings are those of the installed JAX.

A formula of our own takes its variates from a `Site`, and so is written once for a
whole array and for one element.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from shardwise import _generators
from shardwise._compat import open_jaxpr
from shardwise._generators.threefry import BoundThreefry2x32

from ._draw import draw

# An element's position is a uint32, and some modes use two or four values for each.
MOST_ELEMENTS = 2**30 - 1

_GENERATORS = _generators.COUNTER_BASED | {"threefry2x32": BoundThreefry2x32()}


def counter_based(key: Any) -> _generators.CounterBased | None:
    """The key's generator, if any element of its draws can be computed alone."""
    name = _generators.name_of(key)
    known = name in _GENERATORS and key.dtype == jax.random.key_dtype(name)
    return _GENERATORS[name] if known else None


def replay(f: Callable[..., Any], rules: Mapping[str, Callable[..., Any]]) -> Any:
    """`f`, which returns one array, with `rules` in place of the primitives named."""

    def run(closed: Any, *args: Any) -> list[Any]:
        jaxpr, consts = open_jaxpr(closed)
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args]))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else env[atom]

        for eqn in jaxpr.eqns:
            primitive, operands = eqn.primitive, map(read, eqn.invars)
            if primitive.name == "jit":
                results = run(eqn.params["jaxpr"], *operands)
            elif primitive.name in rules:
                results = rules[primitive.name](*operands, **eqn.params)
            else:
                results = primitive.bind(
                    *operands, **primitive.get_bind_params(eqn.params)
                )
                results = results if primitive.multiple_results else [results]
            env.update(zip(eqn.outvars, results))
        return list(map(read, jaxpr.outvars))

    return lambda *args: run(jax.make_jaxpr(f)(*args), *args)[0]


@dataclasses.dataclass(frozen=True)
class Positions:
    """Where the random values of an element lie among those of the whole draw.

    JAX lays them out as `[*copies, outer, width, inner]`, where `outer * inner` is
    `size`. An element uses `width` values, such as one for each category, of each copy.
    """

    size: int
    width: int = 1
    inner: int = 1

    def of(self, index: Any, local: Any) -> Any:
        """The position of value number `local` of element `index`."""
        size, width, inner = map(np.uint32, (self.size, self.width, self.inner))
        if self.width == 1:
            return local * size + index
        copy, column = lax.div(local, width), lax.rem(local, width)
        outer, offset = lax.div(index, inner), lax.rem(index, inner)
        return copy * (size * width) + (outer * width + column) * inner + offset


def _child(key: Any, position: Any, count: int) -> jax.Array:
    generator = _GENERATORS[_generators.name_of(key)]
    words = generator.split_at(tuple(jax.random.key_data(key)), position, count)
    return jax.random.wrap_key_data(jnp.stack(words), dtype=key.dtype)


def element_of(sampler: Callable[..., Any], positions: Positions) -> Any:
    """`element(index, key, *values)`, from a `sampler(key, *values)` of one element."""

    def element(index: Any, *args: Any) -> Any:
        def random_bits(
            key: Any, *, bit_width: int, shape: Any, num_streams: int = 1, **_: Any
        ) -> Any:
            generator = _GENERATORS[_generators.name_of(key)]
            words, count = tuple(jax.random.key_data(key)), math.prod(shape)

            def one(local: Any) -> Any:
                where = words, positions.of(index, local), count * positions.size
                if num_streams == 1:
                    return [generator.bits_at(*where, bit_width)]
                return generator.streams_at(*where, bit_width, num_streams)

            if not shape:
                return one(np.uint32(0))
            return [x.reshape(shape) for x in jax.vmap(one)(lax.iota(np.uint32, count))]

        return replay(sampler, {"random_bits": random_bits})(*args)

    return element


def has_positions(shape: tuple[int, ...]) -> bool:
    """Whether `draw` can number the elements of this shape."""
    known = all(isinstance(n, int) for n in shape)
    return known and 0 < math.prod(shape) <= MOST_ELEMENTS


# One variate, from a key of its own and a parameter.
Variate = Callable[[Array, Array], Array]


@dataclasses.dataclass(frozen=True)
class Whole:
    """All the elements of a draw at once."""

    shape: tuple[int, ...]

    @property
    def index(self) -> Array:
        return lax.iota(np.uint32, math.prod(self.shape)).reshape(self.shape)

    def draw(self, sampler: Callable[..., Array], key: Array, **options: Any) -> Array:
        """What one of JAX's samplers gives here."""
        return sampler(key, shape=self.shape, **options)

    def each(self, variate: Variate, key: Array, a: Array) -> Array:
        """A variate for each element, with the key split among them as JAX does."""
        size, numbered = math.prod(self.shape), has_positions(self.shape)
        if numbered and counter_based(key):
            element = lambda i, key, a: variate(_child(key, i, size), a)
            return draw(element, self.shape, [key, a])
        keys = jax.random.split(key, size)
        if numbered:
            element = lambda i, key, a: variate(key, a)
            return draw(element, self.shape, [keys.reshape(self.shape), a])
        a = jnp.broadcast_to(a, self.shape).ravel()
        return jax.vmap(variate)(keys, a).reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class Element:
    """One element of a draw, or one row of `shape`. Its methods are `Whole`'s."""

    index: Array
    positions: Positions
    shape: tuple[int, ...] = ()

    def draw(self, sampler: Callable[..., Array], key: Array, **options: Any) -> Array:
        own = lambda key: sampler(key, shape=self.shape, **options)
        return element_of(own, self.positions)(self.index, key)

    def each(self, variate: Variate, key: Array, a: Array) -> Array:
        size = self.positions.size * self.positions.width

        def one(column: Any, a: Array) -> Array:
            return variate(_child(key, self.positions.of(self.index, column), size), a)

        if not self.shape:
            return one(np.uint32(0), a)
        return lax.map(lambda both: one(*both), (lax.iota(np.uint32, a.size), a))


Site = Whole | Element
