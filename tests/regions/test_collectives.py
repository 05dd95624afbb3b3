import functools

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from jax import lax
from support.ensembles import assert_close, assert_same_bits, mesh_of

import shardwise as sw

COUNT = 10
RING = [(i, (i + 3) % COUNT) for i in range(COUNT)]
X = np.random.default_rng(0).normal(size=(COUNT, 3)).astype(np.float32)


def everything(x):
    whole, key = (x * 100).astype(int), jr.key(lax.axis_index("x"))
    return {
        "sums": lax.psum((x, whole, x > 0, x * (1 + 2j), 2.0), "x"),
        "mean": lax.pmean(x, "x"),
        "extremes": [f((x, whole), "x") for f in (lax.pmax, lax.pmin)],
        "gathered": lax.all_gather((x, key), "x"),
        "tiled": lax.all_gather(x, "x", tiled=True),
        "inner": lax.all_gather(x, "x", axis=1),
        "passed": lax.ppermute((x, key), "x", RING),
        "scattered": lax.psum_scatter(jnp.tile(x, COUNT), "x", tiled=True),
        "place": (lax.axis_index("x"), lax.axis_size("x")),
    }


@functools.cache
def everything_under_vmap():
    return jax.jit(jax.vmap(everything, axis_name="x"))(X)


@pytest.mark.parametrize(
    ("mesh", "backend"),
    [
        (None, "lanes"),
        (mesh_of(8), "lanes"),
        (mesh_of(1, 2, explicit=True), "lanes"),
        (mesh_of(3), "xla"),
    ],
)
def test_collectives_range_over_all_members(mesh, backend):
    actual = sw.ensemble(everything, axis_name="x", mesh=mesh, backend=backend)(X)
    assert_close(actual, everything_under_vmap())


def test_members_that_nobody_sends_to_get_zeros():
    member = lambda x: lax.ppermute(x, "i", [(0, 9), (4, 1)])
    expected = np.zeros_like(X)
    expected[[9, 1]] = X[[0, 4]]
    assert_close(sw.ensemble(member, axis_name="i", mesh=mesh_of(3))(X), expected)


def test_extremes_keep_nan_and_order_the_zeros():
    x = np.array([[1, 0.0, -np.inf], [-np.nan, -0.0, 2], [3, 0.0, 1]], np.float32)
    member = lambda x: (lax.pmax(x, "i"), lax.pmin(x, "i"))
    high, low = sw.ensemble(member, 0, None, axis_name="i", mesh=mesh_of(2))(x)
    np.testing.assert_array_equal([high, low], [[np.nan, 0, 2], [np.nan, 0, -np.inf]])
    assert (np.signbit(high[1]), np.signbit(low[1])) == (False, True)


def test_other_collectives_fall_back_to_vmap():
    member = lambda x: lax.all_to_all(jnp.resize(x, COUNT), "i", 0, 0, tiled=True)
    mapped = sw.ensemble(member, axis_name="i", mesh=mesh_of(3))
    assert_close(mapped(X), jax.vmap(member, axis_name="i")(X))
    assert not mapped.explain(X).reproducible


def flock(noise):
    """Members drift together in a scan, then contract until their spread is small."""

    def drift(x, kick):
        centre = lax.pmean(x, "i")
        return x + 0.1 * (centre - x) + 0.1 * kick, centre

    def spread(state):
        return lax.pmean(jnp.sum((state[0] - lax.pmean(state[0], "i")) ** 2), "i") > 0.1

    def contract(state):
        x, rounds = state
        pull = lambda: (x + lax.pmean(x, "i")) / 2
        return lax.cond(rounds % 2 == 0, pull, lambda: x), rounds + 1

    x, centres = lax.scan(drift, noise[0], noise[1:])
    return *lax.while_loop(spread, contract, (x, 0)), centres


def test_interacting_members_have_the_same_bits_on_1_3_and_8_devices():
    noise = np.random.default_rng(1).normal(size=(1001, 5, 2))
    axes = {"out_axes": (0, None, None), "axis_name": "i"}
    expected = sw.ensemble(flock, backend="lanes", **axes)(noise)
    assert_close(expected, jax.jit(jax.vmap(flock, **axes))(noise))
    for devices in (3, 8):
        mapped = sw.ensemble(flock, mesh=mesh_of(devices), backend="lanes", **axes)
        assert_same_bits(mapped(noise), expected)


@pytest.mark.parametrize(
    "member",
    [
        lambda x: lax.cond(x[0] > 0, lambda: lax.psum(x, "i"), lambda: x),
        lambda x: lax.while_loop(lambda x: x[0] < 9, lambda x: 1 + lax.pmax(x, "i"), x),
    ],
)
def test_a_collective_under_a_per_member_predicate_is_refused(member):
    with pytest.raises(
        ValueError, match=r"test_collectives.py.*differs between members"
    ):
        sw.ensemble(member, axis_name="i")(X)


def test_a_member_may_read_its_index_under_its_own_predicate():
    def member(x):
        step = lambda total: total + 1 + lax.axis_index("i")
        return lax.while_loop(lambda total: total < 9, step, x[0])

    actual = sw.ensemble(member, axis_name="i", mesh=mesh_of(4))(X)
    assert_close(actual, jax.vmap(member, axis_name="i")(X))
