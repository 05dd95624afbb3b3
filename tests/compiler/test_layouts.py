"""A member's bits depend on its own inputs, and on nothing about the layout."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from jax import lax
from support.lanes import Case, assert_same_bits, avx2, on_lanes, under_vmap

RNG = np.random.default_rng(0)
DATA = RNG.normal(size=(301, 3)).astype(np.float32)
MEMBERS = 77


def chain(key, start):
    """Sums, products and functions that all round, in a loop of uneven length."""

    def loss(weights):
        return jnp.mean(jax.nn.softplus(DATA @ weights)) + weights @ weights / 3

    def step(state):
        count, weights = state
        noise = jr.uniform(jr.fold_in(key, count)) - 0.5
        return count + 1, 0.9 * weights - 0.3 * jax.grad(loss)(weights) + 0.01 * noise

    going = lambda state: (state[0] < 12) & (jnp.abs(state[1]).max() > 0.3)
    count, weights = lax.while_loop(going, step, (0, start))
    return count, weights, jnp.cumsum(DATA @ weights)[::50]


@pytest.fixture(scope="module")
def case():
    starts = RNG.normal(size=(MEMBERS, 3)).astype(np.float32)
    return Case(chain, (jr.split(jr.key(0), MEMBERS), starts))


@pytest.fixture(scope="module")
def usual(case):
    return on_lanes(case)[0][0]


def test_the_member_agrees_with_vmap_and_diverges(case, usual):
    for found, expected in zip(usual, under_vmap(case)[0]):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
    assert len(set(usual[0])) > 4


@pytest.mark.parametrize("target", [None, avx2()], ids=["host", "avx2"])
@pytest.mark.parametrize("width", [1, 2, 8, 64])
def test_bits_do_not_depend_on_width_threads_or_target(case, usual, width, target):
    layouts = [{"width": width, "target": target, "threads": n} for n in (1, 2, 5)]
    for found in on_lanes(replace(case, layouts=layouts))[0]:
        assert_same_bits(found, usual)


@pytest.mark.parametrize(
    "rows", [[76], [40, 3, 9], range(76, -1, -1), [5] * 300], ids=lambda rows: len(rows)
)
def test_bits_do_not_depend_on_count_position_or_neighbours(case, usual, rows):
    rows = np.array(rows)
    chosen = Case(chain, tuple(x[rows] for x in case.args))
    assert_same_bits(on_lanes(chosen)[0][0], [x[rows] for x in usual])


def test_every_thread_flushes_subnormals():
    def member(x):
        return lax.fori_loop(0, 2000, lambda _, y: jnp.maximum(y, x * x), 0 * x)

    layout = {"width": 1, "threads": 8}
    case = Case(member, (np.full(2000, 1e-20, np.float32),), layouts=[layout])
    assert not on_lanes(case)[0][0][0].any()


def test_a_select_passes_a_subnormal_on_at_every_width():
    def member(x, y):
        return jnp.where(x < y, y, x), jnp.where(x > 0, 0, x), -jnp.where(x < y, -y, -x)

    tiny = np.full(9, 1e-39, np.float32)
    layouts = [{"width": w, "target": t} for w in (1, 2, 8) for t in (None, avx2())]
    for found in on_lanes(Case(member, (tiny, 0 * tiny), layouts=layouts))[0]:
        assert_same_bits(found, [tiny] * 3)


def test_bits_do_not_depend_on_which_elements_turn_out_to_be_constants():
    def member(x, zeros):
        columns = lax.broadcasted_iota(np.float32, x.shape, 1)
        return (
            (x / jnp.arange(1.0, 8.0)).sum(1),
            (x * (columns / 7)).sum(1),
            x[0] / (columns * 1.5).sum(1)[3],
            (zeros + jnp.arange(7.0)).prod(1),
            zeros[0, :4] + jnp.tril(x[:4, :4], -1).sum(1),
        )

    x = np.random.default_rng(0).normal(size=(5, 20, 7)).astype(np.float32)
    layouts = [{"width": 4}, {"width": 1}]
    assert_same_bits(
        *on_lanes(Case(member, (x, -np.zeros_like(x)), layouts=layouts))[0]
    )


def test_zeros_and_subnormals_do_not_depend_on_which_elements_are_constants():
    def member(zero, tiny):
        first = lax.broadcasted_iota(np.int32, (2, 7), 1) == 0
        one = first.sum(1)[0].astype(np.float32)
        return zero + (one - 1), tiny * one, tiny / -one, jnp.maximum(tiny, one / -0.0)

    arguments = np.full(5, -0.0, np.float32), np.full(5, 1e-40, np.float32)
    layouts = [{"width": 4}, {"width": 1}]
    assert_same_bits(*on_lanes(Case(member, arguments, layouts=layouts))[0])
