"""Modified Bessel functions of the first kind, scaled by exp(-|x|)."""

from jax import Array, lax

from ...registry import elementwise
from .. import coefficients
from ..elementary.exponential import exp_in_range
from ..floats import Table, flip_sign, fma, polynomial, two_product, where


def _scaled(size: Array, unscaled_near: Array, far: Table) -> Array:
    asymptotic = polynomial(8 / size - 0.5, far) / lax.sqrt(size)
    return where(size <= 8, unscaled_near * exp_in_range(-size), asymptotic)


@elementwise("bessel_i0e")
def bessel_i0e(x: Array) -> Array:
    """exp(-|x|) I0(x) for every x, within 4 ULP."""
    size = lax.abs(x)
    z, error = two_product(x, x)
    series = polynomial(z, coefficients.I0_NEAR)
    # The series would magnify the rounding error of z about 0.45 |x| times.
    near = fma(series, z, fma(series, 0.45 * size * error, 1))
    return _scaled(size, near, coefficients.I0_FAR)


@elementwise("bessel_i1e")
def bessel_i1e(x: Array) -> Array:
    """exp(-|x|) I1(x) for every x, within 4 ULP."""
    size = lax.abs(x)
    z, error = two_product(x, x)
    series = polynomial(z, coefficients.I1_NEAR)
    near = fma(series, size, series * (0.38 * error))
    return flip_sign(_scaled(size, near, coefficients.I1_FAR), x)
