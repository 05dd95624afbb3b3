"""Integers that wrap round, and floats that are only moved."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.lanes import Case, on_lanes


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64", "uint64"])
def test_a_counter_that_lanes_start_unevenly_wraps_round(dtype):
    first = np.dtype(dtype).type(np.iinfo(dtype).max - 3)

    def member(trips):
        start = first + (trips % 3).clip(0, 2).astype(dtype)
        step = lambda s: (s[0] + 1, s[1] - 1)
        return lax.while_loop(lambda s: s[1] > 0, step, (start, trips))[0]

    trips = np.arange(19, dtype=np.int32)
    with jax.enable_x64(True):
        (layouts,) = on_lanes(Case(member, (trips,), layouts=[{}, {"width": 1}]))
    for (found,) in layouts:
        np.testing.assert_array_equal(found, (trips % 3 + trips).astype(dtype) + first)


@pytest.mark.parametrize(("dtype", "size"), [("f4", 5), ("f4", 40), ("f8", 13)])
def test_sorting_keeps_the_bits_of_subnormals_zeros_and_nans(dtype, size):
    tiny, unsigned = np.finfo(dtype).tiny, dtype.replace("f", "u")
    values = np.array([0, 1, tiny / 4, tiny / 8, np.inf, np.nan], dtype)
    marked = (values[-1:].view(unsigned) + 5).view(dtype)
    rng = np.random.default_rng(0)
    x = rng.choice(np.concatenate([values, -values, marked]), (19, size))
    x[::3] = rng.choice(np.array([0, -0.0, 1, -2], dtype), x[::3].shape)
    # Subnormals compare as zeros, and equal elements keep their order.
    order = np.argsort(np.where(abs(x) < tiny, 0, x), kind="stable")
    expected = np.take_along_axis(x, order, 1).view(unsigned)

    def member(x):
        return jnp.sort(x), lax.sort((x, x))[1], lax.top_k(x, size)[0]

    with jax.enable_x64(dtype == "f8"):
        (layouts,) = on_lanes(Case(member, (x,), layouts=[{}, {"width": 1}]))
    for found in layouts:
        alone, paired, largest = (y.view(unsigned) for y in found)
        np.testing.assert_array_equal(alone, expected)
        np.testing.assert_array_equal(paired, expected)
        np.testing.assert_array_equal(np.sort(largest), np.sort(expected))
