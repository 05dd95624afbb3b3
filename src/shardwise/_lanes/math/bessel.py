"""Modified Bessel functions of the first kind, scaled by exp(-|x|)."""

from jax import Array, lax

from . import coefficients
from .exponential import exp_in_range
from .floats import Table, flip_sign, fma, polynomial, where


def _scaled(size: Array, unscaled_near: Array, far: Table) -> Array:
    asymptotic = polynomial(8 / size - 0.5, far) / lax.sqrt(size)
    return where(size <= 8, unscaled_near * exp_in_range(-size), asymptotic)


def bessel_i0e(x: Array) -> Array:
    """exp(-|x|) I0(x) for every x, within 6 ULP."""
    z = x * x
    near = fma(polynomial(z, coefficients.I0_NEAR), z, 1)
    return _scaled(lax.abs(x), near, coefficients.I0_FAR)


def bessel_i1e(x: Array) -> Array:
    """exp(-|x|) I1(x) for every x, within 6 ULP."""
    size = lax.abs(x)
    near = size * polynomial(x * x, coefficients.I1_NEAR)
    return flip_sign(_scaled(size, near, coefficients.I1_FAR), x)
