"""The Hurwitz zeta function, and the derivatives of digamma that it gives."""

from jax import Array, lax

from shardwise._compat import ZETA_TAKES_LIMITS

from ...registry import elementwise
from .. import coefficients
from ..floats import (
    INF,
    NAN,
    at_most,
    by_width,
    constant,
    fma,
    rarely,
    two_sum,
    where,
    width,
)
from ..workspace import int32


def _is_even(n: Array) -> Array:
    return n - 2 * lax.floor(0.5 * n) == 0


def _shifted_power(q: Array, k: Array, s: Array) -> Array:
    """(q + k)^-s, corrected for the rounding of the sum, which s would magnify."""
    base, error = two_sum(q, k)
    power, change = lax.pow(base, -s), s * error / base
    small = (lax.abs(change) < 0.01) & (power < INF)
    return where(small, fma(power, -change, power), power)


def _zeta_right(s: Array, q: Array) -> Array:
    """zeta(s, q) for positive q: a few terms, and Euler-Maclaurin for the rest."""
    terms = by_width(s, 5, 9)
    edge = q + terms
    inverse_square = 1 / (edge * edge)
    weights = coefficients.EULER_MACLAURIN[width(s)]
    series = weights[-1]
    for k in reversed(range(1, len(weights))):
        growth = (s + (2 * k - 1)) * (s + 2 * k) * inverse_square
        series = fma(series, growth, weights[k - 1])
    # The power at the edge can underflow when the integral of the rest does not.
    scale = _shifted_power(q, constant(q, terms), s - 1)
    rest = scale * (1 / (s - 1) + fma(series, s / edge, 0.5) / edge)

    def add_term(state: tuple[Array, Array]) -> tuple[Array, Array]:
        k, total = state
        return k - 1, total + _shifted_power(q, k.astype(q.dtype), s)

    start = int32(terms - 1), where(scale == 0, 0, rest)
    return lax.while_loop(lambda state: state[0] >= 0, add_term, start)[1]


@elementwise("zeta")
def zeta(s: Array, q: Array) -> Array:
    """The sum of (q + k)^-s over k >= 0. Within 4 ULP for q > 0 and s < 12."""
    fraction = q - lax.floor(q)
    y = _zeta_right(s, where(q > 0, q, fraction))

    def add_negative_terms() -> Array:
        sizes = _zeta_right(s, 1 - fraction) - _zeta_right(s, 1 - q)
        return where(s == lax.floor(s), y + where(_is_even(s), sizes, -sizes), NAN)

    y = where((s > 1) & (s < INF), rarely(q < 0, add_negative_terms, y), NAN)
    if not ZETA_TAKES_LIMITS:
        y = where(q < INF, y, NAN)
    pole = (q <= 0) & (q == lax.floor(q))
    y = where(pole, where(_is_even(s), constant(s, INF), NAN), y)
    return where(s == 1, INF, y)


@elementwise("polygamma")
def polygamma(order: Array, x: Array) -> Array:
    """A derivative of digamma. Within 4 ULP for x > 0 and orders up to 5."""

    def derivative() -> Array:
        def multiply(state: tuple[Array, Array]) -> tuple[Array, Array]:
            return state[0] - 1, state[0] * state[1]

        # Beyond 171 the factorial is infinite in both widths.
        start = at_most(order, 172.0), constant(x, 1)
        _, factorial = lax.while_loop(lambda state: state[0] > 1, multiply, start)
        return where(_is_even(order), -factorial, factorial) * zeta(order + 1, x)

    y = lax.cond(order == 0, lambda: lax.digamma(where(x == 0, 0, x)), derivative)
    return where((order >= 0) & (order == lax.floor(order)), y, NAN)
