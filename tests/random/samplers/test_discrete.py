"""Integers, events and weighted choices at the ends of their parameters."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from support.compiling import optimised

import shardwise.random as jr

N = 100_000
INF = np.inf
NO_PICK = -(2**31)
FLOATS = ["float32", "float64", "bfloat16", "float16"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def assert_chances(draws, chances):
    chances = np.float64(chances) / np.sum(np.float64(chances))
    counts = np.bincount(np.ravel(draws).astype(int), minlength=chances.size)
    assert_array_equal(counts[chances == 0], 0)
    possible = chances > 0
    if possible.sum() > 1:
        test = stats.chisquare(counts[possible], chances[possible] * counts.sum())
        assert test.pvalue > 1e-4


@pytest.mark.parametrize("dtype", INTEGERS)
def test_randint_is_uniform_over_any_range(dtype):
    info = np.iinfo(dtype)
    size = int(info.max) - int(info.min)
    spans = [size // 40 * 8 * k for k in (1, 2, 3, 4)] + [size - 7]
    highs = np.array([info.min + span for span in spans], dtype)
    with jax.enable_x64(info.bits == 64):
        low = np.array(info.min, dtype)
        draws = np.asarray(jr.randint(jr.key(0), (N, 5), low, highs, dtype))
    assert draws.dtype == dtype
    assert (draws < highs).all()
    for column, span in zip((draws - low).view(f"uint{info.bits}").T, spans):
        assert_chances(column // (span // 8), np.ones(8))
        assert_chances(column % 8, np.ones(8))


def test_randint_reaches_the_top_of_its_dtype():
    draws = jr.randint(jr.key(1), (N,), 0, np.uint32(2**32 - 1), "uint8")
    assert_chances(draws, np.ones(256))
    draws = jr.randint(jr.key(1), (N,), 0, 2.0**32, "uint32")
    assert_chances(draws >> 29, np.ones(8))


def test_randint_moves_no_more_of_jaxs_draws_than_it_must():
    shape = (N,)
    for span in (-3, 0, 1, 1000, 2**16, 2**16 + 1, 10**6, 2**30, 10**9):
        ours, jaxs = (m.randint(jr.key(2), shape, 0, span) for m in (jr, jax.random))
        excess = 2**32 % span if span > 2**16 else 0
        least = excess and excess * (span - excess) / span / 2**32
        assert (ours != jaxs).sum() <= stats.poisson.isf(1e-4, least * shape[0])


def test_choice_among_very_many_is_uniform():
    assert_chances(jr.choice(jr.key(3), 16 * 10**8, (N,)) // 10**8, np.ones(16))


@pytest.mark.parametrize("dtype", FLOATS)
def test_bernoulli_has_its_chance(dtype):
    p = np.array([0, 1e-4, 1e-3, 0.3, 0.996, 1, 2, -1, np.nan]).astype(jnp.dtype(dtype))
    with jax.enable_x64(dtype == "float64"):
        hits = np.asarray(jr.bernoulli(jr.key(4), p, (10 * N, p.size))).sum(0)
    for count, chance in zip(hits, np.nan_to_num(np.float64(p)).clip(0, 1)):
        assert stats.binomtest(count, 10 * N, chance).pvalue > 1e-4


def test_bernoulli_resolves_chances_below_a_uniforms_step():
    @optimised
    def hits(p):
        count = lambda key: jr.bernoulli(key, p, (2**22,)).sum()
        return jax.lax.map(count, jr.split(jr.key(5), 64)).sum()

    # JAX gives about 32 events for each of the first two, and no failure for the last.
    assert hits(1e-12) == 0
    assert stats.binomtest(int(hits(2e-8)), 2**28, 2e-8).pvalue > 1e-4
    assert stats.binomtest(2**28 - int(hits(1 - 2**-24)), 2**28, 2**-24).pvalue > 1e-4


@pytest.mark.parametrize(
    ("p", "floats", "dtype"),
    [
        (1e-3, "bfloat16", "int32"),
        (1e-4, "float16", "uint32"),
        (1e-8, "float32", "int32"),
        (1e-15, "float32", "int64"),
        (1e-17, "float64", "uint64"),
    ],
)
def test_geometric_has_the_right_size_and_last_digits(p, floats, dtype):
    p = np.array(p).astype(jnp.dtype(floats))
    with jax.enable_x64(dtype.endswith("64")):
        draws = np.asarray(jr.geometric(jr.key(6), p, (N,), dtype))
    levels = -np.expm1(draws * np.log1p(-float(p)))
    assert stats.kstest(levels, "uniform").pvalue > 1e-4
    assert_chances((draws - 1) % 8, (1 - float(p)) ** np.arange(8))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32"])
def test_geometric_saturates(dtype):
    draws = jr.geometric(jr.key(7), np.float32([1, 0, 1e-30]), (100, 3), dtype)
    assert (np.asarray(draws) == [1, *[np.iinfo(dtype).max] * 2]).all()


def test_rademacher_refuses_a_dtype_without_minus_one():
    with pytest.raises(ValueError, match="uint8, which cannot hold -1"):
        jr.rademacher(jr.key(0), (3,), "uint8")


@pytest.mark.parametrize("dtype", FLOATS)
def test_narrow_and_wide_weights_give_their_chances(dtype):
    logits = np.tile([0, -INF, 1, -2], 100).astype(jnp.dtype(dtype))
    weights = np.exp(logits)
    with jax.enable_x64(dtype == "float64"):
        picks = jr.categorical(jr.key(8), logits, shape=(N,))
        assert_chances(picks, special.softmax(np.float64(logits)))
        assert_chances(jr.choice(jr.key(8), 400, (N,), p=weights), weights)


@pytest.mark.parametrize("shape", [(250, 4), (N, 4)])
def test_huge_logits_keep_their_differences(shape):
    logits = np.float32(
        [[1e30, 1e30, 0], [INF, 0, INF], [-1e7, -1e7 - 1, -INF], [-INF] * 3]
    )
    draws = np.asarray(jr.categorical(jr.key(9), logits, shape=shape)).T
    for column, chances in zip(draws, [[1, 1, 0], [1, 0, 1], [np.e, 1, 0]]):
        assert_chances(column, chances)
    assert_array_equal(draws[3], NO_PICK)


def test_many_rare_categories_keep_their_joint_chance():
    logits = np.r_[0, np.full(2**16 - 1, -17.5)].astype(np.float32)
    rare = jr.categorical(jr.key(10), logits, shape=(16_000,)) > 0
    assert_chances(rare, [1, 2**16 * np.exp(-17.5)])


@pytest.mark.parametrize(
    ("impl", "size"), [("threefry2x32", 20_000), ("threefry2x32", N), ("rbg", 20_000)]
)
def test_resampling_needs_no_memory_for_each_pair(impl, size):
    key, logits = jr.key(0, impl=impl), jnp.zeros(size)
    draw = jax.jit(functools.partial(jr.categorical, shape=(size,)))
    assert draw.lower(key, logits).compile().memory_analysis().temp_size_in_bytes < 1e7


def test_long_shared_rows_give_jaxs_categories():
    logits = np.sin(np.arange(2 * 3000, dtype=np.float32)).reshape(3000, 2)
    ours, jaxs = (
        m.categorical(jr.key(1), logits, 0, (3000, 2)) for m in (jr, jax.random)
    )
    assert_array_equal(ours, jaxs)


def test_very_many_draws_follow_their_own_rows():
    weights = np.tile(np.float32([[1, 0, 2, 5], [0, 3, 1, 0]]), 5000)[:, None]
    picks = np.asarray(jr.categorical(jr.key(2), jnp.log(weights), shape=(300, 2, 400)))
    for row in (0, 1):
        assert_chances(picks[:, row] % 4, weights[row, 0, :4])


def test_choice_takes_weights_of_any_size():
    for weights in ([3e38, 0, 3e38, 1e38], [0, 2e-38, 0, 4e-38], [0, 0, 0, 1e-30]):
        assert_chances(jr.choice(jr.key(3), 4, (N,), p=np.float32(weights)), weights)
    picks = jr.choice(jr.key(3), 4, (N,), p=np.float32([1, INF, 0, INF]))
    assert_chances(picks, [0, 1, 0, 1])


def test_choice_among_many_never_takes_a_weight_of_zero():
    p = np.random.default_rng(0).random(200_000, np.float32) * (np.arange(200_000) % 2)
    picks = np.asarray(jr.choice(jr.key(4), p.size, (4 * N,), p=p.astype(np.float32)))
    assert (picks % 2).all()
    assert_chances(picks // 2000, p.reshape(100, -1).sum(1))


def test_order_without_replacement_is_right_among_huge_logits():
    logits = jnp.array([-1e9, 1e9, -INF, -1e9, 1e9, -1e9])
    draw = lambda key, logits: jr.categorical(key, logits, shape=(6,), replace=False)
    picks = jax.jit(jax.vmap(draw, (0, None)))(jr.split(jr.key(5), 3000), logits)
    assert_chances(picks[:, 0], [0, 1, 0, 0, 1, 0])
    assert_chances(picks[:, 2], [1, 0, 0, 1, 0, 1])
    assert_array_equal(picks[:, 5], NO_PICK)


def test_too_few_possible_items_raise_or_are_marked_when_traced():
    key, p = jr.key(6), jnp.array([0.0, 1.0, 0.0])
    with pytest.raises(ValueError, match=r"needs 2 or more.*`p` gives only 1"):
        jr.choice(key, 3, (2,), replace=False, p=p)
    with pytest.raises(ValueError, match=r"needs 2 or more.*`logits` gives only 1"):
        jr.categorical(key, jnp.log(p), shape=(2,), replace=False)
    with pytest.raises(ValueError, match="weights of zero or more"):
        jr.choice(key, 3, p=-p)
    two = lambda a, p: jr.choice(key, a, (2,), replace=False, p=p)
    assert_array_equal(jax.jit(two, static_argnums=0)(3, p), [1, NO_PICK])
    assert_array_equal(jax.jit(two)(p + 5, p), [6, np.nan])
    assert jax.jit(lambda p: jr.choice(key, 3, p=p))(0 * p) == NO_PICK


def test_missing_pick_is_no_valid_index():
    pick = jr.categorical(jr.key(0), np.full(3, -INF, np.float32))
    assert np.isnan(jnp.take(jnp.ones(3), pick))
    assert_array_equal(jnp.zeros(3).at[pick].add(1), 0)
    with pytest.raises(IndexError):
        np.ones(3)[pick]


@pytest.mark.parametrize("rows", [2, 2000])
def test_row_with_a_nan_logit_has_no_pick(rows):
    logits = np.float32([[0, np.nan, 1], [-INF, 0, -INF]] * (rows // 2))
    expected = [NO_PICK, 1] * (rows // 2)
    assert_array_equal(jr.categorical(jr.key(0), logits), expected)
    assert_array_equal(jr.categorical(jr.key(0), logits, replace=False), expected)


def test_traced_negative_weight_is_never_chosen_without_replacement():
    draw = jax.jit(lambda p: jr.choice(jr.key(0), 3, (3,), replace=False, p=p))
    assert_array_equal(draw(np.float32([-1, 2, 0])), [1, NO_PICK, NO_PICK])


ITEMS = np.arange(24.0, dtype=np.float32).reshape(2, 4, 3)
WEIGHTS = np.float32([0.1, 0.4, 0.2, 0.3])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("choice", {"a": 4, "shape": (50, 40), "p": WEIGHTS}),
        ("choice", {"a": ITEMS, "shape": (5, 2), "p": np.arange(4), "axis": -2}),
        (
            "choice",
            {"a": ITEMS, "shape": (3,), "p": WEIGHTS, "axis": 1, "replace": False},
        ),
        ("choice", {"a": ITEMS, "shape": (7,), "p": None}),
        ("choice", {"a": 9, "shape": (4,), "replace": False}),
        ("geometric", {"p": WEIGHTS / 100, "shape": (500, 4)}),
        ("bernoulli", {"p": WEIGHTS, "shape": (500, 4)}),
        ("rademacher", {"shape": (50,), "dtype": "bfloat16"}),
        ("f", {"dfnum": 1.5, "dfden": 9 * WEIGHTS[None], "shape": (50, 4)}),
        ("generalized_normal", {"p": 1.5, "shape": (200,)}),
        ("ball", {"d": 3}),
        ("triangular", {"left": 0.0, "mode": WEIGHTS, "right": 2, "shape": (50, 4)}),
        ("wald", {"mean": 20 * WEIGHTS, "shape": (50, 4)}),
        ("rayleigh", {"scale": WEIGHTS, "shape": (50, 4)}),
        ("logistic", {"shape": (200,)}),
        ("gumbel", {"shape": (200,)}),
        ("orthogonal", {"n": 3, "m": 2}),
    ],
)
def test_ordinary_parameters_give_jaxs_draws(name, arguments):
    ours, jaxs = (getattr(m, name)(jr.key(7), **arguments) for m in (jr, jax.random))
    assert jax.typeof(ours) == jax.typeof(jaxs)
    assert_allclose(np.float64(ours), np.float64(jaxs), rtol=1e-5)
