"""Operations defined on the bits of a number."""

from jax import Array

from ...registry import elementwise
from ..floats import (
    INF,
    NAN,
    bits_of,
    exponent_bias,
    fraction_bits,
    from_bits,
    sign_bit,
    to_bits,
    where,
    width,
)


@elementwise("nextafter")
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


@elementwise("reduce_precision")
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
