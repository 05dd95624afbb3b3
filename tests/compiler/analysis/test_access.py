"""Stencils on lattices, with lanes across members and along one member's rows."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.lanes import Case, assert_matches_vmap, avx2, on_lanes, plan_of

from shardwise._compiler.analysis.access import scattered
from shardwise._compiler.ir import Opcode, walk

LAYOUTS = [{"width": 1}, {"width": 1, "target": avx2()}, {"width": 4}]


def lattices(*shape, dtype=np.int32):
    return np.random.default_rng(0).integers(0, 99, (5, *shape)).astype(dtype)


def periodic(u):
    return jnp.roll(u, 1, 0) - jnp.roll(u, -2, -1) + jnp.roll(u, (3, 17), (0, -1))


def bordered(u):
    inside = u[2:, 1:-1] + u[:-2, 1:-1] - u[1:-1, 2:]
    return u.at[1:-1, 1:-1].set(inside).at[1:-1, :-1].add(u[2:, 1:])


def wrapped(u):
    wide = jnp.pad(u, ((2, 1), (3, 40)), mode="wrap")
    return wide[3:, :-43] - wide[:-3, 43:] + jnp.roll(u, u[0, 0], 1)


def points(u):
    return u[:, :, None, :] - u[:, None, :, ::-1]


def repeated(step):
    return lambda u: lax.fori_loop(0, 2, lambda _, u: step(u), u)


@pytest.mark.parametrize("shape", [(5, 19), (4, 64), (37, 3)], ids=str)
def test_stencils_match_vmap(shape):
    steps, args = (periodic, bordered, wrapped), (lattices(*shape),)
    assert_matches_vmap(*(Case(repeated(f), args, layouts=LAYOUTS) for f in steps))


@pytest.mark.parametrize("dtype", [np.int8, np.float32, bool])
def test_rolls_and_short_rows_match_vmap(dtype):
    rolled = lambda u: jnp.maximum(jnp.roll(u, 5), u[::-1])
    stacked = lambda u: jnp.stack([u[:, 2], u[:, 0]], axis=1)
    assert_matches_vmap(
        Case(rolled, (lattices(83, dtype=dtype),), layouts=LAYOUTS),
        Case(stacked, (lattices(35, 3, dtype=dtype),), layouts=LAYOUTS),
    )


def test_concatenations_that_only_resemble_a_roll_match_vmap():
    def member(u):
        pairs = [(u[:, 3:], u[:, 1:3]), (u[:, 4::2], u[:, :4]), (u[1:, 9:], u[:2, :9])]
        return [jnp.concatenate(pair, axis=1) for pair in pairs]

    assert_matches_vmap(Case(member, (lattices(3, 20),), layouts=LAYOUTS))


def test_a_masked_index_is_right_in_a_last_vector_that_overlaps():
    member = lambda u: u[lax.iota(np.int32, 91) & 63]
    assert_matches_vmap(Case(member, (lattices(64),), layouts=LAYOUTS))


def test_an_index_of_few_bits_may_wrap_round():
    member = lambda u: u[(lax.iota(np.uint8, 200) + 3) % 200]
    assert_matches_vmap(Case(member, (lattices(200),), layouts=LAYOUTS))


def test_indices_that_wrap_round_on_the_way_get_no_stride():
    def member(u):
        byte, word = lax.iota(np.uint8, 200), lax.iota(np.int32, 300)
        indices = byte * 3, byte - 7, (word + 100).astype(np.uint8)
        return [u[i] for i in (*indices, (word + (2**31 - 100)) % 300)]

    assert_matches_vmap(Case(member, (lattices(300),), layouts=LAYOUTS[:1]))


def test_windows_that_have_no_index_all_add_up():
    numbers = lax.ScatterDimensionNumbers((1,), (), ())
    member = lambda u: lax.scatter_add(u[0], jnp.zeros((64, 0), np.int32), u, numbers)
    u = lattices(64, 3)
    for (found,) in on_lanes(Case(member, (u,), layouts=LAYOUTS))[0]:
        np.testing.assert_array_equal(found, u[:, 0] + u.sum(1))


@pytest.mark.parametrize(
    ("member", "shape"),
    [(periodic, (40, 50)), (bordered, (40, 50)), (points, (2, 50, 3))],
)
def test_one_members_stencil_is_vectorised_without_gathers(member, shape):
    case = Case(member, (lattices(*shape),), layouts=LAYOUTS[:1])
    assert_matches_vmap(case)
    plan = plan_of(case, width=1)
    ops, varying = list(walk(plan.program.body)), plan.uniformity.varying
    assert all(op.args[1] in varying for op in ops if op.code is Opcode.STORE)
    assert not scattered(ops, varying, plan.strides)
