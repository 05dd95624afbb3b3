"""Real libraries run unchanged, and nothing is left behind in them."""

import contextlib
import functools

import blackjax.eca
import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support.shards import assert_close, auto_mesh, explicit_mesh, mapped, place, ramp

import shardwise as sw


def test_pmap_of_vmap_over_typed_keys():
    def jitter(key, x):
        key, subkey = jax.random.split(key)
        return key, x + jax.random.uniform(subkey)

    args = jax.random.split(jax.random.key(0), (8, 3)), ramp(8, 3)
    fn = mapped(jax.pmap(jax.vmap(jitter)))
    assert_close(jax.jit(fn)(*args), jax.vmap(jax.vmap(jitter))(*args))


@pytest.mark.parametrize("make_mesh", [auto_mesh, explicit_mesh])
def test_earlier_result_can_be_closed_over_and_carried(make_mesh):
    mesh, x = make_mesh(), ramp(8)
    mean = mapped(lambda x: lax.pmean(x.mean(), "i"), out_specs=P(), mesh=mesh)(x)

    def second_stage(x):
        return lax.scan(lambda total, v: (total + mean * v, None), mean, x)[0][None]

    expected = x.mean() * (1 + x.reshape(4, 2).sum(1))
    assert_close(mapped(second_stage, mesh=mesh)(x), expected)


def decay(rate, solver=None):
    term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
    solver = solver or diffrax.Tsit5()
    return diffrax.diffeqsolve(term, solver, 0, 1, 0.25, 1.0, rate, max_steps=4).ys[0]


@pytest.mark.parametrize("check_vma", [True, False])
def test_diffrax_solve_under_set_mesh(check_vma):
    with jax.set_mesh(auto_mesh()):
        fn = mapped(jax.vmap(decay), mesh=None, check_vma=check_vma)
        assert_close(jax.jit(fn)(ramp(4)), np.exp(-ramp(4)), 1e-4)


def test_gradient_of_a_diffrax_solve_reaches_a_shared_parameter():
    fn = mapped(lambda k, x: x * decay(k * x[0], diffrax.Euler()), (P(), P("i")))
    expected = jax.grad(lambda k: jnp.sum(ramp(4) * (1 - k * ramp(4) / 4) ** 4))(0.7)
    assert_close(jax.jit(jax.grad(lambda k: fn(k, ramp(4)).sum()))(0.7), expected)


@pytest.mark.parametrize("ending", ["return", "raise", "gradient"])
def test_nothing_leaks(ending):
    @functools.cache
    def weights():
        with jax.ensure_compile_time_eval():
            return jnp.cumsum(jnp.ones(3))

    def library(x):
        return jnp.sum(x * weights())

    def body(x):
        y = jax.grad(library)(x) if ending == "gradient" else library(x)[None]
        if ending == "raise":
            raise KeyError("from the body")
        return y

    mesh = auto_mesh()
    outcome = pytest.raises(KeyError) if ending == "raise" else contextlib.nullcontext()
    with jax.set_mesh(mesh):
        settings = dict(jax.config.values)
        with outcome:
            jax.jit(mapped(body))(ramp(4))
        assert jax.sharding.get_mesh() == mesh
        assert jax.sharding.get_abstract_mesh() == mesh.abstract_mesh
        assert jax.config.values == settings
    assert not jax.typeof(weights()).sharding.mesh.manual_axes
    assert_close(jax.jit(library)(2.0), 12.0)


def test_blackjax_ensemble_adaptation(monkeypatch):
    class Recentre:
        """Each step, every chain is pulled towards the ensemble's last mean."""

        initial_state = jnp.zeros(())

        def summary_statistics_fn(self, state, info, key):
            return state

        def update(self, centre, mean):
            return mean, {"mean": mean}

    def run(shard_map, mesh):
        monkeypatch.setattr(blackjax.eca, "shard_map", shard_map)
        start, scale = blackjax.eca.ensemble_execute_fn(
            lambda key, x, args: (jax.random.normal(key), None),
            jax.random.key(0),
            8,
            mesh,
            summary_statistics_fn=jnp.square,
        )

        def kernel(key, x, centre):
            return (x + centre) / 2 + scale * jax.random.normal(key), None

        key = jax.random.key(1)
        return blackjax.eca.run_eca(key, start, kernel, Recentre(), 3, 8, mesh)

    assert_close(
        run(sw.shard_map, explicit_mesh(chains=4)),
        run(jax.shard_map, auto_mesh(chains=1)),
    )


def walk(key, scale):
    steps = scale * jax.random.normal(key, (5,))
    return lax.scan(lambda x, step: (jnp.sin(x) + step, None), 0.0, steps)[0]


def test_ensemble_inside_runs_on_lanes():
    keys, mesh = jax.random.split(jax.random.key(0), 12), auto_mesh()

    def with_gradient(fn):
        loss = lambda scale, keys: jnp.sum(fn(keys, scale) ** 2)
        return jax.jit(jax.value_and_grad(loss))

    members = sw.ensemble(walk, (0, None), backend="lanes")
    sharded = with_gradient(mapped(members, (P("i"), P())))
    lowered = sharded.lower(0.5, place(keys, mesh, "i"))
    assert "shardwise" in lowered.as_text()
    expected = with_gradient(jax.vmap(walk, (0, None)))(0.5, keys)
    assert_close(lowered.compile()(0.5, place(keys, mesh, "i")), expected, 1e-4)


def test_ensemble_axis_is_not_the_mesh_axis_of_the_same_name():
    total = sw.ensemble(lambda x: lax.psum(x, "i"), axis_name="i")
    assert_close(mapped(total)(ramp(8)), np.repeat(ramp(4, 2).sum(1), 2))
    with pytest.raises(ValueError, match="require replication"):
        mapped(total, out_specs=P())(ramp(8))


def test_ensemble_member_may_sum_over_the_mesh():
    total = sw.ensemble(lambda x: lax.psum(jnp.sin(x), "i"))
    assert_close(mapped(total, out_specs=P())(ramp(8)), np.sin(ramp(4, 2)).sum(0))
