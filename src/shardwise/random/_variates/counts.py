"""One Poisson, binomial or multinomial variate, from uniforms of its own.

Small means use inversion. Large ones use Hörmann's transformed rejection (1993: PTRS
and BTRS), with densities in the form of Loader (2000), which does not cancel. Counts
are held as offsets from the whole part of the mean, so they stay exact past 2**24.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from shardwise._generators import BoundThreefry2x32, Word

from .numbers import near_one

_block = BoundThreefry2x32().block
_Triple = tuple[Array, Array, Array]

BEYOND_ANY_COUNT = 1e30
_LARGE_MEAN = 10
# Inversion searches down from the far tail for uniforms below this.
_TAIL = 2.0**-10
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)


class Stream(NamedTuple):
    """An element's supply of uniforms: Threefry blocks at (attempt, element)."""

    words: Array
    element: Array

    def uniforms(self, attempt: Word, dtype: np.dtype) -> tuple[Array, Array]:
        """One uniform on [-1/2, 1/2] and one on (0, 1], both finest near zero."""
        block = lambda n: _block(tuple(self.words), (n, self.element))
        if dtype == np.float32:
            a, b = block(attempt)
        else:
            pair = block(attempt + attempt), block(attempt + attempt + np.uint32(1))
            a, b = (x.astype(np.uint64) << 32 | y.astype(np.uint64) for x, y in pair)
        width = 8 * a.dtype.itemsize
        a, b = (x.astype(f"int{width}").astype(dtype) + 0.5 for x in (a, b >> 1))
        return a * 2.0**-width, b * 2.0 ** (1 - width)


def _invert(stream: Stream, at_zero: Array, ratio: Callable[[Array], Array]) -> Array:
    """The largest k with P(X >= k) > v. `ratio(k)` is P(X = k) / P(X = k - 1)."""
    v = stream.uniforms(np.uint32(0), at_zero.dtype)[1]
    zero = jnp.zeros_like(v)

    def upwards(v: Array) -> Array:
        def step(state: _Triple) -> _Triple:
            k, mass, beyond = state
            mass = mass * ratio(k + 1)
            return k + 1, mass, beyond - mass

        start = zero, at_zero, 1 - at_zero
        return lax.while_loop(lambda state: state[2] > v, step, start)[0]

    # Taking masses from one leaves only rounding error in the tail. Adding them up
    # from where they are negligible keeps their relative accuracy.
    def downwards(v: Array) -> Array:
        def climb(state: _Triple) -> _Triple:
            k, _, above = state
            return k + 1, above, above * ratio(k + 2)

        def descend(state: _Triple) -> _Triple:
            k, mass, onward = state
            mass = mass / ratio(k)
            return k - 1, mass, onward + mass

        least = v * jnp.finfo(v.dtype).eps
        start = zero, at_zero, at_zero * ratio(zero + 1)
        k, mass, _ = lax.while_loop(lambda state: state[2] > least, climb, start)
        return lax.while_loop(lambda state: state[2] <= v, descend, (k, mass, mass))[0]

    # Under `vmap` both searches run for every element, so each must end for any `v`.
    return lax.cond(
        v < _TAIL,
        lambda: downwards(jnp.minimum(v, _TAIL)),
        lambda: upwards(jnp.maximum(v, _TAIL)),
    )


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array | float:
    result = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def _stirling_error(x: Array) -> Array:
    """log((x - 1)!) less Stirling's formula, for a whole x of at least one."""
    terms, tabulated = (3, 4) if x.dtype == np.float32 else (6, 12)
    inverse = 1 / x
    error = inverse * _polynomial(inverse * inverse, _STIRLING[:terms])
    for n in range(1, tabulated + 1):
        formula = (n - 0.5) * math.log(n) - n + math.log(2 * math.pi) / 2
        error = jnp.where(x == n, math.lgamma(n) - formula, error)
    return error


