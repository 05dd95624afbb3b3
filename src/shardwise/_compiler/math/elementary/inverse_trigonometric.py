"""Inverse sine, cosine and tangent, in radians and in half turns."""

import math

from jax import Array, lax

from ...registry import elementwise
from .. import coefficients
from ..floats import constant, flip_sign, fma, is_negative, polynomial, where, width


def _quarter_turns_minus(count: Array | float, angle: Array) -> Array:
    """count pi / 2 - angle."""
    high, low, _ = coefficients.HALF_PI[width(angle)]
    count = constant(angle, count) if isinstance(count, float) else count
    # The low part of pi / 2 goes in first, before rounding would lose it.
    return fma(count, high, fma(count, low, -angle))


def _asin_reduced(size: Array) -> tuple[Array, Array]:
    """Whether size <= 1/2; then asin(size) if so, and acos(size) if not."""
    near = size <= 0.5
    z = where(near, size * size, fma(size, -0.5, 0.5))
    s = where(near, size, 2 * lax.sqrt(z))
    return near, fma(polynomial(z, coefficients.ASIN) * z, s, s)


@elementwise("asin")
def asin(x: Array) -> Array:
    """asin(x) for every x, within 2.5 ULP."""
    near, angle = _asin_reduced(lax.abs(x))
    return flip_sign(where(near, angle, _quarter_turns_minus(1.0, angle)), x)


@elementwise("acos")
def acos(x: Array) -> Array:
    """acos(x) for every x, within 1.5 ULP."""
    near, angle = _asin_reduced(lax.abs(x))
    angle = flip_sign(angle, x)
    count = where(near, 1, where(x < 0, constant(x, 2), 0))
    return _quarter_turns_minus(count, where(near, angle, -angle))


def _atan_of_ratio(rise: Array, run: Array | float) -> tuple[Array, Array]:
    """Whether rise > run, and the arctangent of the smaller over the larger."""
    steep = rise > run
    t = where(steep, run, rise) / where(steep, rise, run)
    z = t * t
    return steep, fma(polynomial(z, coefficients.ATAN) * z, t, t)


@elementwise("atan")
def atan(x: Array) -> Array:
    """atan(x) for every x, within 2 ULP."""
    steep, angle = _atan_of_ratio(lax.abs(x), 1.0)
    return flip_sign(where(steep, _quarter_turns_minus(1.0, angle), angle), x)


@elementwise("atan2")
def atan2(y: Array, x: Array) -> Array:
    """The angle of the point (x, y), for every x and y, within 2.5 ULP."""
    rise, run = lax.abs(y), lax.abs(x)
    steep, angle = _atan_of_ratio(rise, run)
    # 0 / 0 and inf / inf have angles too.
    angle = where(rise == run, where(rise == 0, constant(x, 0), math.pi / 4), angle)
    left = is_negative(x)
    count = where(steep, 1, where(left, constant(x, 2), 0))
    return flip_sign(_quarter_turns_minus(count, where(steep ^ left, angle, -angle)), y)


def _in_half_turns(angle: Array) -> Array:
    # Dividing by the rounded pi keeps the angles of the axes exact.
    return angle / math.pi


@elementwise("asinpi")
def asinpi(x: Array) -> Array:
    """asin(x) / pi for every x, within 3.5 ULP."""
    return _in_half_turns(asin(x))


@elementwise("acospi")
def acospi(x: Array) -> Array:
    """acos(x) / pi for every x, within 2.5 ULP."""
    return _in_half_turns(acos(x))


@elementwise("atanpi")
def atanpi(x: Array) -> Array:
    """atan(x) / pi for every x, within 3 ULP."""
    return _in_half_turns(atan(x))


@elementwise("atan2pi")
def atan2pi(y: Array, x: Array) -> Array:
    """atan2(y, x) / pi for every x and y, within 3.5 ULP."""
    return _in_half_turns(atan2(y, x))
