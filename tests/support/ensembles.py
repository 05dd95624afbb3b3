"""Helpers for the tests of `ensemble`."""

import math

import jax
import numpy as np
from jax.sharding import AxisType, Mesh


def mesh_of(*shape, explicit=False):
    """A mesh of the first devices, with axes named x, y and so on."""
    devices = np.array(jax.devices()[: math.prod(shape)]).reshape(shape)
    kind = AxisType.Explicit if explicit else AxisType.Auto
    return Mesh(devices, tuple("xyz"[: len(shape)]), axis_types=(kind,) * len(shape))


def keys_of(count):
    """Distinct keys. `jax.random.split` would compile threefry for each new count."""
    words = np.arange(2 * count, dtype=np.uint32).reshape(count, 2)
    return jax.random.wrap_key_data(words)


def _pairs(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert (pair[0].shape, pair[0].dtype) == (pair[1].shape, pair[1].dtype)
        keys = jax.dtypes.issubdtype(pair[0].dtype, jax.dtypes.prng_key)
        yield [np.asarray(jax.random.key_data(x) if keys else x) for x in pair]


def assert_close(actual, expected, tolerance=2e-5):
    """Equal pytrees: floats to rounding, and everything else exactly."""
    for a, b in _pairs(actual, expected):
        if np.issubdtype(a.dtype, np.inexact):
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(a, b)


def assert_same_bits(actual, expected):
    for a, b in _pairs(actual, expected):
        np.testing.assert_array_equal(a, b)
        assert a.tobytes() == b.tobytes()
