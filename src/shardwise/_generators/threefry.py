"""Threefry with 20 rounds, from Salmon, Moraes, Dror and Shaw's Random123 (2011)."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from shardwise._compat import STREAMS_SPLIT_THE_KEY

from .counter import ZERO, CounterBased, Word, Words, halves, join, narrow

_ROUNDS = 20
_PARITY = np.uint32(0x1BD11BDA)
# For each of eight rounds, the rotation of each pair of words.
_ROTATIONS_2 = ((13,), (15,), (26,), (6,), (17,), (29,), (16,), (24,))
_ROTATIONS_4 = (
    *((10, 26), (11, 21), (13, 27), (23, 5)),
    *((6, 20), (17, 11), (25, 10), (18, 20)),
)


def _rotate(x: Word, distance: int) -> Word:
    left = lax.shift_left(x, np.uint32(distance))
    return lax.bitwise_or(left, lax.shift_right_logical(x, np.uint32(32 - distance)))


def _threefry(key: Words, counter: Words, rotations: Sequence[Sequence[int]]) -> Words:
    schedule = [*key, functools.reduce(lax.bitwise_xor, key, _PARITY)]
    x = list(map(lax.add, counter, key))
    for turn in range(_ROUNDS):
        for pair, distance in enumerate(rotations[turn % 8]):
            a, b = 2 * pair, 2 * pair + 1
            x[a] = lax.add(x[a], x[b])
            x[b] = lax.bitwise_xor(x[a], _rotate(x[b], distance))
        x[1::2] = x[1::2][::-1]
        if turn % 4 == 3:
            count = turn // 4 + 1
            subkey = [schedule[(count + i) % len(schedule)] for i in range(len(x))]
            # Added to the key first, which lanes often share.
            subkey[-1] = lax.add(subkey[-1], np.uint32(count))
            x = list(map(lax.add, x, subkey))
    return tuple(x)


@jax.jit
def threefry2x32(k0: Word, k1: Word, c0: Word, c1: Word) -> Words:
    """One block of Threefry-2x32."""
    return _threefry((k0, k1), (c0, c1), _ROTATIONS_2)


@jax.jit
def threefry4x32(*words: Word) -> Words:
    """One block of Threefry-4x32: four words of key, then four of counter."""
    return _threefry(words[:4], words[4:], _ROTATIONS_4)


def _partitionable() -> bool:
    return jax.config.jax_threefry_partitionable  # pyright: ignore


class Threefry2x32(CounterBased):
    """JAX's default generator.

    With `jax_threefry_partitionable` off, JAX counts words rather than elements,
    and pairs each counter in the first half with one in the second.
    """

    key_words = 2
    counter_words = 2

    def block(self, key: Words, counter: Words) -> Words:
        return threefry2x32(*key, *counter)

    def seed(self, seed: Array) -> Words:
        return halves(seed)

    def split_at(self, key: Words, index: Word, size: int) -> Words:
        if _partitionable():
            return super().split_at(key, index, size)
        first = lax.add(index, index)
        positions = first, lax.add(first, np.uint32(1))
        return tuple(self._word_at(key, p, 2 * size) for p in positions)

    def raw_at(self, key: Words, index: Word, size: int) -> Words:
        if _partitionable():
            return super().raw_at(key, index, size)
        if not STREAMS_SPLIT_THE_KEY:
            return self.block(key, (index, lax.add(index, np.uint32(size))))
        keys = [self.split_at(key, np.uint32(i), 2) for i in range(2)]
        return tuple(self._word_at(k, index, size) for k in keys)

    def bits_at(self, key: Words, index: Word, size: int, bit_width: int) -> Array:
        if _partitionable():
            return super().bits_at(key, index, size, bit_width)
        if bit_width == 64:
            return join(*self.block(key, (index, lax.add(index, np.uint32(size)))))
        packed = 32 // bit_width
        position = lax.div(index, np.uint32(packed))
        word = self._word_at(key, position, -(-size // packed))
        shift = lax.mul(lax.rem(index, np.uint32(packed)), np.uint32(bit_width))
        return narrow(lax.shift_right_logical(word, shift), bit_width)

    def _word_at(self, key: Words, position: Word, count: int) -> Word:
        half = np.uint32((count + 1) // 2)
        is_second = lax.ge(position, half)
        first = lax.select(is_second, lax.sub(position, half), position)
        second = lax.add(first, half)
        if count % 2:
            second = lax.select(lax.eq(second, np.uint32(count)), ZERO, second)
        low, high = self.block(key, (first, second))
        return lax.select(is_second, high, low)


class BoundThreefry2x32(Threefry2x32):
    """The same through JAX's primitive, for code that XLA may have to compile.

    XLA for the CPU takes minutes over loops that hold the unrolled cipher.
    """

    def block(self, key: Words, counter: Words) -> Words:
        high, low = counter
        # Under `vmap`, JAX's rule for the CPU needs both words batched if either is.
        high = lax.bitwise_or(high, lax.bitwise_and(low, ZERO))
        return tuple(threefry2x32_p.bind(*key, high, low))


class Threefry4x32(CounterBased):
    """Threefry with a key and a counter of 128 bits."""

    key_words = 4
    counter_words = 4
    early_halves = ((0, 2), (1, 3))

    def block(self, key: Words, counter: Words) -> Words:
        return threefry4x32(*key, *counter)

    def seed(self, seed: Array) -> Words:
        return self.block((*halves(seed), ZERO, ZERO), (ZERO,) * 4)
