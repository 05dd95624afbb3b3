import fractions
import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.runs import bits

from shardwise._run.results.statistics import Statistics
from shardwise._run.serialise.leaves import LeafType


def summarise(rows, failed=None, cuts=()):
    """Add rows piece by piece, saving and restoring the state between pieces."""
    failed = np.zeros(len(rows), bool) if failed is None else failed
    leaves = [LeafType.of(rows, skip=1)]
    statistics = Statistics(leaves)
    for start, stop in itertools.pairwise([0, *cuts, len(rows)]):
        statistics.add([rows[start:stop]], failed[start:stop])
        statistics = Statistics.from_arrays(leaves, statistics.to_arrays())
    return statistics.summary(0)


@pytest.mark.parametrize("shape", [(), (3,), (10, 7), (0,)])
@pytest.mark.parametrize(
    "dtype", [np.float64, np.float32, jnp.bfloat16, np.int8, np.uint32, bool]
)
def test_statistics_agree_with_numpy(shape, dtype):
    rng = np.random.default_rng(0)
    rows = (rng.poisson(2, (777, *shape)) * 1.1).astype(dtype)
    failed = rng.random(777) < 0.2
    summary = summarise(rows, failed, [5, 300])
    kept = rows[~failed].astype(np.float64)
    assert_allclose(summary.mean, kept.mean(0), rtol=1e-13)
    assert_allclose(summary.var, kept.var(0, ddof=1), rtol=1e-12)
    assert_allclose(summary.stderr, kept.std(0, ddof=1) / len(kept) ** 0.5, rtol=1e-12)
    assert_array_equal(summary.min.astype(np.float64), kept.min(0))
    assert_array_equal(summary.max.astype(np.float64), kept.max(0))
    assert summary.min.dtype == dtype
    assert summary.mean.shape == shape


@pytest.mark.parametrize("failure_rate", [0, 0.001, 0.5, 0.999])
@pytest.mark.parametrize("shape", [(), (3,), (70,)])
def test_bits_do_not_depend_on_the_cuts(failure_rate, shape):
    rng = np.random.default_rng(1)
    rows = rng.standard_cauchy((9001, *shape))
    failed = rng.random(len(rows)) < failure_rate
    rows[failed] = np.nan
    whole = bits(summarise(rows, failed))
    for count in (1, 7, 60):
        cuts = np.sort(rng.choice(len(rows), count, replace=False)).tolist()
        assert bits(summarise(rows, failed, cuts)) == whole


def test_a_large_mean_does_not_swamp_a_small_spread():
    rows = 1e6 + 1e-2 * np.random.default_rng(2).standard_normal(20_000)
    exact = [fractions.Fraction(x) for x in rows]
    mean = sum(exact) / len(exact)
    var = sum((x - mean) ** 2 for x in exact) / (len(exact) - 1)
    summary = summarise(rows, cuts=[1, 4097])
    assert_allclose(summary.mean, float(mean), rtol=1e-15)
    assert_allclose(summary.var, float(var), rtol=1e-9)


def test_complex_values_have_a_real_variance_and_no_order():
    rng = np.random.default_rng(3)
    rows = (rng.random((50, 2)) + 1j * rng.random((50, 2))).astype(np.complex64)
    summary = summarise(rows, cuts=[9])
    assert_allclose(summary.mean, rows.astype(complex).mean(0), rtol=1e-14)
    assert_allclose(summary.var, rows.astype(complex).var(0, ddof=1), rtol=1e-13)
    assert summary.min is None


def test_infinities_spoil_only_their_own_column():
    rows = np.array([[1, np.inf, np.inf], [2, 1, -np.inf], [6, 1, 0]])
    summary = summarise(rows)
    assert_array_equal(summary.mean, [3, np.inf, np.nan])
    assert_array_equal(summary.var, [7, np.nan, np.nan])
    assert_array_equal(summary.max, [6, np.inf, np.inf])


def test_a_constant_has_exactly_no_variance():
    summary = summarise(np.full(1001, 0.1))
    assert (summary.mean, summary.var) == (0.1, 0.0)


def test_a_huge_value_beside_a_failure_does_not_overflow():
    rows, failed = np.array([1e200, 0, 1e200, 0]), np.array([False, True] * 2)
    assert summarise(rows, failed).var == 0


def test_the_sign_of_a_zero_extreme_does_not_depend_on_order():
    rows = np.array([0.0, -0.0, 0.0])
    assert bits(summarise(rows, cuts=[1])) == bits(summarise(rows, cuts=[2]))


