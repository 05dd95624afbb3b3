"""What may go into the mapped function, be closed over by it, and come out."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support.shards import (
    assert_close,
    auto_mesh,
    explicit_mesh,
    mapped,
    place,
    ramp,
    running_total,
)

import shardwise as sw

either_mesh = pytest.mark.parametrize("make_mesh", [auto_mesh, explicit_mesh])


@either_mesh
def test_inputs_need_not_be_placed(make_mesh):
    mesh, x = make_mesh(), ramp(4, 4)
    fn = mapped(jnp.cumsum, mesh=mesh)
    on_one_device = jax.device_put(x, jax.devices()[5])
    on_another_mesh = place(x, explicit_mesh(k=2), "k")
    for arg in (x, on_one_device, on_another_mesh, place(x, mesh, None, "i")):
        assert_close(fn(arg), np.cumsum(x, axis=1).ravel())


def test_gradient_of_an_unplaced_input_on_an_explicit_mesh():
    fn = mapped(lambda x: lax.psum(x @ x, "i"), out_specs=P(), mesh=explicit_mesh())
    assert_close(jax.jit(jax.grad(fn))(ramp(8)), 2 * ramp(8))


CLOSURE_USES = {
    "elementwise": lambda table, x: (
        x * table.sum() + jnp.zeros_like(table)[:1, 0].sum()
    ),
    "index": lambda table, x: table[x.astype(int), 0] + table[3, 1],
    "contraction": lambda table, x: x * (table.T @ table)[0],
    "scan": lambda table, x: running_total(table * x),
    "inner_jit": lambda table, x: jax.jit(lambda x: (table * x).sum(0))(x),
    "branch": lambda table, x: lax.cond(
        x[0] > 1, lambda: table, lambda: jnp.ones(table.shape)
    ).sum(0),
}


@either_mesh
@pytest.mark.parametrize("use", CLOSURE_USES)
def test_closure_over_a_sharded_array(make_mesh, use):
    mesh, fn = make_mesh(), CLOSURE_USES[use]
    table = place(ramp(8, 2), mesh, "i")
    expected = jax.vmap(lambda x: fn(jnp.asarray(ramp(8, 2)), x))(ramp(4, 2)).ravel()
    assert_close(mapped(lambda x: fn(table, x), mesh=mesh)(ramp(8)), expected)


@either_mesh
def test_gradient_reaches_a_sharded_closure(make_mesh):
    mesh = make_mesh()

    def loss(table):
        body = lambda x: lax.psum(running_total(table * x[0]), "i")
        return mapped(body, out_specs=P(), mesh=mesh)(ramp(4))

    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(loss))(place(ramp(8), mesh, "i"))
    assert_close(gradient, np.full(8, ramp(4).sum()))


def test_keywords_reach_every_shard_unchanged():
    def adjust(x, *, mode, repeats, offsets):
        return jnp.tile(getattr(jnp, mode)(x), repeats) + offsets[1]

    offsets = place(ramp(4), explicit_mesh(), "i")
    fn = mapped(adjust, mesh=explicit_mesh())
    result = fn(ramp(4), mode="sin", repeats=2, offsets=offsets)
    assert_close(result, np.repeat(np.sin(ramp(4)), 2) + 1)


def test_python_numbers_are_traced_as_in_jax():
    fn = mapped(lambda flag, x: jnp.where(~flag, x, -x), (P(), P("i")))
    assert_close(fn(True, ramp(4)), -ramp(4))


def test_python_number_may_be_a_shape():
    fn = mapped(lambda n, x: running_total(jnp.ones((n, 1)) * x), (P(), P("i")))
    assert_close(jax.jit(lambda x: fn(3, x))(ramp(4)), 3 * ramp(4))


def test_module_with_functions_goes_in_and_comes_out():
    model = eqx.nn.MLP(2, 1, 3, 1, activation=jnp.tanh, key=jax.random.key(0))
    specs = P(), P("i")
    fn = mapped(lambda model, x: (model, jax.vmap(model)(x)), specs, specs)
    returned, y = fn(model, ramp(4, 2))
    assert returned.activation is jnp.tanh
    assert_close(y, jax.vmap(model)(ramp(4, 2)))


def test_none_spec_passes_any_object_through():
    options = {"scale": np.float32(2), "unhashable": set()}
    fn = mapped(lambda o, x: x * float(o["scale"]), (None, P("i")))
    assert_close(fn(options, ramp(4)), 2 * ramp(4))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "philox4x32"])
@pytest.mark.parametrize("axis_names", [set(), {"i"}])
def test_typed_keys_pass_through_collectives(impl, axis_names):
    keys = jax.random.split(jax.random.key(0, impl=impl), (4, 4))
    ring = [(k, (k + 1) % 4) for k in range(4)]

    def exchange(row):
        return (
            row,
            lax.ppermute(row, "i", ring),
            lax.all_to_all(row, "i", 1, 1, tiled=True),
            lax.all_gather(row[0, 0], "i"),
        )

    out_specs = P("i"), P("i"), P("i"), P()
    mesh = auto_mesh(i=4, j=2)
    fn = mapped(exchange, P("i"), out_specs, mesh=mesh, axis_names=axis_names)
    expected = keys, jnp.roll(keys, 1, axis=0), keys.T, keys[:, 0]
    assert_close(jax.jit(fn)(keys), expected)


@either_mesh
def test_nested_calls_may_each_start_a_loop_from_a_constant(make_mesh):
    mesh = make_mesh(i=2, j=2)

    def inner(x):
        return lax.psum(running_total(x.T), "j")

    def outer(x):
        rows = sw.shard_map(inner, mesh=mesh, in_specs=P(None, "j"), out_specs=P())(x)
        return lax.psum(running_total(rows**2), "i")

    fn = mapped(outer, out_specs=P(), mesh=mesh, axis_names={"i"})
    expected = jax.value_and_grad(lambda x: jnp.sum(x.sum(1) ** 2))(ramp(4, 4))
    assert_close(jax.jit(jax.value_and_grad(fn))(ramp(4, 4)), expected)


def test_gradient_through_nested_calls_that_name_both_axes():
    def inner(x):
        weight = 1 + lax.axis_index("i") + 2 * lax.axis_index("j")
        return lax.psum(jax.nn.softplus(x * weight), ("i", "j"))

    def plain(x):
        return jax.nn.softplus(x * jnp.array([[1, 3], [2, 4]])).sum()

    outer = sw.shard_map(inner, in_specs=P(None, "j"), out_specs=P(), axis_names={"j"})
    fn = mapped(outer, out_specs=P(), mesh=auto_mesh(i=2, j=2), axis_names={"i"})
    gradient = jax.jit(jax.grad(lambda x: fn(x).sum()))(ramp(2, 2))
    assert_close(gradient, jax.grad(plain)(ramp(2, 2)))


def test_axis_index_in_a_loop_on_a_partly_manual_mesh():
    body = lambda x: lax.fori_loop(0, 2, lambda _, y: y + lax.axis_index("i"), x)
    fn = mapped(body, mesh=auto_mesh(i=2, j=2), axis_names={"i"})
    assert_close(jax.jit(fn)(np.zeros(2)), np.float32([0, 2]))


def test_constrained_body_may_start_a_loop_from_a_constant():
    body = lambda x: running_total(lax.with_sharding_constraint(x, P(None, "j")))
    fn = mapped(body, mesh=auto_mesh(i=2, j=2), axis_names={"i"})
    assert_close(jax.jit(fn)(ramp(4, 2)), ramp(2, 2, 2).sum(1).ravel())


def test_partly_manual_explicit_mesh_may_start_a_loop_from_a_constant():
    mesh = explicit_mesh(i=2, j=2)
    fn = mapped(running_total, mesh=mesh, axis_names={"i"})
    x = place(ramp(4, 2), mesh, "i", "j")
    assert_close(jax.jit(fn)(x), ramp(2, 2, 2).sum(1).ravel())


def test_works_with_strict_promotion_and_64_bits():
    fn = mapped(
        lambda w, x: lax.all_gather(running_total(w * x), "i"), (P(), P("i")), P()
    )
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        x = ramp(8).astype(np.float64)
        gradient = jax.grad(lambda w: fn(w, x).sum())(2.0)
    assert gradient.dtype == np.float64
    assert_close(gradient, x.sum(), 1e-12)


def test_python_number_beside_split_arrays_reaches_every_shard():
    fn = mapped(lambda batch: jnp.tile(batch["x"], batch["copies"]))
    assert_close(fn({"x": ramp(4), "copies": 2}), np.repeat(ramp(4), 2))


def test_function_that_needs_the_mesh_keeps_closures_numbers_and_other_leaves():
    mesh = explicit_mesh()
    table = place(ramp(4), mesh, "i")

    def body(n, x):
        ref = jax.new_ref(jnp.zeros(n))
        ref[...] += x * table[3]
        return ref[...], "done"

    y, label = mapped(body, (P(), P("i")), mesh=mesh)(2, ramp(8))
    assert label == "done"
    assert_close(y, 2 * ramp(8))


def test_gradient_inside_may_update_a_module_with_functions():
    def loss(model, x):
        return jnp.sum(model["activation"](model["w"] * x))

    def step(model, x):
        shared = eqx.filter_grad(lambda m: lax.psum(loss(m, x), "i"))(model)
        return eqx.apply_updates(model, shared)

    model = {"w": jnp.ones(()), "activation": jnp.square}
    new = mapped(step, (P(), P("i")), P())(model, ramp(4))
    assert new["activation"] is jnp.square
    assert_close(new["w"], 1 + 2 * np.sum(ramp(4) ** 2))


def test_closure_may_be_on_other_devices():
    other = place(ramp(8), explicit_mesh(k=8), "k")
    assert_close(jax.jit(mapped(lambda x: x * other.sum()))(ramp(4)), 10 * ramp(4))
    far = jax.device_put(np.float32(2), jax.devices()[6])
    _, tangent = jax.jvp(mapped(lambda x: x * far), (ramp(4),), (ramp(4),))
    assert_close(tangent, 2 * ramp(4))


def test_closure_may_be_held_in_a_slot():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Table:
        rows: jax.Array

    table = Table(place(ramp(4), explicit_mesh(), "i"))
    fn = mapped(lambda x: x * table.rows[3], mesh=explicit_mesh())
    assert_close(fn(ramp(4)), 2 * ramp(4))


def test_tracer_error_names_the_argument():
    fn = mapped(lambda w, batch: w if batch["flag"].all() else -w)
    with pytest.raises(TypeError, match=r"argument batch\['flag'\]"):
        jax.eval_shape(fn, ramp(4), {"flag": ramp(4)})
