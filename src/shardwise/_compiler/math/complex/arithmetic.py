"""Arithmetic, comparison and roots of complex scalars."""

from collections.abc import Callable
from functools import partial

import numpy as np
from jax import Array, lax

from ...registry import Numbers, elementwise, harmless
from ..floats import (
    INF,
    NAN,
    at_least,
    binary_scale,
    constant,
    flip_sign,
    fma,
    hypot,
    rarely,
    where,
)
from ..scalars import is_complex

on_complex = partial(elementwise, on=Numbers.COMPLEX)


def parts(z: Array) -> tuple[Array, Array]:
    return lax.real(z), lax.imag(z)


def is_infinite(x: Array) -> Array:
    return lax.abs(x) == INF


@on_complex("add", "add_any")
def add(z: Array, w: Array) -> Array:
    return lax.complex(lax.real(z) + lax.real(w), lax.imag(z) + lax.imag(w))


@on_complex("sub")
def sub(z: Array, w: Array) -> Array:
    return lax.complex(lax.real(z) - lax.real(w), lax.imag(z) - lax.imag(w))


@on_complex("neg")
def neg(z: Array) -> Array:
    return lax.complex(-lax.real(z), -lax.imag(z))


@on_complex("conj", accepts=harmless("input_dtype"))
def conj(z: Array) -> Array:
    if not is_complex(z):
        return lax.complex(z, lax.full_like(z, 0))
    return lax.complex(lax.real(z), -lax.imag(z))


@on_complex("mul")
def mul(z: Array, w: Array, *, out_dtype: np.dtype | None = None) -> Array:
    # Not fused, so that z conj(z) is exactly real and the product commutes.
    if out_dtype is not None:
        z, w = z.astype(out_dtype), w.astype(out_dtype)
    (a, b), (c, d) = parts(z), parts(w)
    return lax.complex(a * c - b * d, a * d + b * c)


@on_complex("square")
def square(z: Array) -> Array:
    a, b = parts(z)
    # Factors avoid cancellation. Equal sizes give 0 even where their sum overflows.
    real = where(lax.abs(a) == lax.abs(b), a - a, (a - b) * (a + b))
    return lax.complex(real, 2 * (a * b))


@on_complex("div")
def div(z: Array, w: Array) -> Array:
    """Smith's division (1962), with C's answers for zeros and infinities."""
    (a, b), (c, d) = parts(z), parts(w)
    tall = lax.abs(c) < lax.abs(d)
    large, small = where(tall, d, c), where(tall, c, d)
    ratio = small / large
    divisor = fma(small, ratio, large)
    real = where(tall, fma(a, ratio, b), fma(b, ratio, a)) / divisor
    imag = where(tall, fma(b, ratio, -a), fma(-a, ratio, b)) / divisor

    def recover() -> tuple[Array, Array]:
        direction = lambda x: flip_sign(is_infinite(x).astype(x.dtype), x)
        finite = lambda x, y: lax.is_finite(x) & lax.is_finite(y)
        grows = (is_infinite(a) | is_infinite(b)) & finite(c, d)
        shrinks = (is_infinite(c) | is_infinite(d)) & finite(a, b)
        p, q = where(grows, direction(a), a), where(grows, direction(b), b)
        r, s = where(shrinks, direction(c), c), where(shrinks, direction(d), d)
        scale = where(grows, INF, where(shrinks, constant(a, 0), NAN))
        pole, infinity = (c == 0) & (d == 0), flip_sign(constant(a, INF), c)
        return (
            where(pole, infinity * a, scale * (p * r + q * s)),
            where(pole, infinity * b, scale * (q * r - p * s)),
        )

    return lax.complex(*rarely((real != real) & (imag != imag), recover, (real, imag)))


@on_complex("integer_pow")
def integer_pow(z: Array, *, y: int) -> Array:
    result, factor, remaining = None, z, y if y > 0 else -y
    while remaining:
        if remaining & 1:
            result = factor if result is None else result * factor
        remaining >>= 1
        factor = factor * factor if remaining else factor
    if result is None:
        return lax.full_like(z, 1)
    return 1 / result if y < 0 else result


@on_complex("abs")
def magnitude(z: Array) -> Array:
    a, b = parts(z)
    return where(is_infinite(a) | is_infinite(b), INF, hypot(a, b))


@on_complex("sign")
def sign(z: Array) -> Array:
    (a, b), size = parts(z), lax.abs(z)
    return where(size == 0, z, lax.complex(a / size, b / size))


def unsigned_zero(x: Array) -> Array:
    """`x`, with 0 for -0.

    XLA's roots and inverse sines take both zeros for the upper side of a cut, where
    NumPy tells them apart. The zeros of a result matter too, as a logarithm may follow.
    """
    return where(x == 0, 0, x)


def _root(z: Array) -> tuple[Array, Array]:
    """The sizes of the principal root's parts, as Kahan (1987) gives them."""
    a, b = parts(z)
    # Scale by an even power of two, so that the root of the scale is exact.
    scale, inverse = binary_scale(lax.sqrt(at_least(lax.abs(a), lax.abs(b))))
    x, y = lax.abs(a) * inverse * inverse, b * inverse * inverse
    large = lax.sqrt(0.5 * (x + lax.sqrt(fma(x, x, y * y)))) * scale
    small = where(large == 0, 0, lax.abs(b) / (large + large))
    large = where(is_infinite(a) | is_infinite(b), INF, large)
    small = where(is_infinite(b), INF, small)
    return where(a < 0, small, large), where(a < 0, large, small)


@on_complex("sqrt")
def sqrt(z: Array) -> Array:
    real, imag = _root(z)
    return lax.complex(real, where(lax.imag(z) < 0, -imag, imag))


def sided_sqrt(z: Array) -> Array:
    """The root on that side of the cut which the sign of a zero part chooses."""
    real, imag = _root(z)
    return lax.complex(real, flip_sign(imag, lax.imag(z)))


@on_complex("rsqrt")
def rsqrt(z: Array) -> Array:
    # In XLA this one does tell the zeros apart.
    real, imag = parts(1 / lax.complex(*_root(z)))
    return lax.complex(real, flip_sign(-lax.abs(imag), lax.imag(z)))


def _lexicographic(compare: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def choose(z: Array, w: Array) -> Array:
        (a, b), (c, d) = parts(z), parts(w)
        return where(where(a == c, compare(b, d), compare(a, c)), z, w)

    return choose


on_complex("max")(_lexicographic(lax.gt))
on_complex("min")(_lexicographic(lax.lt))
