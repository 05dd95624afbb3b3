"""Poisson, binomial and multinomial draws against SciPy's distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support.generators import square

import shardwise.random as jr

N = 2**21
SIGNIFICANCE = 1e-4
NAN, INF = np.nan, np.inf


def assert_fits(draws, law):
    """A chi-squared test of the whole, and a test of each tail's weight alone."""
    draws = np.sort(np.asarray(draws), None).astype(np.float64)
    tails = np.geomspace(20 / draws.size, 0.01, 6)
    levels = np.concatenate([tails, np.linspace(0.02, 0.98, 49), 1 - tails])
    edges = np.unique(law.ppf(levels))
    edges = edges[law.sf(edges) * draws.size > 5]
    observed = np.diff([0, *np.searchsorted(draws, edges, "right"), draws.size])
    chances = np.diff(law.cdf(edges), prepend=0, append=1)
    assert stats.chisquare(observed, chances * draws.size).pvalue > SIGNIFICANCE
    for end in (0, -1):
        test = stats.binomtest(observed[end], draws.size, chances[end])
        assert test.pvalue > SIGNIFICANCE
    assert law.sf(draws.max() - 1) * draws.size > SIGNIFICANCE
    assert law.cdf(draws.min()) * draws.size > SIGNIFICANCE


@pytest.fixture(params=[False, True], ids=["float32", "float64"])
def width(request):
    with jax.enable_x64(request.param):
        yield


@pytest.mark.parametrize("lam", [2e-5, 0.3, 4.0, 9.99, 10.0, 25.5, 3e3, 1e6, 1e9])
def test_poisson_fits(lam, width):
    assert_fits(jr.poisson(jr.key(0), lam, (N,)), stats.poisson(lam))


@pytest.mark.parametrize(
    ("n", "p"),
    [
        *((1, 0.4), (19, 0.5), (20, 0.5), (40, 0.9), (100, 0.3), (100, 0.89)),
        *((1e9, 4e-9), (1e9, 4e-8), (1e4, 1e-8), (1e7, 0.75)),
    ],
)
def test_binomial_fits(n, p, width):
    draws = jr.binomial(jr.key(1), float(n), p, (N,))
    assert_fits(draws, stats.binom(int(n), p))


def test_poisson_reaches_odd_counts_beyond_float32():
    draws = jr.poisson(jr.key(2), 1e9, (N,))
    assert stats.chisquare(np.bincount(np.asarray(draws) % 16)).pvalue > SIGNIFICANCE


def test_neighbours_in_different_regimes_fit_and_are_independent():
    lam = np.float32([0.5, 400.0, 8.0, 12.0])
    draws = np.asarray(jr.poisson(jr.key(3), lam, (N // 4, 4)))
    for column, mean in zip(draws.T, lam):
        assert_fits(column, stats.poisson(mean))
    assert_allclose(np.corrcoef(draws.T), np.eye(4), atol=4 / np.sqrt(N / 4))


def test_multinomial_fits():
    n, p = 60, np.float32([0.05, 0.5, 0.0, 0.3, 0.15])
    keys = jr.split(jr.key(4), N // 8)
    draws = np.asarray(jax.vmap(lambda key: jr.multinomial(key, n, p))(keys))
    assert_array_equal(draws.sum(1), n)
    assert_array_equal(draws[:, 2], 0)
    for i in (0, 1, 3, 4):
        assert_fits(draws[:, i], stats.binom(n, p[i]))
    assert_fits(draws[:, 0] + draws[:, 3], stats.binom(n, 0.35))
    assert_allclose(np.cov(draws.T), n * (np.diag(p) - np.outer(p, p)), atol=0.15)


def test_multinomial_keeps_a_rare_category_after_a_common_one():
    draws = jr.multinomial(jr.key(4), 1e12, np.float32([[3e38, 3e29, 0]] * 20_000))
    assert_fits(draws[:, 1], stats.poisson(1000))
    assert_array_equal(draws[:, 2], 0)


def test_negative_weight_of_multinomial_counts_as_zero():
    draws = jr.multinomial(jr.key(4), 1e12, np.float32([[1, -1, 3]] * 20_000))
    assert_allclose(draws, [[2.5e11, 0, 7.5e11]] * 20_000, rtol=1e-4)


def test_multinomial_integers_add_up_beyond_float32():
    n = 10**9 + 7
    draws = np.asarray(jr.multinomial(jr.key(4), n, np.ones((20_000, 3)), dtype=int))
    assert_array_equal(draws.sum(1), n)
    assert_fits(draws[:, 1], stats.binom(n, 1 / 3))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_counts_take_narrow_parameters(dtype):
    n, p = jnp.asarray(1024, dtype), jnp.asarray(2**-9, dtype)
    assert_fits(jr.poisson(jr.key(4), n, (N // 8,)), stats.poisson(1024))
    for impl in ("threefry2x32", "rbg"):
        draws = jr.binomial(jr.key(4, impl=impl), n, p, (N // 64,), dtype)
        assert_fits(draws, stats.binom(1024, 2**-9))


def test_rbg_keys_draw_binomials_of_many_trials():
    draws = jr.binomial(jr.key(9, impl="rbg"), 1e9, 4e-8, (N // 16,))
    assert_fits(draws, stats.binom(10**9, 4e-8))


def test_multinomial_broadcasts_as_jax_does():
    n, p = np.float32([[3], [700]]), np.ones((2, 4, 3), np.float32)
    ours = jr.multinomial(jr.key(5), n, p, dtype=int)
    theirs = jax.eval_shape(lambda: jax.random.multinomial(jr.key(5), n, p, dtype=int))
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert_array_equal(ours.sum(-1), n.repeat(4, axis=1))


@pytest.mark.parametrize("impl", ["philox4x32", "rbg", "square"])
def test_poisson_takes_any_generator(impl):
    square()
    assert_fits(jr.poisson(jr.key(6, impl=impl), 25.5, (N,)), stats.poisson(25.5))


def test_poisson_of_extreme_means():
    lam = np.float32([NAN, -INF, -1, 0, 1e-30, 3e9, 1e30, 3e38, INF])
    expected = [-1] * 3 + [0] * 2 + [2**31 - 1] * 4
    assert_array_equal(jr.poisson(jr.key(7), lam, (50, 9)), [expected] * 50)
    assert_array_equal(jr.poisson(jr.key(7), 900.0, (50,), "uint8"), 255)


def test_binomial_of_extreme_parameters_is_jaxs_or_nan_where_jax_hangs():
    n, p = np.meshgrid(
        np.float32([NAN, -INF, -1, 0, 0.5, 1e-30, 1e20, INF]),
        np.float32([NAN, -INF, -1, 0, 1e-30, 0.3, 0.7, 1, 2, 1e30, INF]),
    )
    hangs = (n == INF) & ((p == 0) | (p == 1))
    expected = jax.random.binomial(jr.key(8), np.where(hangs, NAN, n), p)
    assert_allclose(jr.binomial(jr.key(8), n, p), expected, rtol=1e-6)


def test_rbg_keys_keep_jaxs_binomials_without_hanging():
    key, p = jr.key(9, impl="rbg"), np.float32([0.4, 0.1, 0.0])
    theirs = jax.random.binomial(key, np.float32([50, 50, NAN]), p)
    assert_array_equal(jr.binomial(key, np.float32([50, 50, INF]), p), theirs)


def test_counts_have_zero_derivative():
    def total(x):
        counts = jr.binomial(jr.key(0), 9.0, x), jr.poisson(jr.key(1), x)
        return x + sum(jnp.float32(count) for count in counts)

    assert jax.grad(total)(0.3) == 1
