"""Elementary functions of complex scalars.

Branch cuts and the inverse functions follow Kahan, "Branch cuts for complex
elementary functions" (1987). Errors are a few ULP of the result's magnitude.
"""

import math

from jax import Array, lax

from ..elementary.exponential import exp_of_sum
from ..elementary.logarithm import LN2
from ..elementary.trigonometric import sin_and_cos
from ..floats import (
    INF,
    at_least,
    at_most,
    binary_scale,
    constant,
    epsilon,
    flip_sign,
    fma,
    hypot,
    two_product,
    two_sum,
    where,
)
from ..scalars import over_i, times_i, times_real
from .arithmetic import is_infinite, on_complex, parts, sided_sqrt, unsigned_zero


def _keep_zero(factor: Array, y: Array) -> Array:
    """factor y, where a zero factor wins over a `y` that is not finite."""
    return where((factor == 0) & ~lax.is_finite(y), flip_sign(factor, y), factor * y)


def _has_no_angle(z: Array) -> Array:
    """Whether exp(z) is zero or infinite, in no direction that can be named."""
    return is_infinite(lax.real(z)) & ~lax.is_finite(lax.imag(z))


def _exp(z: Array) -> Array:
    a, b = parts(z)
    sine, cosine = sin_and_cos(b)
    # The magnitude may overflow when a part does not.
    large = a > 80
    size = lax.exp(where(large, 0.5 * a, a))
    again = where(large, size, 1)
    real, imag = size * cosine * again, where(b == 0, b, size * sine * again)
    endless = _has_no_angle(z)
    return lax.complex(where(endless, size, real), where(endless, size * 0, imag))


@on_complex("exp")
def exp(z: Array) -> Array:
    return _exp(lax.complex(lax.real(z), unsigned_zero(lax.imag(z))))


@on_complex("exp2")
def exp2(z: Array) -> Array:
    return _exp(times_real(z, LN2))


@on_complex("expm1")
def expm1(z: Array) -> Array:
    a, b = parts(z)
    sine, cosine = sin_and_cos(b)
    # 1 - cos(b), without its cancellation at a small b.
    versine = where(cosine > 0, sine * sine / (1 + cosine), 1 - cosine)
    imag = where(b == 0, 0, lax.exp(a) * sine)
    return lax.complex(unsigned_zero(fma(lax.expm1(a), cosine, -versine)), imag)


@on_complex("logistic")
def logistic(z: Array) -> Array:
    return 1 / (1 + lax.exp(-z))


def _log_magnitude(a: Array, b: Array, offset: Array, shift: Array) -> Array:
    """log|a + ib|, given that |a + ib|^2 - 1 is also shift^2 + b^2 + offset."""
    scale, inverse = binary_scale(at_least(lax.abs(a), lax.abs(b)))
    x, y = a * inverse, b * inverse
    far = fma(0.5, lax.log(fma(x, x, y * y)), lax.log(scale))
    # Near the unit circle the terms cancel, so keep their rounding errors.
    (p, p_low), (q, q_low) = two_product(shift, shift), two_product(b, b)
    total, first = two_sum(offset, p)
    total, second = two_sum(total, q)
    excess = total + ((first + second) + (p_low + q_low))
    y = where((excess > -0.5) & (excess < 3), 0.5 * lax.log1p(excess), far)
    return where(is_infinite(a) | is_infinite(b), INF, y)


@on_complex("log")
def log(z: Array) -> Array:
    a, b = parts(z)
    return lax.complex(_log_magnitude(a, b, constant(a, -1), a), lax.atan2(b, a))


@on_complex("log2")
def log2(z: Array) -> Array:
    return times_real(lax.log(z), 1 / LN2)


@on_complex("log1p")
def log1p(z: Array) -> Array:
    a, b = parts(z)
    return lax.complex(_log_magnitude(1 + a, b, a + a, a), lax.atan2(b, 1 + a))


@on_complex("pow")
def pow(z: Array, w: Array) -> Array:
    w = w.astype(z.dtype)
    (a, b), (c, d) = parts(z), parts(w)
    size, angle = lax.abs(z), lax.atan2(b, a)
    sine, cosine = sin_and_cos(fma(c, angle, d * lax.log(size)))
    scale = lax.pow(size, c) * lax.exp(-d * angle)
    result = lax.complex(cosine * scale, sine * scale)
    # The limits that XLA takes, for a real exponent.
    at_end = (size == 0) & (c > 0) | (a == INF) & (b == 0) & (c == c)
    limit = lax.complex(lax.pow(size, c), constant(a, 0))
    result = where(at_end & (d == 0), limit, result)
    return where((w == 0) | (z == 1), 1, result)


def _hyperbolic(z: Array) -> tuple[Array, Array]:
    """sinh(z) and cosh(z)."""
    a, b = parts(z)
    sine, cosine = sin_and_cos(b)
    odd, even = lax.sinh(a), lax.cosh(a)
    return (
        lax.complex(odd * cosine, _keep_zero(sine, even)),
        lax.complex(even * cosine, _keep_zero(sine, odd)),
    )


