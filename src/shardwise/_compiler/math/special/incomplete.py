"""The regularised incomplete gamma and beta functions.

Each is a density times a series or a continued fraction (DLMF 8.7.1, 8.9.2 and
8.17.22). The density's logarithm sets the error: about |log(result)| ULP, and 1,000 at
worst for parameters below 300.
"""

import math

import jax
from jax import Array, lax

from shardwise._compat import IGAMMA_TAKES_LIMITS

from ...registry import elementwise
from .. import coefficients
from ..floats import (
    INF,
    NAN,
    by_width,
    constant,
    epsilon,
    fma,
    horner,
    polynomial,
    rarely,
    where,
)
from .gamma import digamma_deficit, stirling_correction

# Bounds the work for any input. Below `_huge`, the gamma functions need fewer.
MOST_TERMS = 20_000
# The first two functions of Temme's uniform expansion, as series (DLMF 8.12.12).
TEMME_0 = (-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600, 1 / 25515)
TEMME_1 = (-1 / 540, -1 / 288, 1 / 378, -77 / 77760)
# The count of terms, the state of the sum, and that state's derivatives.
_Carry = tuple[Array, tuple[Array, ...], tuple[Array, ...]]


def _huge(a: Array) -> Array:
    return a > by_width(a, 1e4, 1e6)


def _deviance(a: Array, x: Array) -> Array:
    """x - a - a log(x / a), without cancellation when x is near a."""
    # Halves, so that the sum cannot overflow.
    s = (0.5 * x - 0.5 * a) / (0.5 * x + 0.5 * a)
    z = s * s
    cubic = z * fma(z, polynomial(z, coefficients.POW_LOG), 2 / 3)
    near = s * fma(-a, cubic, x - a)
    return where(lax.abs(s) < 0.17, near, fma(-a, lax.log(x / a), x - a))


def _log_density(a: Array, x: Array) -> Array:
    """The logarithm of x^a exp(-x) / gamma(a + 1), by Loader's method (2000)."""
    large = a > 4.5
    logarithm = lax.log(where(large, a, x))
    spread = 0.5 * (logarithm + math.log(2 * math.pi)) + stirling_correction(a)
    direct = fma(a, logarithm, -x) - lax.lgamma(a + 1)
    return where(large, -(_deviance(a, x) + spread), direct)


