"""Arithmetic that reads the same for real and complex numbers."""

import numpy as np
from jax import Array, lax

from .floats import NAN, constant, fma


def is_complex(x: Array) -> bool:
    return np.issubdtype(x.dtype, np.complexfloating)


def multiply_add(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c` for any type of number; fused for real floats."""
    return fma(a, b, c) if np.issubdtype(c.dtype, np.floating) else a * b + c


def conjugate(x: Array) -> Array:
    return lax.conj(x) if is_complex(x) else x


def real_part(x: Array) -> Array:
    return lax.real(x) if is_complex(x) else x


def undefined(like: Array) -> Array:
    """NaN in every part, as JAX gives for a factorisation that failed."""
    return constant(like, complex(NAN, NAN) if is_complex(like) else NAN)


def taxicab(x: Array) -> Array:
    """A cheap magnitude, by which LAPACK ranks pivots."""
    return lax.abs(lax.real(x)) + lax.abs(lax.imag(x)) if is_complex(x) else lax.abs(x)


def times_real(x: Array, factor: Array | float) -> Array:
    if is_complex(x):
        return lax.complex(lax.real(x) * factor, lax.imag(x) * factor)
    return x * factor


def times_i(z: Array) -> Array:
    return lax.complex(-lax.imag(z), lax.real(z))


def over_i(z: Array) -> Array:
    return lax.complex(lax.imag(z), -lax.real(z))
