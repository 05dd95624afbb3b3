"""Distributions made of gamma variates, with JAX's use of keys.

They combine the variates' logarithms, since a variate of a small shape underflows
long before the result does.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import _gamma
from ._elements import Site, Whole
from ._gamma import log_ratio, unit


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


def gamma(site: Site, key: Array, a: Array) -> Array:
    return site.each(_gamma.gamma, key, a)


def loggamma(site: Site, key: Array, a: Array) -> Array:
    return site.each(log_ratio, key, a) + jnp.log(unit(a))


def chisquare(site: Site, key: Array, df: Array) -> Array:
    return 2 * gamma(site, key, df / 2)


def beta(site: Site, key: Array, a: Array, b: Array) -> Array:
    largest = jnp.maximum(a, b)
    keys = jax.random.split(key)
    x, y = (_log_share(site, k, shape, largest) for k, shape in zip(keys, (a, b)))
    return lax.logistic(x - y)


def dirichlet(site: Site, key: Array, alpha: Array) -> Array:
    largest = alpha.max(-1, keepdims=True, initial=0)
    return jax.nn.softmax(_log_share(site, key, alpha, largest))


def _log_over_mean(site: Site, key: Array, a: Array) -> Array:
    return site.each(log_ratio, key, a) - jnp.log(jnp.where(a >= 1, 1, a))


def t(site: Site, key: Array, df: Array) -> Array:
    normal_key, gamma_key = jax.random.split(key)
    x = site.draw(jax.random.normal, normal_key, dtype=df.dtype)
    return x * jnp.exp(_log_over_mean(site, gamma_key, df / 2) * -0.5)


def f(site: Site, key: Array, dfnum: Array, dfden: Array) -> Array:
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
    return sign, loggamma(site, gamma_key, a), a


def generalized_normal(site: Site, key: Array, p: Array) -> Array:
    sign, log, a = _signed_logs(site, key, p)
    return sign * jnp.exp(log * a)


def ball(site: Whole, key: Array, p: Array) -> Array:
    """By the method of Barthe, Guédon, Mendelson and Naor (2005)."""
    key, slack_key = jax.random.split(key)
    sign, log, a = _signed_logs(site, key, p)
    slack = jax.random.exponential(slack_key, site.shape[:-1], p.dtype)
    total = jnp.exp(log).sum(-1) + jnp.maximum(slack, jnp.finfo(p.dtype).tiny)
    return sign * jnp.exp((log - jnp.log(total)[..., None]) * a)
