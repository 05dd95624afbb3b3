import functools
import re

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support.ensembles import assert_close, assert_same_bits, keys_of, mesh_of

import shardwise as sw

MESHES = {
    "three": mesh_of(3),
    "grid": mesh_of(2, 4),
    "explicit": mesh_of(8, explicit=True),
    "explicit grid": mesh_of(2, 2, explicit=True),
}
COMMUNICATION = re.compile("all-reduce|all-gather|all-to-all|collective-permute")


def walk(key, rate):
    """Steps until the total passes 3. A member made of zeros would never stop."""

    def step(state):
        key, draw = jr.split(state[0])
        return key, state[1] + rate * jr.uniform(draw)

    return lax.while_loop(lambda state: state[1] < 3, step, (key, jnp.float32(0)))


def inputs(count):
    return keys_of(count), 0.5 + np.arange(count, dtype=np.float32) / 32


@functools.cache
def _walks():
    results = sw.ensemble(walk)(*inputs(24))
    assert_close(results, jax.jit(jax.vmap(walk))(*inputs(24)))
    return np.asarray(jr.key_data(results[0])), np.asarray(results[1])


def expected(count):
    """The first members' results on one device, which agree with vmap's."""
    words, totals = _walks()
    return jr.wrap_key_data(words[:count]), totals[:count]


@pytest.mark.parametrize("name", MESHES)
@pytest.mark.parametrize("count", [24, 5])
def test_members_have_the_same_bits_on_any_mesh(name, count):
    mesh, args = MESHES[name], inputs(count)
    keys, totals = result = sw.ensemble(walk, mesh=mesh)(*args)
    assert_same_bits(result, expected(count))
    rows = count // mesh.size if count % mesh.size == 0 else count
    for array in (keys, totals):
        assert array.sharding.mesh == mesh
        assert array.sharding.shard_shape(array.shape) == (rows,)


def test_a_mesh_may_mix_explicit_and_auto_axes():
    kinds = (AxisType.Explicit, AxisType.Auto)
    mesh, args = Mesh(mesh_of(2, 2).devices, ("x", "y"), axis_types=kinds), inputs(24)
    result = sw.ensemble(walk, mesh=mesh)(*args)
    assert_same_bits(result, expected(24))
    assert jax.typeof(result[1]).sharding.spec == P("x")


@pytest.mark.parametrize("count", [0, 1])
def test_fewer_members_than_devices(count):
    result = sw.ensemble(walk, mesh=mesh_of(8))(*inputs(count))
    assert_same_bits(result, expected(count))


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("given", [False, True])
def test_sharded_inputs_are_used_where_they_lie(explicit, given):
    mesh = mesh_of(2, 4, explicit=explicit)
    sharding = NamedSharding(mesh, P(("y", "x") if explicit else ("x", "y")))
    args = jax.device_put(inputs(16), sharding)
    mapped = sw.ensemble(walk, mesh=mesh if given else None)
    result = mapped(*args)
    assert_same_bits(result, expected(16))
    assert result[1].sharding.is_equivalent_to(sharding, 1)
    compiled = jax.jit(mapped).lower(*args).compile()
    assert not COMMUNICATION.search(compiled.as_text())


def test_members_may_lie_along_another_axis():
    mesh, x = mesh_of(4, explicit=True), np.arange(24.0, dtype=np.float32).reshape(3, 8)
    placed = jax.device_put(x, NamedSharding(mesh, P(None, "x")))
    result = sw.ensemble(jnp.cumsum, 1, 1)(placed)
    assert_close(result, x.cumsum(axis=0))
    assert result.sharding.shard_shape(x.shape) == (3, 2)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("count", [8, 7])
@pytest.mark.parametrize("in_context", [False, True])
def test_a_mesh_works_under_jit(explicit, count, in_context):
    mesh = mesh_of(4, explicit=explicit)
    mapped = sw.ensemble(walk, mesh=mesh)
    with jax.set_mesh(mesh if in_context else None):
        actual = jax.jit(lambda: mapped(*inputs(count))[1] * 2)()
    assert_same_bits(actual, expected(count)[1] * 2)


