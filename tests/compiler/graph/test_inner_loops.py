"""Loops whose length differs between the elements of one member."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.definitions import assert_agrees, assert_same_bits, by_vmap, on_lanes


@pytest.mark.parametrize("shape", [(3,), (2, 9), (0,)])
def test_a_vmapped_while_runs_each_element_to_its_own_end(shape):
    def count(limit, step):
        def body(state):
            total, history, key = state
            return total + step, history.at[total % 2].add(1), jax.random.split(key)[0]

        start = np.int32(0), jnp.zeros(2), jax.random.key(0)
        total, history, key = lax.while_loop(lambda s: s[0] < limit, body, start)
        return total, history, jax.random.key_data(key)

    for _ in shape:
        count = jax.vmap(count, (0, None))
    limits = np.random.default_rng(0).integers(0, 20, (7, *shape), np.int32)
    assert_same_bits(count, limits, np.arange(1, 8, dtype=np.int32))


@pytest.mark.parametrize("shape", [(), (5,)])
def test_rejection_samplers_give_the_draws_of_jax(shape):
    def member(rate, key):
        total = lambda a: jax.random.gamma(key, a, shape).sum()
        return jax.value_and_grad(total)(rate), jax.random.poisson(key, rate, shape)

    rates = np.linspace(0.5, 20, 9, dtype=np.float32)
    assert_agrees(member, rates, jax.random.split(jax.random.key(0), 9), ulp=2000)


def test_no_draws_make_an_empty_array():
    member = lambda key: (
        jax.random.gamma(key, 1.0, (0,)),
        jax.random.poisson(key, 1.0, (0,)),
    )
    keys = jax.random.split(jax.random.key(0), 3)
    for got, expected in zip(on_lanes(member, keys), by_vmap(member, keys)):
        np.testing.assert_array_equal(got, expected, strict=True)
