import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.definitions import assert_agrees, assert_same_bits, normals, on_lanes

FLOATS = [0.0, -0.0, 1, -1, 2.5, -7, np.inf, -np.inf, np.nan, -np.nan]


def with_ties(*shape, values=FLOATS, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).choice(np.array(values, dtype), (20, *shape))


@pytest.mark.parametrize(
    ("n", "dtype"),
    [(0, "f4"), (1, "f4"), (2, "f4"), (7, "f8"), (16, "f4"), (101, "f4")],
)
def test_sort_is_stable_and_puts_nan_last(n, dtype):
    assert_same_bits(lambda x: (jnp.sort(x), jnp.argsort(x)), with_ties(n, dtype=dtype))


@pytest.mark.parametrize("n", [5, 6, 11])
def test_the_network_sorts_every_sequence_of_zeros_and_ones(n):
    bits = (np.arange(2**n)[:, None] >> np.arange(n) & 1).astype(np.uint8)
    np.testing.assert_array_equal(on_lanes(jnp.sort, bits), np.sort(bits))


def test_several_keys_sort_lexicographically_along_any_axis():
    flags = with_ties(9, 3, values=[False, True], dtype=bool)
    counts = with_ties(9, 3, values=[-2, 0, 5], dtype=np.int16, seed=1)
    member = lambda *arrays: [lax.sort(arrays, axis, num_keys=2) for axis in (0, 1)]
    assert_same_bits(member, flags, counts, with_ties(9, 3))


@pytest.mark.parametrize(("n", "k"), [(4, 0), (4, 4), (30, 1), (30, 3), (30, 12)])
def test_top_k_prefers_the_earliest_of_equals(n, k):
    integers = with_ties(2, n, values=[-3, 0, 1, 9], dtype=np.int32)
    member = lambda x, i: (lax.top_k(x, k), lax.top_k(i, k))
    assert_same_bits(member, with_ties(n), integers)


@pytest.mark.parametrize("method", ["scan", "sort", "compare_all"])
def test_searchsorted_runs_on_lanes(method):
    def member(table, x):
        return [
            jnp.searchsorted(table, x, side, method=method)
            for side in ("left", "right")
        ]

    assert_same_bits(member, np.sort(with_ties(12)), with_ties(5, seed=1))


def test_order_statistics_and_their_gradients_run_on_lanes():
    loss = lambda x: jnp.median(x) + jnp.quantile(x, 0.3) * lax.top_k(x, 2)[0].sum()
    assert_agrees(jax.value_and_grad(loss), normals(10))


def test_the_least_elements_come_in_the_order_of_a_stable_sort():
    values = np.float32([0, -0.0, 1, -1, np.nan, -np.nan])
    x = np.random.default_rng(0).choice(values, (30, 6))
    found, positions = on_lanes(lambda x: lax.approx_min_k(x, 3), x)
    order = np.argsort(x, kind="stable")[:, :3]
    np.testing.assert_array_equal(positions, order)
    assert found.tobytes() == np.take_along_axis(x, order, 1).tobytes()
