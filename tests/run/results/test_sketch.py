"""Quantiles and histograms from `quantiles=True`."""

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.results import result_of
from support.runs import bits

import shardwise as sw
from shardwise._run.results import sketch
from shardwise._run.results.statistics import Statistics
from shardwise._run.serialise.leaves import LeafType

N = 10**6
TAIL = np.geomspace(0.001, 0.1, 25)
LEVELS = np.concatenate([TAIL, np.linspace(0.1, 0.9, 81), 1 - TAIL])


def mixed(rng, share, some, others):
    return np.where(rng.random(N) < share, some, others)


DISTRIBUTIONS = {
    "normal": lambda r: r.normal(size=N),
    "uniform": lambda r: r.random(N),
    "cauchy": lambda r: r.standard_cauchy(N),
    "wide lognormal": lambda r: -r.lognormal(0, 10, N),
    "1000 +- 1": lambda r: 1000 + r.normal(size=N),
    "1000 + uniform": lambda r: 1000 + r.uniform(-1, 1, N),
    "1000 + cauchy": lambda r: 1000 + r.standard_cauchy(N),
    "sorted": lambda r: np.linspace(-3, 7, N) ** 3,
    "payoff": lambda r: np.maximum(r.normal(size=N), 0),
    "censored": lambda r: np.minimum(r.exponential(5, N), 7.3),
    "point mass": lambda r: mixed(r, 0.3, 0.7, r.normal(size=N)),
    "mass in a tail": lambda r: mixed(r, 0.002, 3.01, r.normal(size=N)),
    "infinite": lambda r: mixed(r, 0.2, np.inf, r.exponential(size=N)),
    "two scales": lambda r: mixed(r, 0.5, 1000, 0) + r.normal(size=N),
    "saturating": lambda r: np.tanh(2 * r.normal(size=N)),
    "narrow peak": lambda r: mixed(r, 0.4, r.normal(1.1, 1e-4, N), r.normal(size=N)),
}


def sketched(values):
    return result_of(values, keep=False, quantiles=True)


