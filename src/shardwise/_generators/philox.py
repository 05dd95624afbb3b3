"""Philox with 10 rounds, from Salmon, Moraes, Dror and Shaw's Random123 (2011)."""

import jax
import numpy as np
from jax import Array, lax

from .counter import ZERO, CounterBased, Word, Words, halves

_ROUNDS = 10
_WEYL = (0x9E3779B9, 0xBB67AE85)


def _round_key(key: Word, word: int, turn: int) -> Word:
    return lax.add(key, np.uint32(turn * _WEYL[word] % 2**32))


def _mix(multiplier: int, x: Word, y: Word, key: Word) -> Words:
    factor = np.uint32(multiplier)
    mask = lax.bitwise_xor(y, key)
    return lax.bitwise_xor(lax.mulhi(x, factor), mask), lax.mul(x, factor)


@jax.jit
def philox2x32(k0: Word, c0: Word, c1: Word) -> Words:
    """One block of Philox-2x32."""
    for turn in range(_ROUNDS):
        c0, c1 = _mix(0xD256D193, c0, c1, _round_key(k0, 0, turn))
    return c0, c1


@jax.jit
def philox4x32(k0: Word, k1: Word, c0: Word, c1: Word, c2: Word, c3: Word) -> Words:
    """One block of Philox-4x32."""
    for turn in range(_ROUNDS):
        (c0, c1), (c2, c3) = (
            _mix(0xCD9E8D57, c2, c1, _round_key(k0, 0, turn)),
            _mix(0xD2511F53, c0, c3, _round_key(k1, 1, turn)),
        )
    return c0, c1, c2, c3


class Philox2x32(CounterBased):
    """Philox with a key of 32 bits and a counter of 64."""

    key_words = 1
    counter_words = 2

    def block(self, key: Words, counter: Words) -> Words:
        return philox2x32(*key, *counter)

    def seed(self, seed: Array) -> Words:
        return self.block((ZERO,), halves(seed))[:1]


class Philox4x32(CounterBased):
    """Philox with a key of 64 bits and a counter of 128."""

    key_words = 2
    counter_words = 4

    def block(self, key: Words, counter: Words) -> Words:
        return philox4x32(*key, *counter)

    def seed(self, seed: Array) -> Words:
        return self.block((ZERO, ZERO), (*halves(seed), ZERO, ZERO))[:2]
