"""Vectorising loops within a member, and what is known of them, change no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.lanes import (
    Case,
    assert_matches_vmap,
    assert_same_bits,
    avx2,
    on_lanes,
    plan_of,
)
from support.rule_cases import primitives

RNG = np.random.default_rng(0)
ROWS = RNG.integers(0, 99, (5, 60)).astype(np.int32)
LAYOUTS = [{"width": 1}, {"width": 1, "target": avx2()}, {"width": 4}]


@pytest.mark.parametrize("rows", [130, 1037, 20_003])
def test_vectorising_within_a_member_keeps_its_bits(rows):
    data = RNG.normal(size=(rows, 3)).astype(np.float32)

    def member(weights):
        loss = lambda w: jnp.sum(jax.nn.softplus(data @ w) * data[::-1, 1])
        return *jax.value_and_grad(loss)(weights), (data * weights).max(0)

    case = Case(member, (RNG.normal(size=(4, 3)).astype(np.float32),), layouts=LAYOUTS)
    assert plan_of(case, width=1).spread
    first, *others = on_lanes(case)[0]
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("depth", [128, 143, 1024, 1025])
def test_a_long_product_in_a_loop_has_the_same_bits_in_each_order_of_reading(depth):
    tall = RNG.normal(size=(depth, 5)).astype(np.float32)

    def member(x):
        return lax.fori_loop(0, 2, lambda _, x: (x @ tall.T) @ tall / depth, x)

    starts = RNG.normal(size=(6, 3, 5)).astype(np.float32)
    first, *others = on_lanes(Case(member, (starts,), layouts=LAYOUTS))[0]
    for other in others:
        assert_same_bits(other, first)
    gram = tall.T.astype(float) @ tall / depth
    np.testing.assert_allclose(first[0], starts @ gram @ gram, atol=1e-5)


@pytest.mark.parametrize("flag", ["holds", "fails later", "fails at first"])
def test_a_carried_flag_is_dropped_only_if_it_always_holds(flag):
    def member(x, n):
        def step(state):
            i, guard, total = state
            total = primitives()["select_if_vmap"].bind(guard, total + x[i], total)
            return i + 1, x[i] > 50 if flag == "fails later" else i + 1 < n, total

        guard = x[0] > 50 if flag == "fails at first" else n > 0
        return lax.while_loop(lambda state: state[0] < n, step, (0, guard, n))

    case = Case(member, (ROWS, np.arange(5, dtype=np.int32) * 3), layouts=LAYOUTS)
    assert_matches_vmap(case)


def test_closed_over_flags_and_indices_are_part_of_a_kernels_identity():
    def indexed_by(where):
        return lambda x: jnp.where(where > 2, x[where], -x[0])

    members = [indexed_by(jnp.array(k)) for k in ([1, 7], [70, -3], [1, 8])]
    assert_matches_vmap(*(Case(member, (ROWS,)) for member in members))