def _log_mass(k: Array, excess: Array, mean: Array) -> Array:
    """log(sqrt(2 pi mean) P(k)) for a Poisson variate, where `excess` is k - mean."""
    x, excess = k + 1, excess + 1
    log_ratio = jnp.log(x / mean)
    t = excess / (x + mean)
    terms = 4 if x.dtype == np.float32 else 8
    series = _polynomial(t * t, [2 / (2 * n + 3) for n in range(terms)])
    # Near the mean the deviance's two terms cancel, so it comes from Loader's series.
    near = t * (excess + x * t * t * series)
    deviance = jnp.where(abs(t) < 0.1, near, x * log_ratio - excess)
    return log_ratio / 2 - deviance - _stirling_error(x)


class _Hat(NamedTuple):
    """Hörmann's dominating curve, in his notation."""

    a: Array
    b: Array
    centre: Array
    height: Array
    squeeze: Array


def _reject(stream: Stream, hat: _Hat, log_density: Callable[[Array], Array]) -> Array:
    """An offset whose density is `log_density`, which is NaN outside its support."""

    def attempt(state: tuple[Word, Array, ArrayLike]) -> tuple[Word, Array, Array]:
        number = state[0]
        u, v = stream.uniforms(number, hat.b.dtype)
        margin = 0.5 - abs(u)
        slope = hat.a / margin
        offset = jnp.floor((2 * slope + hat.b) * u + hat.centre)
        level = jnp.log(v * hat.height / (slope / margin + hat.b))
        accepted = (margin >= 0.07) & (v <= hat.squeeze) | (level < log_density(offset))
        return number + np.uint32(1), offset, ~accepted

    start = np.uint32(0), jnp.zeros_like(hat.b), np.True_
    return lax.while_loop(lambda state: state[2], attempt, start)[1]


def _large_poisson(stream: Stream, mean: Array) -> tuple[Array, Array]:
    whole, root = jnp.floor(mean), jnp.sqrt(mean)
    part = mean - whole
    b = 0.931 + 2.53 * root
    hat = _Hat(
        a=-0.059 + 0.02483 * b,
        b=b,
        centre=part + 0.43,
        height=(1.1239 + 1.1328 / (b - 3.4)) * root * math.sqrt(2 * math.pi),
        squeeze=0.9277 - 3.6224 / (b - 2),
    )

    def log_density(offset: Array) -> Array:
        k = whole + offset
        return jnp.where(k >= 0, _log_mass(k, offset - part, mean), np.nan)

    return whole, _reject(stream, hat, log_density)


def poisson(index: Array, words: Array, mean: Array, *, dtype: np.dtype) -> Array:
    """A count that saturates at the top of `dtype`, or -1 for an invalid mean."""
    stream, valid = Stream(words, index), mean >= 0
    mean = jnp.minimum(mean, BEYOND_ANY_COUNT)
    is_large = valid & (mean >= _LARGE_MEAN)
    small = jnp.where(valid & ~is_large, mean, 0)
    whole, offset = lax.cond(
        is_large,
        lambda: _large_poisson(stream, jnp.where(is_large, mean, _LARGE_MEAN)),
        lambda: (_invert(stream, jnp.exp(-small), lambda k: small / k), 0 * small),
    )
    rounded = whole + offset
    # Past 2**24 the sum rounds, and what it drops is added back among integers.
    lost = jnp.where(rounded < float(np.iinfo(dtype).max), whole - rounded + offset, 0)
    count = rounded.astype(dtype) + lost.astype(np.int32).astype(dtype)
    return jnp.where(valid, count, np.int8(-1).astype(dtype))


def _small_binomial(stream: Stream, n: Array, p: Array) -> Array:
    odds = p / (1 - p)
    return _invert(stream, jnp.exp(n * jnp.log1p(-p)), lambda k: odds * (n - k + 1) / k)


