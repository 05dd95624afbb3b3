"""Operations defined on the bits of a number."""

import numpy as np
from jax import Array, lax

from .floats import (
    INF,
    NAN,
    bits_of,
    constant,
    exponent_bias,
    fraction_bits,
    from_bits,
    sign_bit,
    to_bits,
    where,
    width,
)


def nextafter(x: Array, target: Array) -> Array:
    """The float next to `x` in the direction of `target`, subnormals included."""
    bits, target_bits = to_bits(x), to_bits(target)
    size, target_size = bits ^ sign_bit(x), target_bits ^ sign_bit(target)
    inwards = (size > target_size) | ((bits ^ target_bits) < 0)
    stepped = where(inwards, bits - 1, bits + 1)
    stepped = where(size == 0, sign_bit(target) | 1, stepped)
    arrived = (bits == target_bits) | ((size | target_size) == 0)
    result = from_bits(where(arrived, target_bits, stepped))
    return where((x != x) | (target != target), NAN, result)


def reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    """`x` rounded to a narrower format that has no subnormals."""
    size = to_bits(x) ^ sign_bit(x)
    shift = fraction_bits(x)
    if (dropped := shift - mantissa_bits) > 0:
        to_even = (size >> dropped) & 1
        size = (size + to_even + ((1 << (dropped - 1)) - 1)) & (-1 << dropped)
    if exponent_bits < width(x) - 1 - shift:
        exponent = (size >> shift) - exponent_bias(x)
        bias = (1 << (exponent_bits - 1)) - 1
        size = where(exponent > bias, bits_of(x, INF), size)
        size = where(exponent <= -bias, 0, size)
    return where(x != x, x, from_bits(size | sign_bit(x)))


def mulhi(a: Array, b: Array) -> Array:
    """The high half of the full product of two integers."""
    bits = width(a)
    signed = np.issubdtype(a.dtype, np.signedinteger)
    if bits < 32:
        wide = np.int32 if signed else np.uint32
        return ((a.astype(wide) * b.astype(wide)) >> bits).astype(a.dtype)
    # Long multiplication in half words. Shifts keep the sign of signed types, as
    # they should everywhere but in the product of the two low halves.
    half = bits // 2
    mask = (1 << half) - 1
    a_low, a_high, b_low, b_high = a & mask, a >> half, b & mask, b >> half
    carry = lax.shift_right_logical(a_low * b_low, constant(a, half))
    first = a_high * b_low + carry
    second = a_low * b_high + (first & mask)
    return a_high * b_high + (first >> half) + (second >> half)
