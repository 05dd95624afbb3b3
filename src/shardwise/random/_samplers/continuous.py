"""Continuous distributions whose formula in JAX overflows, cancels or hits a pole."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._draw import Site, compute
from .._requests import CLOSE, EQUAL, OPTIONS, Request, sampler
from .._variates.numbers import beside, nan_if_negative, nudge


def _halving(low: Array, high: Array) -> Array:
    """A half where the distance between two bounds overflows, and otherwise one."""
    return jnp.where(jnp.isinf(high - low), 0.5, 1).astype(low.dtype)


def _between(
    site: Site, key: Array, low: Array, high: Array, least: Array, most: Array
) -> Array:
    factor = _halving(low, high)
    bounds = {"minval": low * factor, "maxval": high * factor}
    x = site.draw(jax.random.uniform, key, dtype=low.dtype, **bounds)
    return nudge(x * (1 / factor), least, most)


@sampler(jax.random.uniform, EQUAL)
def uniform(request: Request) -> Array:
    if not request.arrays and request.final == request.dtype:
        return request.by_jax_on_lanes()
    shape = request.result.shape
    bounds = request.arrays.get("minval", 0), request.arrays.get("maxval", 1)
    # JAX accepts bounds with extra axes of length one.
    low, high = (
        jnp.asarray(x, request.dtype).reshape(
            np.shape(x)[max(np.ndim(x) - len(shape), 0) :]
        )
        for x in bounds
    )
    # Rounding may carry a draw up to `maxval`, which is promised never to come.
    least = lax.stop_gradient(low)
    most = jnp.maximum(beside(high, -np.inf, request.final), least)
    most = jnp.where(high == np.inf, np.inf, most)
    return compute(_between, request.key, shape, low, high, least, most)


@sampler(jax.random.triangular, CLOSE, lambda _: OPTIONS - {"mode"})
def triangular(request: Request) -> Array:
    left, mode, right = request.floats("left", "mode", "right")
    u = jax.random.uniform(request.key, request.result.shape, left.dtype)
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


@sampler(jax.random.wald, EQUAL)
def wald(request: Request) -> Array:
    """By the method of Michael, Schucany and Haas (1976)."""
    key, shape, (mean,) = request.key, request.result.shape, request.floats("mean")
    # JAX's form of the smaller root cancels for a large mean, and squares a tiny one.
    usual = ~((mean > 10) | (mean != 0) & (mean < 1e-9))
    safe = jnp.where(usual, mean, 1)
    jaxs = jax.random.wald(jax.random.clone(key), safe, shape, mean.dtype)
    normal_key, uniform_key = jax.random.split(key)
    normal = jax.random.normal(normal_key, shape, mean.dtype)
    u = jax.random.uniform(uniform_key, shape, mean.dtype)
    # Long before this mean, the distribution has become its limit, Lévy's.
    limit = math.sqrt(jnp.finfo(mean.dtype).max) / 256
    mean = jnp.where(usual, 1, jnp.minimum(mean, limit))
    half = abs(normal) * jnp.sqrt(mean) / 2
    ratio = (half + jnp.sqrt(1 + half * half)) ** 2
    x = jnp.where((1 - u) * ratio >= u, mean / ratio, mean * ratio)
    return jnp.where(usual, jaxs, x)


@sampler(jax.random.weibull_min, EQUAL)
def weibull_min(request: Request) -> Array:
    # JAX shares one uniform among all the parameters that `shape` does not cover.
    x = request.jax_sampler(shape=request.result.shape)(*request.operands)
    is_invalid = (request.arrays["scale"] < 0) | (request.arrays["concentration"] < 0)
    return jnp.where(is_invalid, np.nan, x)


@sampler(jax.random.pareto, EQUAL)
def pareto(request: Request) -> Array:
    return request.jax_sampler()(request.key, nan_if_negative(*request.floats("b")))


# JAX's uniform is zero once in 2**23 float32 draws. It stands for all values below the
# next one, but these samplers take its logarithm, or that of the least normal number.


def _log_first_step(dtype: np.dtype) -> float:
    return math.log(jnp.finfo(dtype).eps / 4)


@sampler(jax.random.logistic, EQUAL)
def logistic(request: Request) -> Array:
    x = request.by_jax()
    return jnp.maximum(x, _log_first_step(x.dtype))


@sampler(jax.random.gumbel, EQUAL)
def gumbel(request: Request) -> Array:
    x = request.by_jax()
    pole = -math.log(-math.log(jnp.finfo(x.dtype).tiny))
    return jnp.where(x < pole + 0.01, -math.log(-_log_first_step(x.dtype)), x)


@sampler(jax.random.rayleigh, EQUAL)
def rayleigh(request: Request) -> Array:
    (scale,) = request.floats("scale")
    x = jax.random.rayleigh(request.key, 1.0, request.result.shape, scale.dtype)
    longest = math.sqrt(-2 * _log_first_step(x.dtype))
    return nan_if_negative(scale) * jnp.minimum(x, longest)