@on_complex("sinh")
def sinh(z: Array) -> Array:
    real, imag = map(unsigned_zero, parts(_hyperbolic(z)[0]))
    return lax.complex(where(_has_no_angle(z), lax.real(z), real), imag)


@on_complex("cosh")
def cosh(z: Array) -> Array:
    real, imag = map(unsigned_zero, parts(_hyperbolic(z)[1]))
    return lax.complex(where(_has_no_angle(z), INF, real), imag)


@on_complex("tanh")
def tanh(z: Array) -> Array:
    a, b = parts(z)
    sine, cosine = sin_and_cos(b)
    size = lax.abs(a)
    # Past 22 the real part is 1 in both widths, and sinh's square could overflow.
    odd = lax.sinh(at_most(size, 22.0))
    divisor = fma(odd, odd, cosine * cosine)
    real = odd * lax.sqrt(fma(odd, odd, 1)) / divisor
    decay = where(size > 22, exp_of_sum(-2 * size, doublings=2), 1 / divisor)
    vanishes = (b == 0) | (size == INF) & ~lax.is_finite(b)
    imag = where(vanishes, 0, sine * cosine * decay)
    return lax.complex(flip_sign(where(size > 22, 1, real), a), imag)


@on_complex("sin")
def sin(z: Array) -> Array:
    real, imag = parts(over_i(_hyperbolic(times_i(z))[0]))
    return lax.complex(where(lax.real(z) == 0, 0, real), imag)


@on_complex("cos")
def cos(z: Array) -> Array:
    real, imag = parts(_hyperbolic(times_i(z))[1])
    return lax.complex(real, where(lax.real(z) == 0, 0, imag))


@on_complex("tan")
def tan(z: Array) -> Array:
    return over_i(tanh(times_i(z)))


def _by_side(y: Array, x: Array) -> Array:
    return flip_sign(y, unsigned_zero(x))


def _arc(z: Array) -> tuple[Array, Array]:
    """cos(u) cosh(v) and |v|, where asin(z) = u + iv."""
    a, b = parts(z)
    x, y = lax.abs(a), lax.abs(b)
    p, q = parts(lax.sqrt(lax.complex(1 - x, y)))
    r, s = parts(lax.sqrt(lax.complex(1 + x, y)))
    # Here the 1 beside z no longer counts, and the products below may overflow.
    huge = (x > 1 / epsilon(x)) | (y > 1 / epsilon(x))
    far = lax.log(lax.abs(lax.complex(0.5 * x, 0.5 * y))) + 2 * LN2
    run = where(huge, y, fma(p, r, q * s))
    return run, where(huge, far, lax.asinh(fma(p, s, q * r)))


@on_complex("asin")
def asin(z: Array) -> Array:
    run, height = _arc(z)
    return lax.complex(lax.atan2(lax.real(z), run), _by_side(height, lax.imag(z)))


@on_complex("acos")
def acos(z: Array) -> Array:
    run, height = _arc(z)
    return lax.complex(lax.atan2(run, lax.real(z)), _by_side(-height, lax.imag(z)))


@on_complex("asinh")
def asinh(z: Array) -> Array:
    return over_i(asin(times_i(z)))


@on_complex("acosh")
def acosh(z: Array) -> Array:
    run, height = _arc(z)
    return lax.complex(height, _by_side(lax.atan2(run, lax.real(z)), lax.imag(z)))


@on_complex("atanh")
def atanh(z: Array) -> Array:
    a, b = parts(z)
    x, y = lax.abs(a), lax.abs(b)
    gap = hypot(1 - x, y)
    ratio = x / gap / gap
    # Next to the pole the ratio overflows, although its logarithm is modest.
    real = where(
        ratio < 2.0**100, 0.25 * lax.log1p(4 * ratio), 0.5 * (LN2 - lax.log(gap))
    )
    imag = 0.5 * lax.atan2(y + y, fma(1 - x, 1 + x, -y * y))
    huge = (x > 1 / epsilon(x) ** 2) | (y > 1 / epsilon(x) ** 2)
    real = where(is_infinite(a) | is_infinite(b) | (gap == INF), 0, real)
    imag = where(huge & (y == y), math.pi / 2, imag)
    real = where((a == 0) & (b != b), 0, real)
    side = where(huge, unsigned_zero(b), b)
    return lax.complex(_by_side(real, a), flip_sign(imag, side))


@on_complex("atan")
def atan(z: Array) -> Array:
    return over_i(atanh(times_i(z)))


@on_complex("atan2")
def atan2(y: Array, x: Array) -> Array:
    # Whole products by i, as in XLA: `times_i` would give zeros other signs.
    return complex(0, -1) * lax.log((x + 1j * y) / sided_sqrt(x * x + y * y))