def test_replicated_inputs_on_an_explicit_mesh_keep_their_type():
    with jax.set_mesh(mesh_of(4, explicit=True)):
        step = lambda x, _: (sw.ensemble(jnp.cos)(x), None)
        result, _ = lax.scan(step, jnp.arange(8.0), length=2)
    assert_close(result, np.cos(np.cos(np.arange(8, dtype=np.float32))))


@pytest.mark.parametrize("explicit", [False, True])
def test_a_member_can_close_over_an_earlier_result(explicit):
    mesh, x = mesh_of(4, explicit=explicit), jnp.arange(8.0)
    first = sw.ensemble(jnp.sin, mesh=mesh)(x)
    second = sw.ensemble(lambda x: x * first.sum(), mesh=mesh)(first)
    assert_close(second, np.sin(x) * np.sin(x).sum())


def test_inputs_pinned_to_one_device_move_to_the_mesh():
    x = jax.device_put(jnp.arange(6.0), jax.devices()[5])
    assert_close(sw.ensemble(jnp.sin, mesh=mesh_of(3))(x), np.sin(x))
    assert sw.ensemble(jnp.sin)(x).devices() == x.devices()


def test_inputs_on_another_mesh_are_refused():
    x = jax.device_put(jnp.arange(8.0), NamedSharding(mesh_of(4), P("x")))
    with pytest.raises(ValueError, match=r"`x` is on the mesh \{'x': 4\}.*`mesh` is"):
        sw.ensemble(lambda x: x, mesh=mesh_of(2))(x)


@pytest.mark.parametrize("count", [7, 2])
def test_callbacks_see_each_member_once_and_no_padding(count):
    seen, asked, shared = [], [], []

    def double(x):
        asked.append(float(x))
        return x * 2

    def member(x, w):
        jax.debug.callback(lambda x: seen.append(float(x)), x + 1)
        jax.debug.callback(shared.append, w)
        return jax.pure_callback(double, x, x, vmap_method="sequential") + w

    x = jnp.arange(1.0, count + 1)
    assert_close(sw.ensemble(member, (0, None), mesh=mesh_of(4))(x, 1.0), x * 2 + 1)
    jax.effects_barrier()
    assert (sorted(asked), sorted(seen)) == (x.tolist(), (x + 1).tolist())
    assert shared == [1.0]


@pytest.mark.parametrize("check_vma", [False, True])
def test_it_runs_and_differentiates_inside_jax_shard_map(check_vma):
    def loss(mapper, w):
        body = mapper(lambda x, w: jnp.sin(x * w) + lax.psum(x, "x"), (0, None))
        specs = {"in_specs": (P("x"), P()), "out_specs": P("x"), "check_vma": check_vma}
        return jax.shard_map(body, mesh=mesh_of(2), **specs)(jnp.arange(6.0), w).sum()

    f = jax.jit(jax.value_and_grad(loss, 1), static_argnums=0)
    assert_close(f(sw.ensemble, 0.3), f(jax.vmap, 0.3))


def test_vmap_may_run_along_an_explicit_axis():
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    with jax.set_mesh(mesh_of(4, explicit=True)):
        result = jax.vmap(sw.ensemble(jnp.sin))(jax.device_put(x, P("x")))
    assert_close(result, np.sin(x))
    assert jax.typeof(result).sharding.spec == P("x", None)


def test_an_inner_ensemble_runs_where_its_caller_does():
    mesh, x = mesh_of(2), np.arange(12, dtype=np.float32).reshape(4, 3)
    inner = sw.ensemble(jnp.negative, mesh=mesh)
    assert_close(sw.ensemble(inner, mesh=mesh)(x), -x)
    per_shard = jax.shard_map(inner, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    assert_close(jax.jit(per_shard)(x), -x)


def test_a_mesh_that_cannot_be_used_here_is_refused():
    with jax.set_mesh(mesh_of(2)), pytest.raises(ValueError, match="set_mesh` has"):
        sw.ensemble(jnp.sin, mesh=mesh_of(3))(np.ones(3))
    with pytest.raises(ValueError, match="`mesh` is an AbstractMesh"):
        sw.ensemble(jnp.sin, mesh=mesh_of(3).abstract_mesh)(np.ones(3))
