"""Logarithms, and the inverse hyperbolic functions made from them.

All write their argument as 2^e (1 + f), with 1 + f in [sqrt(1/2), sqrt(2)).
"""

import math

from jax import Array, lax

from ...registry import elementwise
from .. import coefficients
from ..floats import (
    INF,
    NAN,
    bits_of,
    constant,
    flip_sign,
    fma,
    fraction_bits,
    from_bits,
    polynomial,
    tiny,
    to_bits,
    where,
    width,
)

LN2 = math.log(2)


def _exponent(x: Array) -> tuple[Array, Array]:
    """e as a float, and as the bits to subtract from x's to divide it by 2^e."""
    shift = fraction_bits(x)
    offset = to_bits(x) - bits_of(x, math.sqrt(0.5))
    # AVX2 has no conversion from 64-bit integers, so narrow the top half first.
    top = lax.shift_right_logical(offset, constant(offset, width(x) - 32))
    e = top.astype("int32") >> (shift - (width(x) - 32))
    return e.astype(x.dtype), offset & (-1 << shift)


def split(x: Array) -> tuple[Array, Array]:
    """e and f of a positive normal number. Both are exact."""
    e, bits = _exponent(x)
    return e, from_bits(to_bits(x) - bits) - 1


def log1p_reduced(f: Array) -> Array:
    """log(1 + f), for f as `split` gives it."""
    if width(f) == 32:
        return fma(polynomial(f, coefficients.LOG), f * f, f)
    # A polynomial in f would need 20 terms. Here 2s = f - s f.
    s = f / (2 + f)
    z = s * s
    return fma(s, fma(z, polynomial(z, coefficients.LOG), -f), f)


def log_in_range(x: Array) -> Array:
    """log(x) of a positive normal number."""
    e, f = split(x)
    return fma(e, LN2, log1p_reduced(f))


def _with_edges(x: Array, y: Array) -> Array:
    """`y`, or the logarithm of `x` where that is not finite."""
    # A subnormal of either sign counts as zero.
    below = where(x > -tiny(x), constant(x, -INF), NAN)
    return where(x < tiny(x), below, where(x < INF, y, x))


@elementwise("log")
def log(x: Array) -> Array:
    """log(x) for every x, within 1.5 ULP."""
    return _with_edges(x, log_in_range(x))


@elementwise("log2")
def log2(x: Array) -> Array:
    """log2(x) for every x, within 2.5 ULP, and exact at powers of two."""
    e, f = split(x)
    return _with_edges(x, fma(log1p_reduced(f), 1 / LN2, e))


def _split_successor(x: Array) -> tuple[Array, Array]:
    """e and f of 1 + x, without the rounding error of that sum."""
    e, bits = _exponent(1 + x)
    # 2^-e itself can be subnormal.
    four_over_scale = from_bits(bits_of(x, 4.0) - bits)
    return e, from_bits(to_bits(x) - bits) + fma(four_over_scale, 0.25, -1)


@elementwise("log1p")
def log1p(x: Array) -> Array:
    """log(1 + x) for every x, within 2 ULP."""
    e, f = _split_successor(x)
    # A zero keeps its sign.
    return where(x == 0, x, _with_edges(1 + x, fma(e, LN2, log1p_reduced(f))))


@elementwise("log2p1")
def log2p1(x: Array) -> Array:
    """log2(1 + x) for every x, within 2.7 ULP."""
    e, f = _split_successor(x)
    return where(x == 0, x, _with_edges(1 + x, fma(log1p_reduced(f), 1 / LN2, e)))


@elementwise("asinh")
def asinh(x: Array) -> Array:
    """asinh(x) for every x, within 2.5 ULP."""
    size = lax.abs(x)
    huge = size > 2.0**60  # The square may overflow, and the answer is log(2x).
    excess = fma(size, size / (1 + lax.sqrt(fma(size, size, 1))), size)
    y = log1p(where(huge, size, excess))
    return flip_sign(where(huge, y + LN2, y), x)


@elementwise("acosh")
def acosh(x: Array) -> Array:
    """acosh(x) for every x, within 2.7 ULP."""
    huge = x > 2.0**60
    t = x - 1
    y = log1p(where(huge, x, t + lax.sqrt(fma(t, t, t + t))))
    return where(x < 1, NAN, where(huge, y + LN2, y))


@elementwise("atanh")
def atanh(x: Array) -> Array:
    """atanh(x) for every x, within 2.7 ULP."""
    size = lax.abs(x)
    y = 0.5 * log1p((size + size) / (1 - size))
    return flip_sign(where(size > 1, NAN, y), x)
