"""A `pmap` inside the mapped function runs as a `vmap`."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support.shards import assert_close, mapped, ramp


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
