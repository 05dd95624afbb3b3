"""Small tools for numbers at the ends of their range."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike


def is_narrow(dtype: DTypeLike) -> bool:
    """Whether this is a float of fewer than 32 bits."""
    return jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4


def unsigned(dtype: DTypeLike) -> np.dtype:
    """The unsigned integer of the same width."""
    return np.dtype(f"uint{8 * np.dtype(dtype).itemsize}")


def as_chance(x: Array) -> Array:
    """A parameter of a discrete distribution, as the float that JAX makes of it."""
    return lax.stop_gradient(jnp.true_divide(x, 1))


def saturated(x: Array, dtype: np.dtype) -> Array:
    """`x` as the nearest value of an integer type, without its fraction."""
    if jnp.issubdtype(x.dtype, jnp.integer):
        own, target = jnp.iinfo(x.dtype), jnp.iinfo(dtype)
        limits = max(own.min, target.min), min(own.max, target.max)
        x = jnp.clip(x, *(np.asarray(limit, x.dtype) for limit in limits))
    return x.astype(dtype)


def beside(bound: Array, towards: float, dtype: np.dtype) -> Array:
    """The neighbour of a bound among the values of a dtype that may be narrower."""
    rounded = lax.stop_gradient(bound).astype(dtype)
    if not np.isinf(np.asarray(towards, dtype)):  # Some float8s have no infinity.
        towards = math.copysign(jnp.finfo(dtype).max, towards)
    return jnp.nextafter(rounded, np.asarray(towards, dtype)).astype(bound.dtype)


def nan_if_negative(x: Array) -> Array:
    """A parameter for which a formula would otherwise give plausible numbers."""
    return jnp.where(x < 0, np.nan, x)


@jax.custom_jvp
def nudge(x: Array, least: Array, most: Array) -> Array:
    """Clip what rounding has put out of bounds, but keep its derivative."""
    return jnp.minimum(jnp.maximum(x, least), most)


@nudge.defjvp
def _keep_derivative(
    primals: tuple[Array, Array, Array], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    return nudge(*primals), tangents[0]


def near_one(weights: Array) -> Array:
    """Weights scaled exactly, so that sums along the last axis are safely in range."""
    info, word = jnp.finfo(weights.dtype), unsigned(weights.dtype)
    # XLA multiplies by the reciprocal, which must be a normal number too.
    top = jnp.clip(weights.max(-1, keepdims=True), info.tiny, 1 / info.tiny)
    exponent = lax.bitcast_convert_type(top, word) >> info.nmant << info.nmant
    return weights / lax.bitcast_convert_type(exponent, weights.dtype)
