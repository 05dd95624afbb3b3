"""Generators for tests of `register`."""

import functools

import jax
import jax.numpy as jnp

import shardwise.random as jr


def _wrap(words):
    return jax.random.wrap_key_data(words.reshape(4), impl="threefry4x32")


def _unwrap(keys):
    return jax.random.key_data(keys).reshape(*keys.shape, 2, 2)


# Threefry4x32 with its words in a square, so that JAX's own is a reference for it.
SQUARE = {
    "key_shape": (2, 2),
    "seed": lambda seed: _unwrap(jax.random.key(seed, impl="threefry4x32")),
    "split": lambda words, shape: _unwrap(jax.random.split(_wrap(words), shape)),
    "fold_in": lambda words, data: _unwrap(jax.random.fold_in(_wrap(words), data)),
    "bits": lambda words, width, shape: jax.random.bits(
        _wrap(words), shape, jnp.dtype(f"uint{width}")
    ),
}


@functools.cache
def square():
    """Register the generator once, and return its name."""
    jr.register("square", **SQUARE)
    return "square"