def test_too_few_members_give_nan():
    one = summarise(np.array([4.0]))
    assert one.mean == 4 and np.isnan(one.var) and np.isnan(one.stderr)
    assert np.isnan(summarise(np.array([4, 5]), np.array([True, True]))).all()


def state(statistics):
    return {
        k: (x.dtype, x.shape, x.tobytes()) for k, x in statistics.to_arrays().items()
    }


def test_each_point_has_the_statistics_of_its_own_members():
    rng = np.random.default_rng(4)
    rows = rng.standard_normal((300, 6, 2)).astype(np.float32)
    failed = rng.random((300, 6)) < 0.1
    done = [300, 0, 77, 300, 1, 77]
    statistics = Statistics([LeafType.of(rows, skip=2)], (2, 3))
    for first, stop, points in (0, 1, [0, 2, 3, 4, 5]), (1, 77, [0, 2, 3, 5]):
        at = np.s_[first:stop, points]
        statistics.add_block([rows[at]], failed[at], first, np.array(points))
    statistics.add_block([rows[77:, ::3]], failed[77:, ::3], 77, np.s_[::3])
    assert_array_equal(statistics.done_each().ravel(), done)
    for point, at in enumerate(np.ndindex(2, 3)):
        own = np.s_[: done[point], point]
        assert statistics.count_each()[at] == (~failed[own]).sum()
        found = [x[at] for x in statistics.summary(0)]
        assert bits(found) == bits(list(summarise(rows[own], failed[own])))


@pytest.mark.parametrize("quantiles", [False, True])
@pytest.mark.parametrize("grid", [(), (3,)])
def test_shares_merge_to_the_same_state_in_any_order(grid, quantiles):
    rng, n, points = (
        np.random.default_rng(5),
        60_000,
        np.arange(np.prod(grid, dtype=int)),
    )
    floats = rng.standard_cauchy((n, len(points), 2))
    rows = [floats.astype(np.float32), (floats[..., 0] * 1e3).astype(np.int64)]
    failed = rng.random((n, len(points))) < np.array([0.01, 0.9, 0.5])[points]
    leaves = [LeafType.of(x, skip=2) for x in rows]
    whole = Statistics(leaves, grid, quantiles)
    whole.add_block(rows, failed, 0, points)
    for cuts in ([20_000], [1, 16_384, 16_385, 40_001], range(777, n, 5000)):
        shares = [whole.empty() for _ in range(3)]
        for start, stop in rng.permutation(list(itertools.pairwise([0, *cuts, n]))):
            block = [x[start:stop] for x in rows], failed[start:stop]
            shares[rng.integers(3)].add_block(*block, start, points)
        merged = whole.empty()
        for share in shares:
            merged.merge(Statistics.from_arrays(leaves, share.to_arrays()))
        assert state(merged) == state(whole)
        assert bits(merged.summary(0)) == bits(whole.summary(0))


def test_a_share_with_gaps_has_the_statistics_of_its_members():
    rows = np.random.default_rng(6).random(40)
    statistics = Statistics([LeafType.of(rows, skip=1)])
    for start in (4, 16, 32):
        statistics.add([rows[start : start + 4]], np.zeros(4, bool), start)
    own = rows[np.r_[4:8, 16:20, 32:36]]
    assert_allclose(statistics.summary(0)[:2], [own.mean(), own.var(ddof=1)])
    statistics.add([rows[:4]], np.zeros(4, bool), 4)
    with pytest.raises(ValueError, match="twice"):
        statistics.summary(0)


def test_points_may_come_in_any_groups():
    rng = np.random.default_rng(7)
    rows, failed = rng.normal(size=(13, 20)), rng.random((13, 20)) < 0.2
    whole = Statistics([LeafType.of(rows, skip=2)], (20,))
    pieces, scattered = [], whole.empty()
    whole.add_block([rows], failed, 0, np.s_[:])
    for first in range(13):
        groups = rng.integers(3, size=20)
        groups = groups if first % 2 else np.sort(groups)
        pieces += [(first, np.flatnonzero(groups == i)) for i in range(3)]
    for i in rng.permutation(len(pieces)):
        first, points = pieces[i]
        at = np.s_[first : first + 1, points]
        scattered.add_block([rows[at]], failed[at], first, points)
    assert state(scattered) == state(whole)
