"""Sine, cosine and tangent, of radians and of half turns.

All reduce the angle to n pi / 2 + r with |r| about pi / 4 at most.
"""

import math

from jax import Array, lax

from ...registry import elementwise
from .. import coefficients
from ..floats import (
    INF,
    by_width,
    constant,
    flip_sign,
    fma,
    fraction_bits,
    from_bits,
    nearest,
    polynomial,
    rarely,
    rounder,
    to_bits,
    two_product,
    two_sum,
    where,
    width,
)
from ..workspace import int32


def _modulo_four(x: Array) -> Array:
    return fma(nearest(0.25 * x), -4, x)


def _reduce_huge(x: Array) -> tuple[Array, Array]:
    """Payne and Hanek's reduction, with floats for digits.

    Each digit of 2 / pi gives an exact product of two floats. Whole turns are dropped
    from both, and whole quadrants from their running sum, before anything is rounded.
    It is a loop to keep the code small, since it hardly ever runs.
    """
    digits = [constant(x, digit) for digit in coefficients.TWO_OVER_PI[width(x)]]

    def add_digit(state: tuple[Array, ...]) -> tuple[Array, ...]:
        i, scaled, quadrant, high, low = state
        scaled = scaled * 2.0 ** -(fraction_bits(x) + 1)
        for term in two_product(scaled, lax.select_n(i, *digits)):
            high, error = two_sum(high, _modulo_four(term))
            whole = nearest(high)
            quadrant = quadrant + whole
            high, low = two_sum(high - whole, low + error)
        return i + 1, scaled, quadrant, high, low

    zero = constant(x, 0)
    _, _, quadrant, high, low = lax.while_loop(
        lambda state: state[0] < len(digits), add_digit, (int32(0), x, zero, zero, zero)
    )
    first, second, _ = coefficients.HALF_PI[width(x)]
    return quadrant + rounder(x), fma(high, first, fma(high, second, low * first))


def _reduce(size: Array) -> tuple[Array, Array]:
    """An integer with n in its low bits, and r, for an angle that is not negative."""
    shifted = fma(size, 2 / math.pi, rounder(size))
    n = shifted - rounder(size)
    r = size
    for piece in coefficients.HALF_PI[width(size)]:
        r = fma(n, -piece, r)
    # Past this, three pieces of pi / 2 are too few for the cancellation near a root.
    huge = (size > by_width(size, 2.0**17, 2.0**40)) & (size < INF)
    shifted, r = rarely(huge, lambda: _reduce_huge(size), (shifted, r))
    return to_bits(shifted), r


def _reduce_half_turns(size: Array) -> tuple[Array, Array]:
    quarters = 2 * fma(nearest(0.5 * size), -2, size)
    shifted = quarters + rounder(size)
    rest = quarters - (shifted - rounder(size))
    first, second, _ = coefficients.HALF_PI[width(size)]
    return to_bits(shifted), fma(rest, first, rest * second)


def _sin_and_cos(r: Array) -> tuple[Array, Array]:
    z = r * r
    sine = fma(polynomial(z, coefficients.SIN) * z, r, r)
    return sine, fma(fma(polynomial(z, coefficients.COS), z, -0.5), z, 1)


def _sin_of_reduced(n: Array, r: Array) -> Array:
    sine, cosine = _sin_and_cos(r)
    y = where((n & 1) == 0, sine, cosine)
    # Bit 1 of n says which half turn, and the shift moves it to the sign.
    return flip_sign(y, from_bits(n << (width(r) - 2)))


def _tan_of_reduced(n: Array, r: Array) -> Array:
    sine, cosine = _sin_and_cos(r)
    even = (n & 1) == 0
    return where(even, sine, -cosine) / where(even, cosine, sine)


@elementwise("sin")
def sin(x: Array) -> Array:
    """sin(x) for every x, within 1.6 ULP."""
    return flip_sign(_sin_of_reduced(*_reduce(lax.abs(x))), x)


@elementwise("cos")
def cos(x: Array) -> Array:
    """cos(x) for every x, within 1.6 ULP."""
    n, r = _reduce(lax.abs(x))
    # A quarter turn is added to the integer, where it is exact.
    return _sin_of_reduced(n + 1, r)


def sin_and_cos(x: Array) -> tuple[Array, Array]:
    """Both, from one reduction."""
    n, r = _reduce(lax.abs(x))
    return flip_sign(_sin_of_reduced(n, r), x), _sin_of_reduced(n + 1, r)


@elementwise("tan")
def tan(x: Array) -> Array:
    """tan(x) for every x, within 4 ULP."""
    return flip_sign(_tan_of_reduced(*_reduce(lax.abs(x))), x)


@elementwise("sinpi")
def sinpi(x: Array) -> Array:
    """sin(pi x) for every x, within 1.6 ULP. Its zeros have the sign of x."""
    y = _sin_of_reduced(*_reduce_half_turns(lax.abs(x)))
    return flip_sign(where(y == 0, 0, y), x)


@elementwise("cospi")
def cospi(x: Array) -> Array:
    """cos(pi x) for every x, within 1.6 ULP. Its zeros are positive."""
    n, r = _reduce_half_turns(lax.abs(x))
    y = _sin_of_reduced(n + 1, r)
    return where(y == 0, 0, y)


@elementwise("tanpi")
def tanpi(x: Array) -> Array:
    """tan(pi x) for every x, within 3.5 ULP."""
    return sinpi(x) / cospi(x)