def _large_binomial(stream: Stream, n: Array, p: Array) -> tuple[Array, Array]:
    mean = n * p
    whole, root = jnp.floor(mean), jnp.sqrt(mean * (1 - p))
    part = mean - whole
    b = 1.15 + 2.53 * root
    hat = _Hat(
        a=-0.0873 + 0.0248 * b + 0.01 * p,
        b=b,
        centre=part + 0.5,
        height=(2.83 + 5.1 / b) * root,
        squeeze=0.92 - 4.2 / b,
    )

    # Successes and failures are two Poisson counts, given their sum.
    def log_mass(offset: Array) -> Array:
        k, excess = whole + offset, offset - part
        both = _log_mass(k, excess, mean) + _log_mass(n - k, -excess, n - mean)
        return jnp.where((k >= 0) & (k <= n), both, np.nan)

    at_mode = log_mass(jnp.floor(part + p))
    return whole, _reject(stream, hat, lambda offset: log_mass(offset) - at_mode)


def _divide(stream: Stream, n: Array, p: Array, q: Array) -> tuple[Array, Array]:
    """Successes and failures, in the dtype of `n`, whose chances are `p` and `q`.

    The rarer of the two is drawn. Invalid parameters give NaN, as does inf times zero.
    """
    valid = (n >= 0) & (p >= 0) & (q >= 0)
    usable, is_rare = valid & jnp.isfinite(n), p < 0.5
    total = jnp.where(usable, jnp.floor(n), 0)
    trials = total.astype(p.dtype)
    chance = jnp.where(usable, jnp.where(is_rare, p, q), 0)
    is_large = trials * chance >= _LARGE_MEAN
    # Under `vmap` both methods run, so each is given parameters that it can finish.
    large = jnp.where(is_large, trials, 100), jnp.where(is_large, chance, 0.5)
    small = jnp.where(is_large, 0, trials), chance
    whole, offset = lax.cond(
        is_large,
        lambda: _large_binomial(stream, *large),
        lambda: (_small_binomial(stream, *small), jnp.zeros_like(chance)),
    )
    rare = whole.astype(n.dtype) + offset.astype(n.dtype)
    endless = jnp.where(valid & (p > 0) & (q > 0), n, np.nan).astype(n.dtype)
    successes = jnp.where(usable, jnp.where(is_rare, rare, total - rare), endless)
    failures = jnp.where(usable, jnp.where(is_rare, total - rare, rare), endless)
    return successes, failures


def binomial(index: Array, words: Array, n: Array, p: Array) -> Array:
    """A count as a float."""
    return _divide(Stream(words, index), n, p, 1 - p)[0]


def shares(p: Array) -> tuple[Array, Array]:
    """The chances of each category and of all later ones, given no earlier one.

    Taking the second from one would lose a rare category that follows a common one.
    """
    p = near_one(jnp.maximum(p, 0))  # A remainder, 1 - sum, may round below zero.
    onward = lax.cumsum(p, p.ndim - 1, reverse=True)
    later = jnp.concatenate([onward[..., 1:], jnp.zeros_like(p[..., :1])], -1)
    divisor = jnp.where(onward == 0, 1, onward)
    others = jnp.where(onward == 0, 1, later / divisor)
    return jnp.clip(p / divisor, 0, 1), jnp.clip(others, 0, 1)


def multinomial(index: Array, words: Array, n: Array, p: Array, q: Array) -> Array:
    """Counts in the dtype of `n`, given the categories' `shares`."""

    def step(
        state: tuple[Word, Array], chances: tuple[Array, Array]
    ) -> tuple[tuple[Word, Array], Array]:
        category, left = state
        own = _block(tuple(words), (np.uint32(0), category))
        count, left = _divide(Stream(jnp.stack(own), index), left, *chances)
        return (category + np.uint32(1), left), count

    return lax.scan(step, (np.uint32(0), n), (p, q))[1]
