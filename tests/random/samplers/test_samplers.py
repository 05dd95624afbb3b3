"""Samplers that give JAX's own draws, against JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.compiling import optimised
from support.generators import square

import shardwise.random as jr

# Large enough for every sampler to use lanes, and no multiple of a vector's width.
SHAPE = (7, 601)
COLUMN = np.linspace(0.3, 4, 7, dtype=np.float32)[:, None]
ROW = np.linspace(0.05, 0.95, 601, dtype=np.float32)
EXTREMES = np.float32([np.nan, -np.inf, -5, -0.5, 0, 1e-30, 1, 1e30, np.inf])

CALLS = {
    "bits": {},
    "uniform": {"minval": -COLUMN, "maxval": ROW},
    "randint": {"minval": -3, "maxval": np.arange(601)[None]},
    "bernoulli": {"p": ROW[None]},
    "normal": {},
    "truncated_normal": {"lower": -COLUMN, "upper": 1.5},
    "exponential": {},
    "categorical": {"logits": np.sin(COLUMN[..., None] * np.float32([1, 2, 3]))},
    "gamma": {"a": COLUMN * ROW},
    "loggamma": {"a": COLUMN},
    "beta": {"a": COLUMN, "b": ROW},
    "chisquare": {"df": 3},
    "t": {"df": COLUMN + 2},
    "dirichlet": {"alpha": np.float32([0.2, 1, 5])},
}


def assert_same_draws(ours, theirs, exact=False):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if exact or not jnp.issubdtype(ours.dtype, jnp.inexact):
        assert_array_equal(ours, theirs)
    else:
        tolerance = 200 * jnp.finfo(ours.dtype).eps
        assert_allclose(ours, theirs, rtol=tolerance, atol=min(tolerance, 2e-6))


def jaxs_draws(name, key, **arguments):
    draw = functools.partial(getattr(jax.random, name), **arguments)
    return optimised(draw)(key) if name == "uniform" else draw(key)


def check(name, key, **arguments):
    ours = getattr(jr, name)(key, **arguments)
    assert_same_draws(ours, jaxs_draws(name, key, **arguments), exact=name == "uniform")


@pytest.mark.parametrize("name", CALLS)
def test_large_draw_is_jaxs_and_uses_a_kernel(name):
    arguments = CALLS[name] | {"shape": SHAPE}
    key = jr.key(1)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        lowered = jax.jit(functools.partial(getattr(jr, name), **arguments)).lower(key)
    assert "custom_call @shardwise" in lowered.as_text()
    theirs = jaxs_draws(name, key, **arguments)
    assert_same_draws(lowered.compile()(key), theirs, exact=name == "uniform")


@pytest.mark.parametrize("impl", ["threefry4x32", "philox2x32", "philox4x32", "rbg"])
def test_other_generator_gives_jaxs_draws(impl):
    check("bits", jr.key(2, impl=impl), shape=SHAPE)


def test_rejection_loop_uses_the_keys_own_generator():
    check("gamma", jr.key(2, impl="philox2x32"), a=0.6, shape=(50,))


def test_registered_generator_draws_like_the_one_it_imitates():
    keys = [jr.key(2, impl=impl) for impl in (square(), "threefry4x32")]
    assert_same_draws(*(jr.normal(key, SHAPE) for key in keys))
    assert_same_draws(*(jr.chisquare(key, COLUMN, (7, 5)) for key in keys))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("bits", {"dtype": "uint8"}),
        ("bernoulli", {"p": 0.3, "mode": "high"}),
        ("gamma", {"a": 2.0}),
    ],
)
def test_unpartitionable_threefry_gives_jaxs_draws(name, arguments):
    with jax.threefry_partitionable(False):
        check(name, jr.key(3), shape=SHAPE, **arguments)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("uniform", {"minval": -1.0, "maxval": 2.7}),
        ("randint", {"minval": -(2**40), "maxval": 2**50}),
        ("normal", {"dtype": complex}),
        ("loggamma", {"a": 0.5}),
    ],
)
def test_64_bit_draws_are_jaxs(name, arguments):
    with jax.enable_x64():
        check(name, jr.key(4), shape=SHAPE, **arguments)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("normal", {"shape": [2, 3]}),
        ("randint", {"shape": SHAPE, "minval": 0, "maxval": 256, "dtype": "uint8"}),
        ("gamma", {"a": 2.0, "shape": (0, 3)}),
        ("dirichlet", {"alpha": ROW, "shape": (2,)}),
        ("categorical", {"logits": COLUMN * ROW}),
        ("categorical", {"logits": COLUMN * ROW, "axis": 0, "shape": (2, 601)}),
        ("categorical", {"logits": ROW[:5], "shape": (900,), "mode": "high"}),
        ("categorical", {"logits": ROW, "shape": (20,), "replace": False}),
    ],
)
def test_options_mean_what_they_do_in_jax(name, arguments):
    check(name, jr.PRNGKey(5), **arguments)


@pytest.mark.parametrize("name", ["gamma", "loggamma"])
def test_extreme_shapes_give_what_jax_gives_or_nan_if_negative(name):
    key, arguments = jr.key(6), {"a": EXTREMES, "shape": (9, 9)}
    expected = jnp.where(EXTREMES < 0, np.nan, jaxs_draws(name, key, **arguments))
    assert_same_draws(getattr(jr, name)(key, **arguments), expected)


def test_invalid_bounds_give_what_jax_gives():
    lower, upper = (x.ravel() for x in np.meshgrid(EXTREMES, EXTREMES))
    invalid = ~(lower <= upper)
    bounds = {"lower": lower[invalid], "upper": upper[invalid]}
    check("truncated_normal", jr.key(6), shape=(120, int(invalid.sum())), **bounds)


def test_nested_vmap_gives_jaxs_draws():
    def batch(module):
        draw = lambda key, a: module.gamma(key, a, (3, 2))
        return jax.vmap(jax.vmap(draw, (0, None)), (None, 1))

    args = jr.split(jr.key(7), 5), COLUMN[:6].reshape(2, 3)
    assert_same_draws(batch(jr)(*args), jax.jit(batch(jax.random))(*args))


@pytest.mark.parametrize(
    "draw",
    [
        lambda m, key, x: m.gamma(key, x, (40, 3)),
        lambda m, key, x: m.dirichlet(key, x, (300,)),
        lambda m, key, x: m.truncated_normal(key, -x, x[0] + 1, (1400, 3)),
    ],
    ids=["gamma", "dirichlet", "truncated_normal"],
)
def test_reparameterised_gradient_is_jaxs(draw):
    def gradient(module):
        loss = lambda x: jnp.mean(jnp.sin(draw(module, jr.key(8), x) + x))
        return jax.jit(jax.grad(loss))(jnp.array([0.4, 1.0, 2.5]))

    assert_allclose(gradient(jr), gradient(jax.random), rtol=1e-3, atol=1e-5)


def test_draw_is_the_same_with_jit_disabled():
    with jax.disable_jit():
        stepwise = jr.uniform(jr.key(9), SHAPE, maxval=2.0)
    assert_array_equal(stepwise, jax.random.uniform(jr.key(9), SHAPE, maxval=2.0))


def test_raw_keys_answer_to_jaxs_setting():
    key = jr.PRNGKey(0)
    jr.normal(key)
    with jax.legacy_prng_key("error"), pytest.raises(ValueError, match="Legacy"):
        jr.normal(key)


def test_exported_draw_holds_no_kernel():
    draw = jax.jit(lambda key: jr.normal(key, SHAPE) + jr.poisson(key, 3.0))
    exported = jax.export.export(draw)(jr.PRNGKey(9))
    assert "custom_call" not in exported.mlir_module()
    assert_same_draws(jax.jit(exported.call)(jr.PRNGKey(9)), draw(jr.PRNGKey(9)))


@pytest.mark.parametrize("name", ["normal", "beta", "dirichlet", "categorical"])
def test_huge_draw_needs_little_memory_beyond_its_result(name):
    shape = (10**8 // 2800, 7, 400)
    arguments = {"beta": {"a": COLUMN, "b": 2.0}}.get(name, CALLS[name])
    draw = jax.jit(functools.partial(getattr(jr, name), shape=shape, **arguments))
    memory = draw.lower(jr.key(0)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.01 * memory.output_size_in_bytes


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (np.zeros(3, np.uint32), TypeError, r"raw uint32\[2\].*got uint32\[3\]"),
        (np.zeros(2, np.int32), TypeError, r"got int32\[2\]"),
        (0, TypeError, r"got int\. Make one"),
        (np.zeros((4, 2), np.uint32), ValueError, r"batch of shape \(4,\).*vmap"),
    ],
)
def test_bad_key_is_refused(key, error, message):
    with pytest.raises(error, match=message):
        jr.normal(key, SHAPE)


def test_bad_arguments_get_jaxs_errors():
    key = jr.key(0)
    with pytest.raises(ValueError, match="broadcast"):
        jr.gamma(key, ROW, (5,))
    with pytest.raises(ValueError, match="float dtype"):
        jr.uniform(key, SHAPE, int)
    with pytest.raises(TypeError, match="multiple values"):
        jr.normal(key, (2,), shape=(2,))
    with pytest.raises(TypeError, match="unexpected keyword"):
        jr.normal(key, size=3)
    with pytest.raises(TypeError, match="concrete"):
        jax.jit(lambda n: jr.normal(key, (n,)))(3)
