"""Programs that `jax.shard_map` runs give the same values and shardings."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support.shards import assert_close, auto_mesh, explicit_mesh, mapped, place, ramp

import shardwise as sw

RING = [(k, (k + 1) % 4) for k in range(4)]
PAIRS = [[0, 1], [2, 3]]


def assert_like_jax(program):
    expected, actual = program(jax.shard_map), program(sw.shard_map)
    assert_close(actual, expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert got.sharding.is_equivalent_to(want.sharding, want.ndim)
        assert jax.typeof(got).sharding.spec == jax.typeof(want).sharding.spec


def varying(x):
    return lax.pcast(x, "i", to="varying")


BODIES = {
    "pmean": lambda w, x: jnp.sin(x @ w) - lax.pmean(x, "i"),
    "psum_scatter": lambda w, x: lax.psum_scatter(
        x * w[0], "i", scatter_dimension=1, tiled=True
    ),
    "all_to_all": lambda w, x: lax.all_to_all(x @ w, "i", 1, 0, tiled=True),
    "all_gather": lambda w, x: lax.all_gather(x, "i", tiled=True) @ w,
    "groups": lambda w, x: lax.all_gather(x @ w, "i", axis_index_groups=PAIRS),
    "ring": lambda w, x: lax.fori_loop(
        0, 3, lambda _, x: jnp.tanh(lax.ppermute(x, "i", RING) @ w), x
    ),
    "pcast": lambda w, x: lax.scan(lambda c, row: (c * row[0], None), varying(w), x)[0],
    "axis_index": lambda w, x: jax.nn.relu(x - lax.axis_index("i") * w[0] / 2),
    "checkpoint": jax.checkpoint(lambda w, x: x / lax.psum(jnp.exp(x @ w), "i")),
    "solve": lambda w, x: jnp.linalg.solve(w + jnp.eye(4), x.T).T,
}


def collective_counts(lowered):
    names = "all_reduce", "all_gather", "all_to_all", "reduce_scatter"
    return {name: lowered.as_text().count(f"stablehlo.{name}") for name in names}


@pytest.mark.parametrize("name", BODIES)
def test_values_gradients_and_collectives_are_those_of_jax(name):
    args = ramp(4, 4) / 4, ramp(8, 4)

    def lower(shard_map):
        fn = mapped(BODIES[name], (P(), P("i")), using=shard_map)
        loss = jax.value_and_grad(lambda *args: jnp.sum(fn(*args) ** 2), (0, 1))
        return jax.jit(loss).lower(*args)

    ours, theirs = lower(sw.shard_map), lower(jax.shard_map)
    assert_close(ours.compile()(*args), theirs.compile()(*args), 1e-4)
    assert collective_counts(ours) == collective_counts(theirs)


def test_unchecked_gradient_is_that_of_jax():
    def program(shard_map):
        body = lambda w, x: jax.nn.softplus(w * x) + lax.psum(x, "i")
        fn = mapped(body, (P(), P("i")), P(), using=shard_map, check_vma=False)
        return jax.jit(jax.grad(lambda *a: fn(*a).sum(), (0, 1)))(ramp(2), ramp(8))

    assert_like_jax(program)


def test_decorator_takes_mesh_from_context_and_specs_from_types():
    mesh = explicit_mesh(i=2, j=2)

    def program(shard_map):
        @shard_map(out_specs=P("i"))
        def matmul(a, b):
            return lax.psum(a @ b, "j")

        with jax.set_mesh(mesh):
            args = place(ramp(4, 4), mesh, "i", "j"), place(ramp(4, 3), mesh, "j")
            return jax.jit(matmul)(*args)

    assert_like_jax(program)


def test_eager_result_has_exactly_the_sharding_asked_for():
    mesh = auto_mesh(i=1, j=2)
    result = mapped(jnp.sin, P("i", "j"), P("i", "j"), mesh=mesh)(ramp(2, 2))
    assert result.sharding == NamedSharding(mesh, P("i", "j"))


def test_abstract_mesh_takes_its_devices_from_the_arguments():
    mesh = auto_mesh()
    fn = mapped(lambda x, y: x + y, mesh=mesh.abstract_mesh)
    for call in (fn, jax.jit(fn)):
        result = call(ramp(8), place(ramp(8), mesh, "i"))
        assert_close(result, 2 * ramp(8))
        assert result.sharding == NamedSharding(mesh, P("i"))


def test_eager_call_may_branch_in_python_on_a_sum():
    fn = mapped(lambda x: x if lax.psum(x.sum(), "i") < 0 else -x)
    assert_close(fn(ramp(4)), -ramp(4))


def test_partly_manual_body_may_constrain_the_remaining_axes():
    def lower(shard_map):
        body = lambda x: lax.with_sharding_constraint(x * x, P(None, "j"))
        fn = mapped(body, using=shard_map, mesh=auto_mesh(i=2, j=2), axis_names={"i"})
        return jax.jit(fn).lower(ramp(4, 4))

    assert lower(sw.shard_map).as_text() == lower(jax.shard_map).as_text()


def test_partly_manual_call_keeps_explicit_sharding_on_the_remaining_axes():
    mesh = explicit_mesh(i=2, j=2)

    def program(shard_map):
        with jax.set_mesh(mesh):
            fn = shard_map(jnp.square, out_specs=P("i"), axis_names={"i"})
            return jax.jit(fn)(place(ramp(4, 4), mesh, "i", "j"))

    assert_like_jax(program)


@pytest.mark.parametrize("options", [{}, {"spmd_axis_name": "j"}])
def test_gradient_under_vmap(options):
    def program(shard_map):
        body = lambda w, x: jax.nn.relu(x - w) * jnp.where(x > 1, w, x)
        fn = mapped(body, (P(), P("i")), using=shard_map, mesh=auto_mesh(i=2, j=2))
        batched = jax.vmap(fn, (None, 0), **options)
        loss = lambda w, x: jnp.sum(batched(w, x) ** 2)
        inner = jax.vmap(jax.grad(lambda w, x: fn(w, x).sum()), (None, 0), **options)
        args = ramp(2), ramp(4, 4)
        return jax.jit(jax.grad(loss, (0, 1)))(*args), jax.jit(inner)(*args)

    assert_like_jax(program)


def test_vmap_over_an_explicitly_sharded_axis():
    mesh = explicit_mesh(i=2, j=2)

    def program(shard_map):
        body = lambda x: lax.psum(jax.nn.softplus(x), "i")
        fn = shard_map(body, in_specs=P("i"), out_specs=P())
        with jax.set_mesh(mesh):
            each = jax.vmap(jax.value_and_grad(lambda x: fn(x).sum()))
            return jax.jit(each)(place(ramp(4, 4), mesh, "j", "i"))

    assert_like_jax(program)


def test_collective_over_an_outer_vmap_axis():
    def program(shard_map):
        body = jax.jit(lambda x: x / lax.psum(x, "batch"))
        fn = jax.vmap(mapped(body, using=shard_map), axis_name="batch")
        return jax.jit(fn)(ramp(3, 4))

    assert_close(program(sw.shard_map), ramp(3, 4) / ramp(3, 4).sum(0))


def test_unreduced_output():
    mesh = explicit_mesh()

    def program(shard_map):
        body = lambda x: lax.pcast(x, "i", to="unreduced")
        with jax.set_mesh(mesh):
            fn = shard_map(body, out_specs=P(unreduced={"i"}))
            total = jax.jit(lambda x: jax.sharding.reshard(fn(x), P()))
            return total(place(ramp(8), mesh, "i"))

    assert_like_jax(program)


def test_mutable_reference_as_argument():
    def add_index(ref):
        ref[...] += lax.axis_index("i")

    with jax.set_mesh(explicit_mesh()):
        ref = jax.new_ref(jnp.zeros(4, int, out_sharding=P("i")))
        jax.jit(sw.shard_map(add_index, out_specs=None))(ref)
        assert_close(ref[...], np.arange(4))


def test_body_may_read_the_mesh_and_its_own_types():
    def body(x):
        (axis,) = jax.typeof(x).mat.varying
        return x * jax.sharding.get_abstract_mesh().shape[axis]

    assert_close(mapped(body)(ramp(4)), 4 * ramp(4))


def test_checkify_sees_checks_inside():
    @jax.jit
    def root(x):
        checkify.check(jnp.all(x > 1), "too small")
        return jnp.sqrt(x)

    error, _ = checkify.checkify(jax.jit(mapped(root)))(ramp(4))
    assert "too small" in error.get()


def test_debug_print_runs_once_on_each_shard(capfd):
    def report(x):
        jax.debug.print("shard {}", lax.axis_index("i"))
        return x

    mapped(report)(ramp(4)).block_until_ready()
    jax.effects_barrier()
    assert sorted(re.findall(r"shard (\d)", capfd.readouterr().out)) == list("0123")


def test_trace_is_one_ordinary_shard_map_equation():
    (eqn,) = jax.make_jaxpr(mapped(jax.nn.relu))(ramp(4)).eqns
    assert eqn.primitive.name == "shard_map"
    assert eqn.params["in_specs"] == (P("i"),)


def test_traces_pass_the_internal_checks_of_jax():
    fn, args = mapped(BODIES["groups"], (P(), P("i"))), (ramp(4, 4), ramp(8, 4))
    with jax.enable_checks(True):
        assert jax.eval_shape(jax.grad(lambda *a: fn(*a).sum()), *args).shape == (4, 4)
    with jax.checking_leaks():
        assert jax.eval_shape(fn, *args).shape == (8, 2, 4)


def test_body_may_sum_over_whatever_axes_its_argument_varies_along():
    total = lambda x: lax.psum(x, tuple(jax.typeof(x).mat.varying))
    assert_close(mapped(total, out_specs=P())(ramp(4)), np.float32([5]))


def test_check_rep_is_the_older_name_of_check_vma():
    assert_close(
        mapped(jnp.sin, out_specs=P(), check_rep=False)(np.ones(4)), np.sin([1])
    )
    with pytest.raises(ValueError, match="out_specs"):
        mapped(jnp.sin, out_specs=P(), check_rep=True)(np.ones(4))
