"""Loops are merged if each trip needs only what the same trip has stored."""

import numpy as np
import pytest
from jax import lax
from support.ir import assert_becomes, assert_unchanged
from support.lanes import Case, assert_matches_vmap, avx2, program_of

from shardwise._compiler.ir import Opcode, walk
from shardwise._compiler.passes import fuse_loops, remove_dead_code

ROWS = np.random.default_rng(0).integers(0, 99, (5, 60)).astype(np.int32)
LAYOUTS = [{"width": 1}, {"width": 1, "target": avx2()}, {"width": 4}]
FILL_THEN_SUM = """
    members with m: i32
      x: i32[9] = for[9 period=9] i32[9](undefined) with i: i32, a: i32[9]
        v: i32 = mul i, m
        b: i32[9] = store a, i, v
        yield b
      total: i32 = for[9] 0 with j: i32, s: i32
        at: i32 = {index}
        w: i32 = load x, at
        t: i32 = add s, w
        yield t
      y: i32[1] = store i32[1](undefined), 0, total
      write[0] m, y
"""


def test_a_sum_joins_the_loop_that_fills_its_array():
    assert_becomes(
        [fuse_loops, remove_dead_code],
        FILL_THEN_SUM.format(index="add j, 0"),
        """
        members with m: i32
          total: i32 = for[9] 0 with i: i32, s: i32
            v: i32 = mul i, m
            t: i32 = add s, v
            yield t
          y: i32[1] = store i32[1](undefined), 0, total
          write[0] m, y
        """,
    )


def test_a_loop_that_reads_backwards_stays_apart():
    assert_unchanged([fuse_loops], FILL_THEN_SUM.format(index="sub 8, j"))


def test_within_a_member_independent_trips_stay_free_to_be_lanes():
    assert_unchanged([fuse_loops], FILL_THEN_SUM.format(index="add j, 0"), "within")


def _count(case, code):
    return sum(op.code is code for op in walk(program_of(case).body))


def test_readers_of_one_array_share_the_loop_that_makes_it():
    case = Case(lambda x: ((y := x * x + 1).sum(), y.max()), (ROWS,), layouts=LAYOUTS)
    assert (_count(case, Opcode.FOR), _count(case, Opcode.LOAD)) == (1, 1)
    assert_matches_vmap(case)


READS_ANOTHER_TRIP = {
    "reversed": lambda y: y + y[::-1],
    "a total": lambda y: y - y.sum(),
    "a gather": lambda y: y + y[y % 60],
    "the last": lambda y: y * y[-1],
    "a scan": lambda y: lax.scan(lambda c, x: (c + x, c + y[c % 60]), 0, y)[1],
    "transposed": lambda y: y.reshape(6, 10) + y.reshape(10, 6).T,
}


@pytest.mark.parametrize("name", READS_ANOTHER_TRIP)
def test_a_loop_waits_for_elements_that_a_later_trip_makes(name):
    member = lambda x: READS_ANOTHER_TRIP[name](x * x + 1)
    assert_matches_vmap(Case(member, (ROWS,), layouts=LAYOUTS))
