"""A `pmap` inside the mapped function runs as a `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support.shards import assert_close, auto_mesh, mapped, ramp


def normalise(over, x):
    return over(lambda x: x / lax.psum(x, "p") + lax.axis_index("p"), axis_name="p")(x)


def shared_and_transposed(over, x):
    return over(jnp.outer, in_axes=(1, None), out_axes=2)(x, x[0])


def in_a_loop(over, x):
    return lax.fori_loop(0, 2, lambda _, y: over(jnp.sin)(y) + x, jnp.zeros(x.shape))


def two_sizes(over, x):
    return over(jnp.cos, in_axes=1, out_axes=1)(over(jnp.sin)(x))


def in_a_custom_rule(over, x):
    fn = jax.custom_jvp(over(jnp.sin))
    fn.defjvp(lambda xs, ts: (fn(*xs), over(jnp.cos)(*xs) * ts[0]))
    return fn(x)


PROGRAMS = [normalise, shared_and_transposed, in_a_loop, two_sizes, in_a_custom_rule]


def assert_like_vmap(program, rows):
    def with_gradient(fn):
        return jax.jit(lambda x: (fn(x), jax.grad(lambda x: jnp.sum(fn(x) ** 2))(x)))

    x = ramp(4, rows, 2)
    sharded = mapped(lambda x: program(jax.pmap, x[0])[None])
    plain = jax.vmap(lambda x: program(jax.vmap, x))
    assert_close(with_gradient(sharded)(x), with_gradient(plain)(x), 1e-4)


@pytest.mark.parametrize("program", PROGRAMS)
def test_values_and_gradients_are_those_of_vmap(program):
    assert_like_vmap(program, 3)


@pytest.mark.parametrize("rows", [1, 8])
def test_any_leading_size_that_pmap_accepts(rows):
    assert_like_vmap(normalise, rows)


def test_gradient_inside_passes_through_a_pmap():
    gradient = jax.grad(lambda x: jax.pmap(jnp.sin)(x).sum())
    assert_close(mapped(gradient)(ramp(8)), np.cos(ramp(8)))


def test_what_vmap_lacks_or_changes_means_what_it_does_in_pmap():
    halves = {"axis_name": "p", "axis_index_groups": [[0, 2], [3, 1]]}

    def device(key, x):
        shifted = lambda _, y: lax.ppermute(y, "p", [(0, 1), (1, 2)])
        return (
            jax.random.bits(key),
            jax.pure_callback(np.sin, jax.ShapeDtypeStruct((2,), x.dtype), x),
            lax.fori_loop(0, 2, shifted, x),
            lax.psum(x, **halves),
            lax.all_gather(x, tiled=True, **halves),
        )

    fn = jax.pmap(device, "p")
    args = jax.random.split(jax.random.key(0, impl="rbg"), 4), ramp(4, 2)
    assert_close(mapped(fn, P(), P())(*args), fn(*args))


def test_callback_in_a_branch_runs_for_the_rows_that_take_it():
    seen = []

    def report(x):
        record = lambda row, x: seen.append(int(row)) or -x
        return io_callback(record, jax.typeof(x), lax.axis_index("p"), x)

    def step(_, x):
        return lax.cond(x > lax.pmean(x, "p"), report, jnp.abs, x)

    fn = jax.pmap(lambda x: lax.fori_loop(0, 1, step, x), "p")
    assert_close(mapped(fn)(ramp(8)), ramp(8) * np.tile([1, -1], 4))
    assert seen == [1] * 4


def test_function_that_needs_the_mesh_may_call_pmap():
    mesh = auto_mesh(i=4, j=2)

    def body(x):
        y = jax.new_ref(jax.pmap(jax.nn.relu)(jnp.sin(x)))[...]
        return lax.with_sharding_constraint(y, NamedSharding(mesh, P("j")))

    fn = mapped(body, mesh=mesh, axis_names={"i"})
    value, gradient = jax.jit(jax.value_and_grad(lambda x: fn(x).sum()))(ramp(8))
    assert_close((value, gradient), (np.sin(ramp(8)).sum(), np.cos(ramp(8))))
