"""A draw has the same values on any mesh, in any shard and in any member."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal
from support.generators import square

import shardwise as sw
import shardwise.random as jr

SHAPE = (8, 520)
RATES = np.linspace(0.5, 30, 8 * 520, dtype=np.float32).reshape(SHAPE)


def mesh(kind, shape=(4, 2)):
    return jax.make_mesh(shape, ("i", "j"), (kind,) * 2)


@pytest.mark.parametrize("spec", [P(("i", "j")), P(None, "i")], ids=str)
@pytest.mark.parametrize(
    "draw",
    [
        functools.partial(jr.normal, shape=SHAPE),
        functools.partial(jr.poisson, lam=RATES[0], shape=SHAPE),
    ],
    ids=["normal", "poisson"],
)
def test_out_sharding_does_not_change_values(draw, spec):
    expected = draw(jr.key(0))
    with jax.set_mesh(mesh(AxisType.Explicit)):
        result = draw(jr.key(0), out_sharding=spec)
    wanted = NamedSharding(mesh(AxisType.Explicit), spec)
    assert result.sharding.is_equivalent_to(wanted, 2)
    assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("impl", "shape"), [("threefry4x32", (8,)), ("philox4x32", SHAPE)]
)
def test_out_sharding_works_for_other_generators(impl, shape):
    key = jr.key(0, impl=impl)
    wanted = NamedSharding(mesh(AxisType.Explicit), P("i"))
    with jax.set_mesh(wanted.mesh):
        result = jr.bits(key, shape, out_sharding=wanted)
    assert result.sharding.is_equivalent_to(wanted, len(shape))
    assert_array_equal(result, jax.random.bits(key, shape))


def test_each_device_makes_only_its_own_part():
    wanted = NamedSharding(mesh(AxisType.Auto), P(("i", "j")))
    draw = lambda key: jr.normal(key, SHAPE)
    compiled = jax.jit(draw, out_shardings=wanted).lower(jr.key(0)).compile()
    assert "f32[4160]" not in compiled.as_text()
    assert "all-" not in compiled.as_text()
    assert_array_equal(compiled(jr.key(0)), draw(jr.key(0)))


def test_draw_that_nothing_shards_is_replicated():
    with jax.set_mesh(mesh(AxisType.Auto)):
        assert jr.normal(jr.key(0), SHAPE).is_fully_replicated


def test_binomial_follows_an_explicitly_sharded_count():
    sharded = jax.device_put(RATES, NamedSharding(mesh(AxisType.Explicit), P("i")))
    result = jr.binomial(jr.key(1), sharded, 0.5)
    assert jax.typeof(result) == jax.typeof(sharded)
    assert_array_equal(result, jr.binomial(jr.key(1), RATES, 0.5))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_parameters_do_not_change_values(kind):
    rates = RATES[:4].repeat(3, axis=1)[:, :1031]  # Eight devices cannot share evenly.
    sharded = jax.device_put(rates, NamedSharding(mesh(kind), P("i")))
    result = jr.gamma(jr.key(1), sharded)
    assert jax.typeof(result) == jax.typeof(sharded)
    assert_array_equal(result, jr.gamma(jr.key(1), rates))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_vmap_over_sharded_keys_does_not_change_values(kind):
    keys = jr.split(jr.key(2), 8)
    draw = jax.vmap(lambda key: jr.gamma(key, 2.0, SHAPE[1:]))
    sharded = jax.device_put(keys, NamedSharding(mesh(kind), P("i")))
    assert_array_equal(draw(sharded), draw(keys))


def mixture(key, rate):
    a, b = jr.split(key)
    return jr.binomial(a, 40, 0.5, (3,)) + jr.gamma(b, rate)


@pytest.mark.parametrize("owner", [jax, sw], ids=["jax", "shardwise"])
def test_shard_draws_what_it_would_alone(owner):
    keys = jr.split(jr.key(3), 4)
    mapped = owner.shard_map(
        jax.vmap(mixture, (0, None)),
        mesh=mesh(AxisType.Auto),
        in_specs=(P("i"), P()),
        out_specs=P("i"),
    )
    expected = jnp.stack([mixture(key, 0.7) for key in keys])
    assert_array_equal(jax.jit(mapped)(keys, 0.7), expected)


@pytest.mark.parametrize("impl", ["threefry2x32", "square"])
def test_member_on_a_lane_draws_what_it_would_alone(impl):
    square()
    keys = jr.split(jr.key(3, impl=impl), 5)
    members = sw.ensemble(mixture, (0, None), backend="lanes")
    expected = jnp.stack([mixture(key, 0.7) for key in keys])
    assert_allclose(members(keys, 0.7), expected, rtol=1e-6)


def test_gradient_passes_through_a_members_draw():
    keys = jr.split(jr.key(4), 5)

    def gradient(batch):
        member = lambda key, a: jr.gamma(key, a, (2,)) ** 2
        return jax.grad(lambda a: batch(member, (0, None))(keys, a).sum())(1.5)

    assert_allclose(gradient(sw.ensemble), gradient(jax.vmap), rtol=1e-4)
