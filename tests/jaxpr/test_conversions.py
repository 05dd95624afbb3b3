import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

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
