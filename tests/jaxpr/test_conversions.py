import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.shards import auto_mesh

import shardwise as sw


@pytest.mark.parametrize("size", [(), (4,), (400,)])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "inner jit"])
def test_an_ensemble_sees_a_wide_array_change_in_place(size, wrap):
    table = np.zeros(size, np.float64)
    mapped = sw.ensemble(lambda x: wrap(lambda y: table - y)(x))
    for value in 0, 5, 0:
        table[...] = value
        assert_array_equal(mapped(jnp.ones(2)), np.full((2, *size), value - 1))


def test_a_run_sees_a_wide_array_change_in_place():
    table, inputs = np.zeros(4, np.int64), np.ones(2, np.int32)
    member = lambda x: table - x
    first = sw.run(member, 2, inputs=inputs)
    table += 5
    assert_array_equal(sw.run(member, 2, inputs=inputs).outputs, np.full((2, 4), 4))
    assert_array_equal(first.replay(0), np.full(4, -1))


def test_an_ensemble_leaves_jax_no_copy_of_an_array_that_it_closes_over():
    table = np.zeros(400)
    mapped = sw.ensemble(lambda x: table - x)
    mapped(jnp.ones(2))
    gc.collect()  # JAX's tracers are in cycles.
    table += 5
    assert_array_equal(jnp.negative(table), -table)


@pytest.mark.parametrize("mesh", [None, auto_mesh], ids=["one device", "mesh"])
def test_an_ensemble_sees_a_wide_argument_change_in_place(mesh):
    table = np.zeros(400)
    holder = jax.make_jaxpr(lambda x: table - x)(1.0)
    mapped = sw.ensemble(jnp.negative, mesh=mesh and mesh())
    for value in 0, 5, 7:
        table[...] = value
        assert_array_equal(mapped(table), -table)
    del holder


@pytest.mark.parametrize("closed_over", [False, True])
def test_shard_map_sees_a_wide_array_change_in_place(closed_over):
    table, mesh = np.zeros(400), auto_mesh()
    holder = jax.make_jaxpr(lambda x: table - x)(1.0)
    f = (lambda x: table - x) if closed_over else jnp.negative
    mapped = sw.shard_map(f, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    for value in 0, 5, 7:
        table[...] = value
        result = mapped(jnp.zeros(400) if closed_over else table)
        assert_array_equal(result, table if closed_over else -table)
    del holder
