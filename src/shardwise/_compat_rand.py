"""JAX's private names and version differences, for keys and samplers."""

import inspect
from typing import Any

import jax
from jax._src.random import prng as _prng

HAS_STREAMS = "num_streams" in inspect.signature(jax.random.bits).parameters


def jax_generators() -> list[str]:
    """The names that `jax.random.key` accepts."""
    return list(_prng.prngs)


def generator_of(key_dtype: Any) -> Any:
    """The record of functions behind a key dtype, with its `name` and `key_shape`."""
    return key_dtype._impl