def _expansion(a: Array, x: Array, differentiate: bool) -> tuple[Array, Array, Array]:
    """Whether this sums the lower tail, the sum, and if asked its derivative in `a`.

    Steed's method makes the upper tail's continued fraction a series too, so one
    loop serves lanes on either side.
    """
    # The fraction's terms cancel until x is a little past the mean.
    lower = (x < 1) | (x < fma(lax.sqrt(a), 0.5, a))

    def advance(n: Array, a: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        ratio, term, total = state
        carried = n * (n - a) * ratio
        ratio = 1 / where(lower, a + n, (x - a) + (2 * n + 1) - carried)
        term = term * ratio * where(lower, x, carried)
        return ratio, term, total + term

    def begin(a: Array) -> tuple[Array, ...]:
        ratio = 1 / where(lower, 1, (x - a) + 1)
        return ratio, ratio, ratio

    one = constant(a, 1)

    def step(carry: _Carry) -> _Carry:
        n, state, slopes = carry
        if not differentiate:
            return n + 1, advance(n, a, state), slopes
        return n + 1, *jax.jvp(lambda *z: advance(n, *z), (a, state), (one, slopes))

    def unfinished(carry: _Carry) -> Array:
        n, state, slopes = carry
        moving = lambda s: lax.abs(s[1]) > (epsilon(a) / 4) * lax.abs(s[2])
        more = moving(state) | moving(slopes) if differentiate else moving(state)
        return more & (n < MOST_TERMS) & (a >= 0) & (x >= 0) & ~_huge(a)

    state, slopes = (
        jax.jvp(begin, (a,), (one,)) if differentiate else (begin(a), begin(a))
    )
    _, state, slopes = lax.while_loop(unfinished, step, (one, state, slopes))
    return lower, state[2], slopes[2]


def _temme(a: Array, x: Array) -> tuple[Array, Array, Array]:
    """For huge `a`: the tail on x's side of the mean, and dP/da."""
    deviance = _deviance(a, x)
    eta = lax.sign(x - a) * lax.sqrt(2 * deviance / a)
    density = lax.exp(-deviance) / (lax.sqrt(a) * math.sqrt(2 * math.pi))
    series = horner(eta, TEMME_0) + horner(eta, TEMME_1) / a
    upper = x >= a
    tail = 0.5 * lax.erfc(lax.sqrt(deviance)) + density * where(upper, series, -series)

    excess = (x - a) / a
    logarithm = lax.log1p(excess)
    slope = horner(eta, [k * c for k, c in enumerate(TEMME_0)][1:])
    over_eta = lambda y: where(eta == 0, 1, y / eta)
    rate = (
        over_eta(logarithm)
        + (logarithm - 0.5 / a) * series
        - slope * over_eta(excess) / a
    )
    vanishes = ~(density > 0)
    return ~upper, where(vanishes, 0, tail), where(vanishes, 0, -density * rate)


def _gamma_tail(a: Array, x: Array) -> tuple[Array, Array]:
    """Whether the second result is the lower tail or the upper, and that tail."""
    lower, total, _ = _expansion(a, x, differentiate=False)
    tail = lax.exp(_log_density(a, x)) * where(lower, total, a * total)
    lower, tail = rarely(_huge(a), lambda: _temme(a, x)[:2], (lower, tail))
    lower &= a != 0
    tail = where((x == INF) | (a == 0), 0, tail)
    valid = (a >= 0) & (x >= 0) & ((a > 0) | (x > 0))
    if IGAMMA_TAKES_LIMITS:
        valid &= (a < INF) | (x < INF)
    else:
        valid &= (a < INF) | (x < 1) | (x == INF)
    return lower, where(valid, tail, NAN)


@elementwise("igamma")
def igamma(a: Array, x: Array) -> Array:
    """P(a, x), the gamma distribution's lower tail."""
    lower, tail = _gamma_tail(a, x)
    # As in JAX, a = 0 has its limit only from x = 1 on.
    return where((a == 0) & (x < 1), NAN, where(lower, tail, 1 - tail))


@elementwise("igammac")
def igammac(a: Array, x: Array) -> Array:
    """Q(a, x), the gamma distribution's upper tail."""
    lower, tail = _gamma_tail(a, x)
    return where(lower, 1 - tail, tail)


@elementwise("igamma_grad_a")
def igamma_grad_a(a: Array, x: Array) -> Array:
    """The derivative of P(a, x) in `a`."""
    lower, total, slope = _expansion(a, x, differentiate=True)
    rate = lax.log(x) - lax.digamma(where(lower, a + 1, a))
    # Near a large mean, those two terms cancel.
    central = lax.log1p((x - a) / a) + digamma_deficit(a) - where(lower, 1 / a, 0)
    rate = where((a > 5) & (x > 0.5 * a), central, rate)
    y = lax.exp(_log_density(a, x)) * fma(rate, total, slope) * where(lower, 1, -a)
    y = rarely(_huge(a), lambda: _temme(a, x)[2], y)
    y = where(x == 0, 0, where((a < INF) & (x < INF), y, NAN))
    return where((a > 0) & (x >= 0), y, NAN)


def _beta_fraction(a: Array, b: Array, x: Array) -> Array:
    """The continued fraction, two levels a step, by Lentz's method."""

    def level(numerator: Array, c: Array, d: Array) -> tuple[Array, Array]:
        return 1 + numerator / c, 1 / fma(numerator, d, 1)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        m, c, d, value, _ = state
        k = a + 2 * m
        c, d = level(m / k * ((b - m) / (k - 1)) * x, c, d)
        value = value * (c * d)
        c, d = level(-(a + m) / k * ((a + b + m) / (k + 1)) * x, c, d)
        return m + 1, c, d, value * (c * d), lax.abs(fma(c, d, -1))

    def unfinished(state: tuple[Array, ...]) -> Array:
        return (state[4] > epsilon(x)) & (state[0] < MOST_TERMS) & (x > 0)

    one = constant(x, 1)
    first = 1 / fma(-(a + b) / (a + 1), x, 1)
    return lax.while_loop(unfinished, step, (one, one, first, first, one))[3]


@elementwise("regularized_incomplete_beta")
def regularized_incomplete_beta(a: Array, b: Array, x: Array) -> Array:
    """The beta distribution's lower tail."""
    n = a + b
    valid = (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & (n > 0)
    valid &= (a < INF) | (b < INF)
    # The fraction converges quickly below the mean; above it, take the other tail.
    lower = x < (a + 1) / (n + 2)
    p, q = where(lower, a, b), where(lower, b, a)
    # With x = 0 an invalid lane leaves the loop at once, and holds up no other.
    fraction = _beta_fraction(p, q, where(valid, where(lower, x, 1 - x), 0))
    logarithm = _log_density(a, n * x) + _log_density(b, n * (1 - x))
    tail = lax.exp(logarithm - _log_density(n, n)) * (q / n) * fraction
    y = where(lower, tail, 1 - tail)

    all_at_zero, all_at_one = (a == 0) | (b == INF), (b == 0) | (a == INF)
    y = where((x == 0) | (all_at_one & (x < 1)), 0, y)
    y = where((x == 1) | (all_at_zero & (x > 0)), 1, y)
    return where(valid, y, NAN)
