"""The error function, its complement and its inverse."""

import math

from jax import Array, lax

from ...registry import elementwise
from .. import coefficients
from ..elementary.exponential import exp_in_range, exp_of_sum
from ..elementary.logarithm import log1p_reduced, split
from ..floats import (
    INF,
    NAN,
    at_most,
    by_width,
    constant,
    flip_sign,
    fma,
    polynomial,
    rarely,
    two_product,
    where,
    width,
)


def _erf_near(x: Array) -> Array:
    return fma(polynomial(x * x, coefficients.ERF_NEAR), x, x)


@elementwise("erf")
def erf(x: Array) -> Array:
    """erf(x) for every x, within 1.5 ULP."""
    size = lax.abs(x)
    t = at_most(size, by_width(x, 4.0, 6.0)) - 1
    far = 1 - exp_in_range(polynomial(t, coefficients.ERF_FAR))
    return where(size >= 1, flip_sign(far, x), _erf_near(x))


@elementwise("erfc")
def erfc(x: Array) -> Array:
    """1 - erf(x) for every x, within 4 ULP.

    The change of variable is Shepherd and Laframboise's (1981).
    """
    size = at_most(lax.abs(x), by_width(x, 10.0, 28.0))
    excess = polynomial((size - 3) / (size + 3), coefficients.ERFC)
    # The exponential would magnify the square's rounding error x^2 times.
    square, error = two_product(size, size)
    decay = exp_of_sum(-square, -error)
    y = fma(decay, excess, decay) / fma(size, 2, 1)
    return where(size < 0.5, 1 - _erf_near(x), where(x < 0, 2 - y, y))


def _erf_inv_tail(x: Array, rest: Array, level: Array) -> Array:
    root = lax.sqrt(level)
    ratio = polynomial(root - 4, coefficients.ERF_INV_TAIL)
    if width(x) == 64:
        ratio = where(root < 5, ratio, polynomial(root - 6, coefficients.ERF_INV_FAR))
    return where(rest > 0, ratio, where(rest == 0, constant(x, INF), NAN))


@elementwise("erf_inv")
def erf_inv(x: Array) -> Array:
    """The inverse of erf for every x, within 3.5 ULP.

    As in Giles (2011), the result over x is a polynomial in log(1 - x^2). The centre
    is wide enough that only one normal draw in 2,000 needs the tail.
    """
    # Fused, so that next to 1 the difference is not lost to the square's rounding.
    rest = fma(-x, x, 1)
    e, f = split(rest)
    if width(x) == 32:
        t = fma(-f, polynomial(f, coefficients.ERF_INV_LOG), -4 - e)
    else:
        t = fma(log1p_reduced(f), -1 / math.log(2), -4 - e)
    centre = polynomial(t, coefficients.ERF_INV_CENTRE)
    return x * rarely(rest < 2.0**-10, lambda: _erf_inv_tail(x, rest, t + 4), centre)
