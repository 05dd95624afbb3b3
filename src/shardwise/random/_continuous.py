"""Continuous distributions whose formula in JAX overflows, cancels or hits a pole."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._elements import Site
from ._floats import nan_if_negative, nudge


def _halving(low: Array, high: Array) -> Array:
    """A half where the distance between two bounds overflows, and otherwise one."""
    return jnp.where(jnp.isinf(high - low), 0.5, 1).astype(low.dtype)


def uniform(
    site: Site, key: Array, low: Array, high: Array, least: Array, most: Array
) -> Array:
    factor = _halving(low, high)
    bounds = {"minval": low * factor, "maxval": high * factor}
    x = site.draw(jax.random.uniform, key, dtype=low.dtype, **bounds)
    return nudge(x * (1 / factor), least, most)


def triangular(site: Site, key: Array, left: Array, mode: Array, right: Array) -> Array:
    u = site.draw(jax.random.uniform, key, dtype=left.dtype)
    factor = _halving(left, right)
    a, c, b = left * factor, mode * factor, right * factor
    below = u * (b - a) < c - a
    width, side = b - a, jnp.where(below, c - a, b - c)
    # The product of the widths may leave the range, and a root has no slope at zero.
    roots = (jnp.sqrt(jnp.where(width == 0, 1, x)) for x in (width, side))
    reach = jnp.sqrt(jnp.where(below, u, 1 - u)) * math.prod(roots)
    x = jnp.where(width == 0, b, jnp.where(below, a + reach, b - reach))
    is_valid = (left <= mode) & (mode <= right)
    return jnp.where(is_valid, nudge(x * (1 / factor), left, right), np.nan)


def wald(site: Site, key: Array, mean: Array) -> Array:
    """By the method of Michael, Schucany and Haas (1976)."""
    # JAX's form of the smaller root cancels for a large mean, and squares a tiny one.
    usual = ~((mean > 10) | (mean != 0) & (mean < 1e-9))
    options = {"mean": jnp.where(usual, mean, 1), "dtype": mean.dtype}
    jaxs = site.draw(jax.random.wald, jax.random.clone(key), **options)
    normal_key, uniform_key = jax.random.split(key)
    normal = site.draw(jax.random.normal, normal_key, dtype=mean.dtype)
    u = site.draw(jax.random.uniform, uniform_key, dtype=mean.dtype)
    # Long before this mean, the distribution has become its limit, Lévy's.
    limit = math.sqrt(jnp.finfo(mean.dtype).max) / 256
    mean = jnp.where(usual, 1, jnp.minimum(mean, limit))
    half = abs(normal) * jnp.sqrt(mean) / 2
    ratio = (half + jnp.sqrt(1 + half * half)) ** 2
    x = jnp.where((1 - u) * ratio >= u, mean / ratio, mean * ratio)
    return jnp.where(usual, jaxs, x)


# JAX's uniform is zero once in 2**23 float32 draws. It stands for all values below the
# next one, but these samplers take its logarithm, or that of the least normal number.


def _log_first_step(dtype: np.dtype) -> float:
    return math.log(jnp.finfo(dtype).eps / 4)


def mended_logistic(x: Array) -> Array:
    return jnp.maximum(x, _log_first_step(x.dtype))


def mended_gumbel(x: Array) -> Array:
    pole = -math.log(-math.log(jnp.finfo(x.dtype).tiny))
    return jnp.where(x < pole + 0.01, -math.log(-_log_first_step(x.dtype)), x)


def rayleigh(site: Site, key: Array, scale: Array) -> Array:
    x = site.draw(jax.random.rayleigh, key, scale=1.0, dtype=scale.dtype)
    scale = nan_if_negative(scale)
    return scale * jnp.minimum(x, math.sqrt(-2 * _log_first_step(x.dtype)))
