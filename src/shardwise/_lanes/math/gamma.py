"""The logarithm of the gamma function, and its derivative."""

import math

from jax import Array, lax

from ..._compat_maths import SPECIAL_FUNCTIONS_TAKE_LIMITS
from . import coefficients
from .floats import INF, NAN, fma, nearest, polynomial, rarely, tiny, where, width
from .logarithm import log_in_range
from .trigonometric import cospi, sinpi

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


def stirling_correction(x: Array) -> Array:
    """What Stirling's formula leaves out of lgamma(x), for x >= 4.5."""
    reciprocal = 1 / x
    return reciprocal * polynomial(reciprocal * reciprocal, coefficients.LGAMMA_FAR)


def _lgamma_right(x: Array) -> Array:
    """lgamma(x) for x >= -1/2: Stirling's series, or a few steps to 2 + t."""
    n = nearest(x)
    t = x - n
    below = where(n == 0, lax.abs(fma(x, x, x)), x)
    above = where(n == 2, 1, where(n == 3, x - 1, (x - 1) * (x - 2)))
    far = x > 4.5
    logarithm = log_in_range(where(far, x, where(n < 2, below, above)))
    near = fma(
        t, polynomial(t, coefficients.LGAMMA_NEAR), where(n < 2, -logarithm, logarithm)
    )
    rest = stirling_correction(x) + (HALF_LOG_TWO_PI - 0.5)
    return where(far, fma(x - 0.5, logarithm - 1, rest), near)


def lgamma(x: Array) -> Array:
    """log|gamma(x)| for every x.

    Within 8 ULP for positive x. For negative x that bound holds away from the roots,
    where the error is absolute.
    """
    left = x < -0.5
    y = _lgamma_right(where(left, -x, x))

    def reflect() -> Array:
        product = lax.abs(x * sinpi(x))
        return where(product > 0, -log_in_range(product * (1 / math.pi)) - y, INF)

    return where(lax.abs(x) < tiny(x), INF, rarely(left, reflect, y))


def digamma_deficit(x: Array) -> Array:
    """log(x) - digamma(x), for x >= 5."""
    reciprocal = 1 / x
    z = reciprocal * reciprocal
    return fma(z, polynomial(z, coefficients.DIGAMMA_FAR), 0.5 * reciprocal)


def _digamma_right(x: Array) -> Array:
    """digamma(x) for positive x: its asymptotic series, or a few steps to [1, 2)."""
    n = lax.floor(x)
    t = x - n
    root, root_low = coefficients.DIGAMMA_ROOT[width(x)]
    near = ((t - (root - 1)) - root_low) * polynomial(
        t - 0.5, coefficients.DIGAMMA_NEAR
    )
    # Each step up adds a reciprocal. The first shares the approximation's divisor.
    near = where(n >= 2, near + 1, near) / (t + 1)
    steps = where(n == 3, t + 3, fma(t, 2, 5)) / ((t + 2) * (t + 3))
    reciprocal = 1 / x
    near = where(n >= 3, near + steps, where(n == 0, near - reciprocal, near))

    far = log_in_range(x) - digamma_deficit(x)
    return where(x < 5, near, where(x < INF, far, x))


def digamma(x: Array) -> Array:
    """The derivative of lgamma, for every x.

    Within 4 ULP for positive x. For negative x that bound holds away from the roots,
    where the error is absolute.
    """
    left = x < tiny(x)
    y = _digamma_right(where(left, 1 - x, x))

    def reflect() -> Array:
        sine = sinpi(x)
        pole = sine == 0
        if SPECIAL_FUNCTIONS_TAKE_LIMITS:
            pole &= x != 0
        return where(pole, NAN, fma(cospi(x) / sine, -math.pi, y))

    return rarely(left, reflect, y)