def assert_ranks_are_close(values):
    result, values = sketched(values), np.sort(values)
    found = result.quantile(LEVELS)
    below, up_to = (np.searchsorted(values, found, x) / N for x in ("left", "right"))
    error = np.maximum(below - LEVELS, LEVELS - up_to)
    assert (error <= np.minimum(0.01, np.minimum(LEVELS, 1 - LEVELS) / 10)).all()
    assert_array_equal(result.quantile([0, 1]), values[[0, -1]])
    edges = values[[0, 1000, N // 10, N // 2, -2000, -1]]
    counts, (expected, _) = result.histogram(edges), np.histogram(values, edges)
    assert counts.sum() == N and (counts >= 0).all()
    assert np.abs(np.cumsum(counts - expected)).max() <= 0.01 * N


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_ranks_are_within_their_bounds(name, dtype):
    assert_ranks_are_close(DISTRIBUTIONS[name](np.random.default_rng(0)).astype(dtype))


@pytest.mark.parametrize("offset", [0, 2**60])
def test_ranks_of_integers_with_heavy_tails_are_within_their_bounds(offset):
    rng = np.random.default_rng(1)
    values = rng.zipf(1.3, N) % 2**40 * rng.choice([-1, 1], N)
    if offset:  # A quantile between two members is a float, which would round.
        found = sketched(values + offset).quantile([0, 1])
        assert_array_equal(found, [values.min() + offset, values.max() + offset])
    else:
        assert_ranks_are_close(values)
        edges = np.arange(-20, 20) + 0.5
        expected, _ = np.histogram(values, edges)
        assert_array_equal(sketched(values).histogram(edges), expected)


@pytest.mark.parametrize(
    "dtype", [bool, np.int8, np.uint16, np.int64, np.float16, float]
)
def test_a_few_distinct_values_are_exact(dtype):
    values = np.random.default_rng(2).poisson(3, (50_000, 2)).astype(dtype)
    result, exact = sketched(values), result_of(values)
    assert bits(result.quantile(LEVELS)) == bits(exact.quantile(LEVELS))
    for edges in np.arange(9), [-np.inf, 0.5, 0.5, 1], [1, 1], [50, 60]:
        assert bits(result.histogram(edges)) == bits(exact.histogram(edges))


def test_the_outermost_values_are_exact():
    rng = np.random.default_rng(6)
    # The least share one bin with half of all the values.
    peak, wide = rng.normal(1.1, 1e-9, 50_001), 2 + rng.exponential(size=50_000)
    values = rng.permutation(np.concatenate([peak, wide]))
    q = np.r_[0:1000, 99_001:100_001] / 100_000
    assert_array_equal(sketched(values).quantile(q), np.quantile(values, q))


def test_a_nan_that_is_valid_spoils_the_quantiles_and_is_in_no_bin():
    values = np.random.default_rng(3).standard_cauchy(50_000)
    values[::10], values[1] = np.nan, np.inf
    assert np.isnan(sketched(values).quantile(0.1))
    assert sketched(values).histogram([-np.inf, np.inf]) == 45_000


def test_a_point_has_the_sketch_of_its_own_members():
    rng, done = np.random.default_rng(4), [40_000, 100, 20_000]
    rows, failed = rng.normal(size=(40_000, 3)), rng.random((40_000, 3)) < 0.1
    sweep = result_of(rows, failed, done=done, keep=False, quantiles=True)
    for point, n in enumerate(done):
        alone = result_of(
            rows[:n, point], failed[:n, point], keep=False, quantiles=True
        )
        assert bits(sweep.quantile(LEVELS)[:, point]) == bits(alone.quantile(LEVELS))
        assert sweep.histogram([0, 1])[0, point] == alone.histogram([0, 1])[0]


@pytest.mark.parametrize(("dtype", "kibibytes"), [(np.float32, 336), (np.float64, 640)])
def test_a_sketch_has_its_stated_size(dtype, kibibytes):
    rows = np.random.default_rng(5).normal(size=(100_000, 3)).astype(dtype)
    leaves = [LeafType.of(rows, skip=1)]
    statistics = Statistics(leaves, quantiles=True)
    statistics.add([rows], np.zeros(len(rows), bool))
    size = sum(x.nbytes for x in statistics.sketch.to_arrays(["0"]).values())
    assert size <= sketch.most_bytes(leaves, len(rows))
    assert sketch.most_bytes(leaves, 2**32) == (128 + 3 * kibibytes) * 2**10


def test_outputs_that_are_too_wide_are_refused_before_starting(monkeypatch):
    monkeypatch.setattr("shardwise._run.drive.engine.Engine.__init__", None)
    monkeypatch.setattr(sketch, "available_memory", lambda: 2**33)
    options = {"key": jr.key(0), "keep": False, "quantiles": True}
    with pytest.raises(
        MemoryError, match=r"too wide for quantiles=True.* 100,000 values"
    ):
        sw.run(lambda key: jnp.zeros(10**5), N, **options)
    with pytest.raises(MemoryError, match="at each of 20,000 points"):
        sw.sweep(lambda key, a: a, {"a": range(20_000)}, replicates=10**5, **options)


def test_a_run_has_the_same_bits_for_any_chunks_and_mesh():
    def member(key):
        return jr.cauchy(key), key

    options = {"key": jr.key(0), "keep": False, "quantiles": True}
    whole = sw.run(member, 40_000, chunk=40_000, **options)
    cut = sw.run(
        member, 40_000, chunk=1000, mesh=jax.make_mesh((8,), ("i",)), **options
    )
    assert bits(cut.quantile(LEVELS)) == bits(whole.quantile(LEVELS))
    assert abs(whole.quantile(0.75)[0] - 1) < 0.05
