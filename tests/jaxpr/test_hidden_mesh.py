"""Arguments, closures and arrays made in a function all go together."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.shards import assert_close, mapped, ramp

import shardwise as sw

X = np.sin(7 * ramp(4, 5))
OUTSIDE = np.cos(7 * ramp(5))


def pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (2,), (1,), "VALID")


def tangent(x, direction):
    return jax.jvp(pool, (x,), (direction,))[1]


MEMBERS = {
    "tangent made inside": lambda x: tangent(x, jnp.arange(1.0, 6)),
    "value made inside": lambda x: tangent(jnp.arange(1.0, 6), x),
    "closure": lambda x: tangent(OUTSIDE, 2 * x),
    "jit": lambda x: jax.jit(tangent)(x, jnp.arange(1.0, 6)),
    "jacobian": jax.jacfwd(pool),
    "hessian": jax.hessian(lambda x: jnp.sum(pool(x) ** 3)),
}


def in_shards(f):
    return mapped(lambda x: f(x[0])[None])


@pytest.mark.parametrize("mapping", [sw.ensemble, in_shards])
@pytest.mark.parametrize("name", MEMBERS)
def test_primitive_that_compares_meshes_takes_any_two_arrays(name, mapping):
    assert_close(mapping(MEMBERS[name])(X), jax.jit(jax.vmap(MEMBERS[name]))(X))


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("name", ["tangent made inside", "value made inside"])
def test_primitive_that_compares_meshes_can_be_differentiated_outside(name, mode):
    member = lambda x: MEMBERS[name](x) * pool(x)
    expected = jax.jit(mode(jax.vmap(member)))(X)
    assert_close(jax.jit(mode(sw.ensemble(member)))(X), expected)
