"""Distributions made of gamma variates, with JAX's use of keys.

They combine the variates' logarithms, since a variate of a small shape underflows
long before the result does.
"""

import functools
import math
from collections.abc import Callable
from typing import ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._draw import (
    Element,
    Formula,
    Positions,
    Site,
    Whole,
    compute,
    draw,
    has_lanes,
    suits_rows,
)
from .._requests import CLOSE, OPTIONS, Request, sampler
from .._variates.gamma import gamma as variate
from .._variates.gamma import log_ratio, unit

_P = ParamSpec("_P")


def _elementwise(
    reference: Callable[_P, Array], formula: Formula, *names: str
) -> Callable[_P, Array]:
    """The sampler whose elements are `formula` of the parameters called `names`."""

    @sampler(reference, CLOSE)
    def method(request: Request) -> Array:
        if request.options.get("method", "exact") != "exact":
            return request.by_jax()
        values = request.floats(*names)
        # A rejection loop gains from a kernel however few the elements are.
        return compute(formula, request.key, request.result.shape, *values, fewest=1)

    return method


def _negligible(a: Array) -> float:
    """A shape at which no result can tell itself from the limit at zero."""
    return float(jnp.finfo(a.dtype).eps) ** 2


def _lifted(a: Array, largest: Array) -> Array:
    """A shape among others, whose logarithm and its derivative do not overflow.

    When all are negligible, only their ratios decide which variate dwarfs the rest.
    """
    floor = _negligible(a)
    lift = jnp.where(largest < floor**2, 1 / floor, 1).astype(a.dtype)
    return jnp.where(a < floor, lax.stop_gradient(a) * lift, a)


def _log_share(site: Site, key: Array, a: Array, largest: Array) -> Array:
    """The log of a variate over `unit(largest)`. Infinite shapes share everything."""
    largest = lax.stop_gradient(largest)
    endless = largest == np.inf
    own, top = (unit(jnp.where(endless, 1, x)) for x in (a, largest))
    # With the roots, no reciprocal underflows.
    offset = 2 * jnp.log(jnp.sqrt(own) / jnp.sqrt(top))
    offset = jnp.where(endless & (a < largest), -np.inf, offset)
    return site.each(log_ratio, key, _lifted(a, largest)) + offset


def _gamma(site: Site, key: Array, a: Array) -> Array:
    return site.each(variate, key, a)


def _loggamma(site: Site, key: Array, a: Array) -> Array:
    return site.each(log_ratio, key, a) + jnp.log(unit(a))


def _chisquare(site: Site, key: Array, df: Array) -> Array:
    return 2 * _gamma(site, key, df / 2)


def _beta(site: Site, key: Array, a: Array, b: Array) -> Array:
    largest = jnp.maximum(a, b)
    keys = jax.random.split(key)
    x, y = (_log_share(site, k, shape, largest) for k, shape in zip(keys, (a, b)))
    return lax.logistic(x - y)


def _dirichlet(site: Site, key: Array, alpha: Array) -> Array:
    largest = alpha.max(-1, keepdims=True, initial=0)
    return jax.nn.softmax(_log_share(site, key, alpha, largest))


def _log_over_mean(site: Site, key: Array, a: Array) -> Array:
    return site.each(log_ratio, key, a) - jnp.log(jnp.where(a >= 1, 1, a))


def _t(site: Site, key: Array, df: Array) -> Array:
    normal_key, gamma_key = jax.random.split(key)
    x = site.draw(jax.random.normal, normal_key, dtype=df.dtype)
    return x * jnp.exp(_log_over_mean(site, gamma_key, df / 2) * -0.5)


def _f(site: Site, key: Array, dfnum: Array, dfden: Array) -> Array:
    below_key, above_key = jax.random.split(key)
    largest = jnp.maximum(dfnum, dfden)
    above = _log_over_mean(site, above_key, _lifted(dfnum, largest) / 2)
    below = _log_over_mean(site, below_key, _lifted(dfden, largest) / 2)
    return jnp.exp(above - below)


def _signed_logs(site: Site, key: Array, p: Array) -> tuple[Array, Array, Array]:
    """Signs, the logs of gamma variates, and their shape, 1 / p."""
    gamma_key, sign_key = jax.random.split(key)
    a = 1 / jnp.minimum(p, 1 / _negligible(p))
    sign = site.draw(jax.random.rademacher, sign_key, dtype=p.dtype)
    return sign, _loggamma(site, gamma_key, a), a


def _generalized_normal(site: Site, key: Array, p: Array) -> Array:
    sign, log, a = _signed_logs(site, key, p)
    return sign * jnp.exp(log * a)


gamma = _elementwise(jax.random.gamma, _gamma, "a")
loggamma = _elementwise(jax.random.loggamma, _loggamma, "a")
chisquare = _elementwise(jax.random.chisquare, _chisquare, "df")
beta = _elementwise(jax.random.beta, _beta, "a", "b")
t = _elementwise(jax.random.t, _t, "df")
f = _elementwise(jax.random.f, _f, "dfnum", "dfden")
generalized_normal = _elementwise(
    jax.random.generalized_normal, _generalized_normal, "p"
)


@sampler(jax.random.dirichlet, CLOSE)
def dirichlet(request: Request) -> Array:
    *shape, width = request.result.shape
    rows, (alpha,) = math.prod(shape), request.floats("alpha")
    in_steps = functools.partial(_dirichlet, Whole(request.result.shape))
    if not (has_lanes(request.key, request.result.shape) and suits_rows(rows, width)):
        return in_steps(request.key, alpha)

    def row(index: Array, key: Array, alpha: Array) -> Array:
        site = Element(index, Positions(rows, width), (width,))
        return _dirichlet(site, key, alpha)

    @jax.custom_jvp
    def by_row(*operands: Array) -> Array:
        return draw(row, tuple(shape), operands, ranks=[0, 1])

    # `draw` differentiates by scalars only.
    by_row.defjvp(functools.partial(jax.jvp, in_steps))
    return by_row(request.key, alpha)


@sampler(jax.random.ball, CLOSE, lambda _: OPTIONS | {"d"})
def ball(request: Request) -> Array:
    """By the method of Barthe, Guédon, Mendelson and Naor (2005)."""
    site = Whole(request.result.shape)
    p = jnp.asarray(request.arrays.get("p", 2), request.dtype)
    key, slack_key = jax.random.split(request.key)
    sign, log, a = _signed_logs(site, key, p)
    slack = jax.random.exponential(slack_key, site.shape[:-1], p.dtype)
    total = jnp.exp(log).sum(-1) + jnp.maximum(slack, jnp.finfo(p.dtype).tiny)
    return sign * jnp.exp((log - jnp.log(total)[..., None]) * a)
