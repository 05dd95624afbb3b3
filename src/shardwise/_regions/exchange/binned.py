"""The arithmetic of sums whose bits do not depend on the order of their terms.

These are binned sums, after Demmel and Nguyen, "Parallel reproducible summation"
(2015), kept in integers. The exponent range is cut into fixed bins of 16 bits. Each
term is cut into digits along the bins, and the digits in the few bins at the top of
the largest term are added exactly. What a term contributes then depends only on
itself and on that top bin, and integer addition has no order.

A term loses less than 2**-48 of the largest term in float32, and 2**-80 in float64.

A *total* is a vector of int32 words: the top bin, then the low 16 bits of each bin's
sum, then the remaining bits of each, top bin first.
"""

from collections.abc import Callable, Sequence
from itertools import zip_longest

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

_WIDTH = 16
_LOW = 2**_WIDTH - 1
_DIGITS = {32: 4, 64: 6}  # By the bits of the float.
MOST_TERMS = 1 << 15  # So many digits can be added in an int32.
# A sum with a NaN or an infinity gets a bin far above the real ones. Its first digit
# is set by a term that is +inf or NaN, and its second by one that is -inf or NaN.
_NOT_FINITE = 1 << 10


def _scale(top: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The power of two that puts the digit of bin `top` just before the point."""
    info = jnp.finfo(dtype)
    exponent = jnp.maximum(2 * (info.maxexp - 1) - _WIDTH * top, 1)
    bits = exponent.astype(f"int{info.bits}") << info.nmant
    return lax.bitcast_convert_type(bits, dtype)


def _reduce_each(
    op: Callable[[jax.Array, jax.Array], jax.Array], vectors: list[jax.Array]
) -> list[jax.Array]:
    """Reduce each vector, starting from zero, in one pass over all of them."""
    zeros = [np.zeros((), x.dtype) for x in vectors]
    return lax.reduce(vectors, zeros, lambda a, b: list(map(op, a, b)), (0,))


def _pack(
    top: jax.Array, lows: Sequence[jax.Array], highs: Sequence[jax.Array | int]
) -> jax.Array:
    carried = (high + (low >> _WIDTH) for low, high in zip(lows, highs))
    return jnp.stack([top, *(low & _LOW for low in lows), *carried])


def _unpack(words: jax.Array) -> tuple[jax.Array, list[jax.Array], list[jax.Array]]:
    top, *rest = (words[..., i] for i in range(words.shape[-1]))
    return top, rest[: len(rest) // 2], rest[len(rest) // 2 :]


def words_in_total(dtype: DTypeLike) -> int:
    return 1 + 2 * _DIGITS[jnp.finfo(dtype).bits]


def total(terms: jax.Array) -> jax.Array:
    """The total of a vector of at most `MOST_TERMS` floats."""
    dtype, info = terms.dtype, jnp.finfo(terms.dtype)
    integer = np.dtype(f"int{info.bits}")
    as_bits = lambda x: lax.bitcast_convert_type(x, integer)

    # The magnitudes of the largest positive and negative terms, as ordered integers.
    signs = [as_bits(terms), as_bits(terms) ^ np.iinfo(integer).min]
    up, down = _reduce_each(lax.max, signs)
    largest, infinity = jnp.maximum(up, down), np.array(np.inf, dtype).view(integer)
    # One spare bit keeps a term from rounding up into the bin above.
    top = ((largest >> info.nmant).astype(np.int32) + 1) // _WIDTH

    # Adding 1.5 * 2**nmant rounds a float to an integer, and leaves that in its low
    # bits. XLA would cancel a constant that is added and subtracted, so it must not
    # see that this is one.
    rounder = jnp.where(top < 0, np.nan, np.array(1.5 * 2.0**info.nmant, dtype))
    rest, shifted, offsets = terms * _scale(top, dtype), [], []
    for place in range(_DIGITS[info.bits]):
        unit = rounder * 2.0 ** (-_WIDTH * place)
        near = rest + unit
        rest -= near - unit
        shifted.append(as_bits(near).astype(np.int32))
        offsets.append(as_bits(unit).astype(np.int32) * len(terms))
    digits = map(lax.sub, _reduce_each(lax.add, shifted), offsets)

    finite, nan = largest < infinity, largest > infinity
    flags = [(nan | (x == infinity)).astype(np.int32) for x in (up, down)]
    digits = [
        jnp.where(finite, x, y) for x, y in zip_longest(digits, flags, fillvalue=0)
    ]
    return _pack(jnp.where(finite, top, _NOT_FINITE), digits, [0] * len(digits))


def merged(totals: jax.Array) -> jax.Array:
    """The total of a stack of at most `MOST_TERMS` totals."""
    tops, lows, highs = _unpack(totals)
    top = tops.max()

    def aligned(digits: list[jax.Array]) -> list[jax.Array]:
        """Move digits down under the highest top bin. The lowest ones fall off."""
        moved = []
        for place in range(len(digits)):
            digit = jnp.zeros_like(tops)
            for by in range(place + 1):
                digit = jnp.where(top - tops == by, digits[place - by], digit)
            moved.append(digit)
        return moved

    sums = _reduce_each(lax.add, [*aligned(lows), *aligned(highs)])
    return _pack(top, sums[: len(lows)], sums[len(lows) :])


def rounded(words: jax.Array) -> jax.Array:
    """The float nearest to a total, or one next to that."""
    top, lows, highs = _unpack(words)
    dtype = np.float32 if len(lows) == _DIGITS[32] else np.float64

    def normalised(sign: jax.Array | int) -> list[jax.Array]:
        """Digits of `sign` times the total, lowest first. Only the last has a sign."""
        digits, carry = [], jnp.int32(0)
        for low, high in zip(lows[::-1], highs[::-1]):
            word = sign * low + carry
            digits.append(word & _LOW)
            carry = sign * high + (word >> _WIDTH)
        return [*digits, carry & _LOW, carry >> _WIDTH]

    # With digits of one sign, nothing cancels after a rounding.
    sign = jnp.where(normalised(1)[-1] < 0, np.int32(-1), np.int32(1))
    value = jnp.zeros((), dtype)
    for digit in normalised(sign):
        value = value * 2.0**-_WIDTH + digit.astype(dtype)
    value = value * 2.0 ** (2 * _WIDTH) * sign.astype(dtype) / _scale(top, dtype)
    up, down = ((lows[i] | highs[i]) != 0 for i in range(2))
    special = jnp.where(up & down, np.nan, jnp.where(up, np.inf, -np.inf))
    return jnp.where(top == _NOT_FINITE, special, value)
