"""Quantiles and histograms of kept outputs."""

import tracemalloc

import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.results import result_of
from support.runs import identity, walk

import shardwise as sw
from shardwise._run.results import kept, lazy, selection

LEVELS = [
    0.3,
    0.77,
    1.0,
    1,
    [0, 1],
    [0, 0.001, 0.5, 0.9, 1],
    np.float32(0.3),
    np.linspace(0, 1, 6, dtype=np.float32).reshape(2, 3),
]


@pytest.fixture(params=["sorted", "in parts", "by digits"])
def method(request, monkeypatch):
    """Leave so little memory that small data are treated as large ones are."""
    if request.param != "sorted":
        monkeypatch.setattr(kept, "_PIECE_BYTES", 2**14)
        monkeypatch.setattr(selection, "_room", lambda data: 2**15)
    if request.param == "in parts":
        monkeypatch.setattr(selection, "_digit", lambda room, nodes: 1)
    if request.param == "by digits":
        monkeypatch.setattr(selection, "_by_sorting", None)
        monkeypatch.setattr(selection, "_groups", lambda counts, most: [None] * 99)


def draws(dtype, shape):
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        return rng.integers(limits.min // 2, limits.max // 2, shape, dtype)
    values = np.clip(rng.standard_cauchy(shape), -999, 999)
    return np.where(rng.random(shape) < 0.2, 0 * values, values).astype(dtype)


@pytest.mark.parametrize(
    "dtype",
    [np.float16, np.float32, np.float64, np.int8, np.int32, np.int64, np.uint64],
)
def test_quantiles_are_numpys(dtype, method):
    rows, failed = draws(dtype, (701, 2, 3)), np.arange(701) % 7 == 3
    result = result_of(rows, failed)
    for q in LEVELS:
        expected = np.quantile(rows[~failed], q, axis=0)
        assert_array_equal(result.quantile(q), expected, strict=True)


def test_each_point_has_the_quantiles_and_counts_of_its_own_members(method):
    rows, done = draws(np.float32, (400, 6, 2)), [400, 64, 0, 64, 399, 1]
    failed = np.random.default_rng(1).random((400, 6)) < [0.1, 0, 0, 0, 0.9, 1]
    q, edges = [0, 0.3, 1], [-5, 0, 0.5, 9]
    for keep in True, False:  # A sketch of so few members has them all.
        result = result_of(rows, failed, done=done, keep=keep, quantiles=True)
        quantiles, counts = result.quantile(q), result.histogram(edges)
        assert quantiles.shape == counts.shape == (3, 6, 2)
        for point, column in np.ndindex(6, 2):
            own = rows[: done[point], point, column][~failed[: done[point], point]]
            expected = np.quantile(own, q) if len(own) else np.nan
            assert_array_equal(quantiles[:, point, column], expected)
            assert_array_equal(counts[:, point, column], np.histogram(own, edges)[0])


@pytest.mark.parametrize("dtype", [bool, jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4])
def test_types_that_numpy_cannot_interpolate_count_as_floats(dtype):
    rows = np.array([0, 1, 0, 3, 7, 0, 2, 5]).astype(dtype)
    result, q = result_of(rows), [0, 0.4, 0.9, 1]
    assert_array_equal(result.quantile(q), np.quantile(rows.astype(float), q))
    expected, _ = np.histogram(rows.astype(float), [0, 0.5, 1, 7])
    assert_array_equal(result.histogram([0, 0.5, 1, 7]), expected)


def test_a_nan_that_is_valid_spoils_its_own_quantiles_and_is_in_no_bin(method):
    rows = np.array([[1, 1], [-np.nan, 2], [3, 4]])
    result = result_of(rows)
    assert_array_equal(result.quantile([0, 0.75]), np.quantile(rows, [0, 0.75], axis=0))
    assert_array_equal(result.histogram([-np.inf, 2, np.inf]), [[1, 1], [1, 2]])


def test_quantiles_are_right_where_numpy_overflows_or_meets_an_infinity():
    times = result_of(np.array([-np.inf, 1, 2, np.inf, np.inf], np.float32))
    found = times.quantile([0, 0.1, 0.25, 0.375, 0.5, 0.6, 0.9, 1])
    assert_array_equal(found, [-np.inf, -np.inf, 1, 1.5, 2, np.inf, np.inf, np.inf])
    assert np.isnan(result_of(np.array([-np.inf, np.inf])).quantile(0.5))
    assert result_of(np.array([-100, 100], np.int8)).quantile(0.75) == 50
    assert result_of(np.array([-1e308, 1e308])).quantile(0.5) == 0


@pytest.mark.parametrize(
    "edges",
    [
        [-1, 0, 0.1, 0.1, 3],
        [-np.inf, -0.0, 1, np.inf],
        [-1, 1, 1],
        np.array([0.1, 1], np.float32),
        [2**62, 2**62 + 1, 2**62 + 2],
    ],
)
def test_histograms_are_numpys(edges):
    special = [0.1, -0.0, 0.0, 1, 3, -1, np.inf, -np.inf]
    rows = {
        "floats": np.append(draws(np.float32, 92), special).astype(np.float32),
        "doubles": np.append(draws(np.float64, 92), special),
        "large": 2**62 + np.arange(100) % 5 - 1,
        "small": np.arange(100, dtype=np.uint8) % 5,
    }
    found = result_of(rows).histogram(edges)
    for name, values in rows.items():
        assert_array_equal(found[name], np.histogram(values, edges)[0], strict=True)


def test_no_members_give_nan_and_no_counts():
    result = sw.run(walk, 0, key=jr.key(0))
    assert np.isnan(result.quantile([0, 1])["path"]["ups"]).all()
    assert_array_equal(result.histogram([0, 1])["end"], [0])
    assert result_of(np.ones((3, 0))).quantile([0.5]).shape == (1, 0)
    assert result_of(np.ones((3, 2))).quantile([]).shape == (0, 2)


def test_keys_and_complex_values_have_no_order():
    result = sw.run(walk, 9, key=jr.key(0))
    assert result.quantile(0.5)["key"] is None
    assert result.quantile(0.5)["end"] == np.median(result.outputs["end"])
    assert result_of((np.ones(2, complex), np.ones(2))).histogram([0, 1])[0] is None
    with pytest.raises(TypeError, match=r"`quantile` needs .* complex128\[\]"):
        result_of(np.ones(2, complex)).quantile(0.5)
    with pytest.raises(TypeError, match="`histogram` needs an output of real numbers"):
        sw.run(identity, 2, key=jr.key(0)).histogram([0, 1])


@pytest.mark.parametrize(
    ("name", "value", "error", "text"),
    [
        ("quantile", -0.1, ValueError, r"between 0 and 1, but got -0.1\.$"),
        ("quantile", [0.5, 95], ValueError, "got 95.0. Divide percentiles"),
        ("quantile", np.nan, ValueError, "got nan"),
        ("quantile", "median", TypeError, "`q` must hold real numbers"),
        ("quantile", None, TypeError, "`q` must hold real numbers"),
        ("quantile", 0.5j, TypeError, "`q` must hold real numbers"),
        ("quantile", [[0.1], [0.2, 0.3]], TypeError, "`q` must hold real numbers"),
        ("histogram", 10, ValueError, "got the number 10. .*linspace"),
        ("histogram", [1.0], ValueError, "two or more"),
        ("histogram", [[0, 1], [2, 3]], ValueError, "along one axis"),
        ("histogram", [0, 2, 1], ValueError, "2 is followed by 1"),
        ("histogram", [0, np.nan], ValueError, "no NaN"),
        ("histogram", "auto", TypeError, "`bins` must hold real numbers"),
    ],
)
def test_bad_arguments_are_explained(name, value, error, text):
    with pytest.raises(error, match=text):
        getattr(result_of(np.ones(3)), name)(value)


@pytest.mark.parametrize("name", ["quantile", "histogram"])
def test_without_outputs_a_sketch_is_asked_for(name):
    with pytest.raises(ValueError, match="quantiles=True"):
        getattr(result_of(np.ones(3), keep=False), name)([0, 1])


@pytest.mark.filterwarnings("ignore:.*members failed")
def test_a_store_takes_little_memory_and_few_passes(tmp_path, monkeypatch):
    rows = draws(np.float32, (2**20, 4))
    rows[5::1000] = np.nan
    sw.run(identity, len(rows), inputs=rows, store=tmp_path, chunk=2**19)
    result, q, edges = sw.open_run(tmp_path), [0.01, 0.5, 0.9], [-2, 0, 0.3, np.inf]
    read, take = [], lazy.LazyRows.of_members
    count = lambda self, members: read.append(len(members)) or take(self, members)
    monkeypatch.setattr(lazy.LazyRows, "of_members", count)
    monkeypatch.setattr(selection, "_LEAST_BYTES", 0)
    monkeypatch.setattr(kept, "_PIECE_BYTES", 2**20)
    tracemalloc.start()
    try:
        quantiles, counts = result.quantile(q), result.histogram(edges)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < rows.nbytes / 2
    assert sum(read) <= (3 + 1) * len(rows)
    assert_array_equal(quantiles, np.nanquantile(rows, q, axis=0))
    assert_array_equal(counts.T, [np.histogram(x, edges)[0] for x in rows.T])
