"""How JAX derives keys and bits from a block function, one element at a time.

Any element of a draw is a function of the key and the element's flat index, so a
lane can compute its own element without the rest of the array.
"""

import abc
import functools
from typing import ClassVar

import numpy as np
from jax import Array, lax

from shardwise._compat import HAS_STREAMS

# Scalars of type uint32: JAX arrays, or NumPy scalars for constants.
Word = Array | np.uint32
Words = tuple[Word, ...]

ZERO = np.uint32(0)


def halves(seed: Array) -> Words:
    """The high and low words of an integer. A narrow integer has no high word."""
    low = lax.convert_element_type(seed, np.uint32)
    dtype = lax.dtype(seed)
    if dtype.itemsize < 8:
        return ZERO, low
    high = lax.shift_right_logical(seed, dtype.type(32))
    return lax.convert_element_type(high, np.uint32), low


def join(high: Word, low: Word) -> Array:
    """Two words as one uint64."""
    high, low = (lax.convert_element_type(w, np.uint64) for w in (high, low))
    return lax.bitwise_or(lax.shift_left(high, np.uint64(32)), low)


def narrow(word: Word, bit_width: int) -> Array:
    """The low `bit_width` bits of a word."""
    return lax.convert_element_type(word, np.dtype(f"uint{bit_width}"))


class CounterBased(abc.ABC):
    """A generator whose methods agree bit for bit with JAX's of the same name.

    A key is a tuple of uint32 scalars. `index` is a uint32 scalar, the flat position
    among `size` keys or values, so `size` is at most 2**32.
    """

    key_words: ClassVar[int]
    counter_words: ClassVar[int]
    # Before JAX could draw several streams, these words of a block were folded into
    # the high and the low half of a 64-bit value.
    early_halves: ClassVar[tuple[tuple[int, ...], ...]] = ((0,), (1,))

    @abc.abstractmethod
    def block(self, key: Words, counter: Words) -> Words:
        """Encrypt one counter."""

    @abc.abstractmethod
    def seed(self, seed: Array) -> Words:
        """The key made from an integer scalar."""

    def fold_in(self, key: Words, data: Word) -> Words:
        """The key that `jax.random.fold_in` gives."""
        counter = (ZERO,) * (self.counter_words - 1) + (data,)
        return self.block(key, counter)[: self.key_words]

    def split_at(self, key: Words, index: Word, size: int) -> Words:
        """Key number `index` of a split into `size` keys."""
        return self.fold_in(key, index)

    def raw_at(self, key: Words, index: Word, size: int) -> Words:
        """All the words that one block gives to element `index` of a draw."""
        counter = (ZERO, index) + (ZERO,) * (self.counter_words - 2)
        return self.block(key, counter)

    def bits_at(self, key: Words, index: Word, size: int, bit_width: int) -> Array:
        """Element `index` of `jax.random.bits` with `size` elements."""
        return self.streams_at(key, index, size, bit_width, 1)[0]

    def streams_at(
        self, key: Words, index: Word, size: int, bit_width: int, streams: int
    ) -> tuple[Array, ...]:
        """Element `index` of each array of `jax.random.bits(num_streams=streams)`."""
        needed = streams * (2 if bit_width == 64 else 1)
        blocks = -(-needed // self.counter_words)
        keys = [key]
        if blocks > 1:
            keys = [self.split_at(key, np.uint32(i), blocks) for i in range(blocks)]
        raw = [word for k in keys for word in self.raw_at(k, index, size)]
        step = len(raw) // needed
        groups = [raw[i * step : (i + 1) * step] for i in range(needed)]
        if bit_width == 64 and not HAS_STREAMS:
            groups = [[raw[i] for i in half] for half in self.early_halves]
        words = [functools.reduce(lax.bitwise_xor, group) for group in groups]
        if bit_width == 64:
            return tuple(map(join, words[::2], words[1::2]))
        return tuple(narrow(word, bit_width) for word in words)
