"""Small tools for floats at the ends of their range."""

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
