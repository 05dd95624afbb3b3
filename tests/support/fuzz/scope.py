"""The values that a random program has so far, and ways to draw operands from them.

Here every float is a small whole number, so arithmetic is exact in any order.
"""

from math import prod

import jax
import numpy as np
from jax import lax
from support.lanes import is_key

BOOL, INT = np.dtype(bool), np.dtype(np.int32)
MAX_SIZE = 2000


def convert(x, dtype):
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        if x.dtype.kind == "f":
            return lax.lt(x, x.dtype.type(20))
        return lax.ne(lax.bitwise_and(x, x.dtype.type(2)), x.dtype.type(0))
    if dtype.kind == "f" and x.dtype.kind in "iu":
        x = lax.bitwise_and(x, x.dtype.type(63))
    return lax.convert_element_type(x, dtype)


class Scope:
    def __init__(self, rng, sizes, dtypes, values=(), depth=0):
        self.rng, self.sizes, self.dtypes = rng, sizes, dtypes
        self.values, self.depth = list(values), depth
        self.unused = []

    def inner(self, *values):
        """The scope of a loop's or a branch's body, which sees this one's values."""
        visible = [*self.values, *values]
        return type(self)(self.rng, self.sizes, self.dtypes, visible, self.depth + 1)

    def add(self, *values):
        fitting = [x for x in values if x.size <= MAX_SIZE and x.ndim <= 4]
        self.values += fitting
        self.unused += fitting

    def exact(self, x):
        """Wraps a float that may have grown back into [0, 64)."""
        if x.dtype.kind != "f":
            return x
        number = x.dtype.type
        return lax.sub(x, lax.mul(lax.floor(lax.mul(x, number(1 / 64))), number(64)))

    def chance(self, probability):
        return self.rng.random() < probability

    def dtype(self):
        return self.rng.choice(self.dtypes)

    def shape(self):
        shape = self.rng.choices(self.sizes, k=self.rng.choice([0, 1, 1, 1, 2, 2, 3]))
        while prod(shape) > MAX_SIZE // 2:
            shape.pop()
        return tuple(shape)

    def numbers(self, shape, dtype):
        rng = np.random.default_rng(self.rng.getrandbits(32))
        if dtype.kind in "iu" and self.chance(0.3):
            info = np.iinfo(dtype)
            return rng.integers(info.min, info.max, shape, dtype, endpoint=True)
        low, high = {"b": (0, 2), "u": (0, 40)}.get(dtype.kind, (-9, 40))
        return rng.integers(low, high, shape).astype(dtype)

    def pick(self, suits=lambda x: True, keys=False):
        """A value that `suits`, most likely a recent one, or else None."""
        found = [x for x in self.values if (keys or not is_key(x)) and suits(x)]
        if not found:
            return None
        x = self.rng.choices(found, [(k + 1) ** 2 for k in range(len(found))])[0]
        self.unused = [other for other in self.unused if other is not x]
        return x

    def array(self, suits=lambda x: True, keys=False):
        """A value with at least one axis, and some element."""
        x = self.pick(lambda x: x.ndim and x.size and suits(x), keys)
        return self.get((max(*self.sizes, 2),), INT) if x is None else x

    def get(self, shape, dtype):
        """A value of this type, made from another if there is none."""
        shape = tuple(shape)
        if not isinstance(dtype, np.dtype):
            return self._keys(shape, dtype)
        x = self.pick(
            lambda x: x.shape == shape and (x.dtype == dtype or self.chance(0.3))
        )
        if x is None and self.chance(0.9):
            x = self.pick(lambda x: x.size)
        if x is None or not prod(shape):
            return jax.numpy.asarray(self.numbers(shape, dtype))
        return convert(self._fit(x, shape), dtype)

    def _keys(self, shape, dtype):
        x = self.pick(lambda x: x.shape == shape and x.dtype == dtype, keys=True)
        if x is None:
            x = jax.random.wrap_key_data(self.get((*shape, 2), np.dtype(np.uint32)))
        return x

    def _fit(self, x, shape):
        if x.shape == shape:
            return x
        size = prod(shape)
        if x.shape == shape[len(shape) - x.ndim :] and self.chance(0.7):
            return lax.broadcast(x, shape[: len(shape) - x.ndim])
        if x.size < size:
            x = lax.broadcast(x, (-(-size // x.size),))
        flat, start = lax.reshape(x, (x.size,)), self.rng.randint(0, x.size - size)
        return lax.reshape(lax.slice(flat, (start,), (start + size,)), shape)

    def like(self, x):
        return self.get(x.shape, x.dtype)

    def index(self, size, shape=(), dtype=INT):
        """Positions along an axis of `size`, of which some are out of range."""
        x = self.get(shape, dtype)
        if self.chance(0.15) or size > np.iinfo(dtype).max - 3:
            return x
        return lax.rem(x, dtype.type(size + 2))

    def axes(self, x, least=1):
        count = self.rng.randint(min(least, x.ndim), x.ndim)
        return tuple(sorted(self.rng.sample(range(x.ndim), count)))
