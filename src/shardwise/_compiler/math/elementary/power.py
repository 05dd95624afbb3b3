"""Powers and roots."""

from jax import Array, lax

from ...registry import Numbers, elementwise, harmless
from .. import coefficients
from ..floats import (
    INF,
    NAN,
    constant,
    flip_sign,
    fma,
    nearest,
    ordered_two_sum,
    polynomial,
    tiny,
    two_product,
    where,
    width,
)
from ..scalars import multiply_add
from .exponential import exp_in_range, exp_of_sum
from .logarithm import log_in_range, split


def _cubic_terms(s: Array, z: Array) -> tuple[Array, Array]:
    """2 atanh(s) - 2s as a sum of two floats, given z, the rounded square of s."""
    third, third_low = coefficients.TWO_THIRDS[width(s)]
    rest = fma(z, polynomial(z, coefficients.POW_LOG), third_low)
    cube, cube_low = two_product(z, s)
    cube_low = fma(fma(s, s, -z), s, cube_low)
    factor, factor_low = ordered_two_sum(constant(s, third), rest)
    high, low = two_product(cube, factor)
    return high, fma(cube, factor_low, fma(cube_low, factor, low))


def precise_log(x: Array) -> tuple[Array, Array]:
    """log(x) of a positive normal number, as a sum good to ten more bits than x."""
    e, f = split(x)
    # log(1 + f) = 2 atanh(s), where s = f / (2 + f).
    reciprocal = 1 / (2 + f)
    s = f * reciprocal
    s_low = fma(-s, f, fma(s, -2, f)) * reciprocal
    z = s * s
    cubic, low = _cubic_terms(s, z)
    low = fma(s_low + s_low, fma(z, z, z) + 1, low)

    ln2, ln2_low = coefficients.LN2[width(x)]
    whole, whole_low = two_product(e, ln2)
    high, first_error = ordered_two_sum(whole, s + s)
    high, second_error = ordered_two_sum(high, cubic)
    return high, (fma(e, ln2_low, whole_low) + low) + (first_error + second_error)


@elementwise("pow")
def pow(x: Array, y: Array) -> Array:
    """x^y for every x and y, within 2 ULP, with C's special cases."""
    y = y.astype(x.dtype)
    size = lax.abs(x)
    # The product by y would magnify a plain logarithm's error |y log(x)| times.
    high, low = precise_log(size)
    high = where(size < tiny(x), -INF, where(size < INF, high, size))
    low = where(lax.abs(high) < INF, low, 0)
    product, error = two_product(y, high)
    result = exp_of_sum(product, fma(y, low, error))
    result = where((size == 1) | (y == 0), 1, result)

    whole = nearest(y) == y
    half = 0.5 * y
    result = where(whole & (nearest(half) != half), flip_sign(result, x), result)
    return where(~whole & (x <= -tiny(x)) & (x > -INF), NAN, result)


@elementwise("rsqrt")
def rsqrt(x: Array) -> Array:
    """1 / sqrt(x) for every x, within 1.5 ULP."""
    return 1 / lax.sqrt(x)


@elementwise("cbrt")
def cbrt(x: Array) -> Array:
    """The cube root of every x, within 1 ULP: an estimate, then one Newton step."""
    size = lax.abs(x)
    y = exp_in_range(log_in_range(size) * (1 / 3))
    y = fma(size / (y * y) - y, 1 / 3, y)
    # Zeros, infinities and NaN are their own cube roots.
    return where((size >= tiny(x)) & (size < INF), flip_sign(y, x), x)


@elementwise("one_minus_square")
def one_minus_square(x: Array) -> Array:
    """1 - x^2, without cancellation near 1."""
    return (1 + x) * (1 - x)


@elementwise("polynomial", accepts=harmless("unroll"), on=Numbers.ANY)
def power_series(x: Array, *terms: Array) -> Array:
    """A polynomial with traced coefficients, from the lowest power up."""
    total = terms[-1]
    for term in reversed(terms[:-1]):
        total = multiply_add(total, x, term)
    return total
