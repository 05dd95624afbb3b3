"""Lanes that start a loop's counter differently come to share one."""

import numpy as np
from jax import lax
from support.ir import assert_becomes, assert_unchanged
from support.lanes import Case, assert_matches_vmap, avx2, plan_of

from shardwise._compiler.ir import Opcode, walk
from shardwise._compiler.passes import align_counters

ROWS = np.random.default_rng(0).integers(0, 99, (5, 60)).astype(np.int32)
LAYOUTS = [{"width": 1}, {"width": 1, "target": avx2()}, {"width": 4}]
LOOP = """
    members with m: i32
      start: i32 = and m, {latest}
      end: i32 = while true, start with i: i32
        j: i32 = add i, {step}
        go: bool = lt j, 7
        yield go, j
"""


def test_a_late_lane_waits_for_the_shared_counter():
    assert_becomes(
        [align_counters],
        LOOP.format(latest=1, step=1),
        """
        members with m: i32
          start: i32 = and m, 1
          %0: i32, %1: i32 = while true, 0, 0 with i: i32, %2: i32
            %3: bool = le start, %2
            %4: bool, %5: i32 = if %3
              j: i32 = add i, 1
              go: bool = lt j, 7
              yield go, j
            else
              yield true, i
            %6: i32 = add i, 1
            %7: i32 = min %2, 0
            %8: i32 = add %7, 1
            yield %4, %6, %8
          end: i32 = select true, %0, start
        """,
    )


def test_starts_far_apart_and_steps_of_two_are_left_alone():
    assert_unchanged([align_counters], LOOP.format(latest=3, step=1))
    assert_unchanged([align_counters], LOOP.format(latest=1, step=2))


def test_lanes_that_start_a_loop_late_keep_one_counter():
    def member(x, late, stop):
        step = lambda state: (state[0] + 1, state[1] * 3 + x[state[0]])
        return lax.while_loop(lambda s: s[0] < stop, step, (late.astype(int), 1))

    late, stop = np.arange(10) % 2 == 0, np.arange(10, dtype=np.int32) // 2
    case = Case(member, (ROWS.repeat(2, 0), late, stop), layouts=LAYOUTS)
    plan = plan_of(case, width=4)
    loads = [op for op in walk(plan.program.body) if op.code is Opcode.LOAD]
    assert plan.uniformity.varying.isdisjoint(op.args[1] for op in loads)
    assert_matches_vmap(case)


def test_a_counter_may_wrap_round():
    def from_near_the_top(dtype):
        def member(x):
            start = (x[0] & 1).astype(dtype) + dtype(np.iinfo(dtype).max - 2)
            step = lambda s: (s[0] + 1, s[1] + 1, s[2] * 3 + s[0])
            going = lambda s: s[1] < 5 + x[1] % 4
            return lax.while_loop(going, step, (start, 0, dtype(0)))

        return Case(member, (ROWS,), layouts=LAYOUTS[-1:])

    assert_matches_vmap(*map(from_near_the_top, (np.int8, np.int32, np.uint32)))
