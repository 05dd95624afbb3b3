"""Spare random bits, which settle the rare draw that JAX's own bits leave open.

A second block of the generator would double the cost of every draw. These bits come
from a short hash of the key and the index instead. They only ever follow the
generator's bits, as the lowest digits of a uniform.
"""

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

_GOLDEN = np.uint32(0x9E3779B9)


def _mix(x: Array) -> Array:
    """The finaliser of Appleby's MurmurHash3."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def spare_bits(key: Array, index: ArrayLike) -> Array:
    """A uint32 for each index. It does not consume the key."""
    first, *others = jax.random.key_data(key).ravel()
    for word in others:
        first = _mix(first) + word
    return _mix(first + index * _GOLDEN)


def spare_uniform(key: Array, index: ArrayLike, dtype: DTypeLike) -> Array:
    """A uniform on (0, 1] for each index, which is finest near zero."""
    return (spare_bits(key, index).astype(dtype) + 0.5) * 2.0**-32
