"""A lane that takes the next member gives the bits that a fresh block would."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.ir import assert_becomes, assert_unchanged
from support.lanes import Case, assert_matches_vmap, avx2, plan_of

from shardwise import _compiler
from shardwise._compiler.passes import refill_lanes

MEMBERS = 1003
RNG = np.random.default_rng(0)
TRIPS = RNG.choice([0, 0, 1, 2, 3, 40], MEMBERS).astype(np.int32)
ROWS = RNG.integers(0, 99, (MEMBERS, 40)).astype(np.int32)
LAYOUTS = [
    {"width": 2, "threads": 1},
    {"width": 8, "threads": 3, "target": avx2()},
    {"width": 64, "threads": 2},
]


MEMBER = """
    members with m: i32
      end: i32 = while true, m with n: i32
        next: i32 = for[{trips}] n with i: i32, s: i32
          t: i32 = xor s, i
          yield t
        go: bool = lt 0, next
        yield go, next
      y: i32[1] = store i32[1](undefined), 0, end
      write[0] m, y
"""


def test_a_member_becomes_a_worker_that_stays_in_its_lane():
    assert_becomes(
        [refill_lanes],
        MEMBER.format(trips=100),
        """
        lanes
          %0: bool, %1: i32, %2: bool, %3: i32 = while[feeds] true, false, 0, false, 0 with %4: bool, %5: i32, %6: bool, %7: i32
            %8: bool = xor %4, true
            %9: bool, %10: i32, %11: bool, %12: i32 = if %8
              %13: i32 = next_member
              %14: bool = le 0, %13
              m: i32 = max %13, 0
              %15: bool = and %14, true
              yield %15, m, %14, m
            else
              yield %4, %5, %6, %7
            end: i32, %16: bool = while[pauses] %9, %10, %9 with n: i32, %17: bool
              next: i32 = for[100] n with i: i32, s: i32
                t: i32 = xor s, i
                yield t
              go: bool = lt 0, next
              yield go, next, go
            %18: bool = healthy
            %19: bool = and %16, %18
            %20: bool = xor %19, true
            %21: bool = and %11, %20
            if %21
              y: i32[1] = store i32[1](undefined), 0, end
              write[0] %12, y
              retire %12
            %22: bool = busy %19
            yield %22, %19, end, %11, %12
        """,  # noqa: E501
        "refill",
    )


def test_a_short_step_is_not_worth_refilling():
    assert_unchanged([refill_lanes], MEMBER.format(trips=9), "refill")


def _stir(x):
    return (x * 5 + x.sum()) ^ (x[::-1] >> 3)


def kept_across_the_loop(n, row):
    before = jnp.cumsum(row)
    step = lambda state: (state[0] - 1, _stir(state[1]) + before)
    _, x = lax.while_loop(lambda state: state[0] > 0, step, (n, row))
    return x - before, n + 1, jnp.arange(3), x[0] > 0


def nested_loops_and_branches(n, row):
    def step(i, x):
        x = lax.cond(x[0] % 2 == 0, _stir, jnp.negative, x)
        return lax.fori_loop(0, x[1] & 1, lambda _, x: _stir(x), x + i)

    return lax.fori_loop(0, n, step, row)


@pytest.mark.parametrize("member", [kept_across_the_loop, nested_loops_and_branches])
def test_refilled_lanes_give_vmaps_results(member):
    case = Case(member, (TRIPS, ROWS), layouts=LAYOUTS)
    assert {plan_of(case, **layout).program.mode for layout in LAYOUTS} == {"refill"}
    assert_matches_vmap(case)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_error_stays_with_its_member_and_not_with_its_lane(layout):
    def member(n, row):
        def step(state):
            left, x = state
            return eqx.error_if(left - 1, left == 30, "during"), _stir(x)

        n = eqx.error_if(n, row[0] % 7 == 0, "before")
        left, x = lax.while_loop(lambda state: state[0] > 0, step, (n, row))
        return eqx.error_if(x + left, row[1] % 5 == 0, "after")

    case = Case(member, (TRIPS, ROWS))
    assert plan_of(case, **layout).program.mode == "refill"
    with _compiler.settings(**layout):
        _, faults = _compiler.run_kernel(case.jaxpr, case.args, case.mapped, MEMBERS)
    codes = jax.device_get(faults.codes)
    texts = {0: ""} | {
        r[0]: faults.message(r) for r in np.unique(codes, axis=0) if r[0]
    }
    reached = [ROWS[:, 0] % 7 == 0, TRIPS == 40, ROWS[:, 1] % 5 == 0]
    expected = np.select(reached, ["before", "during", "after"], "")
    for site, text in zip(codes[:, 0], expected):
        assert text in texts[site]
        assert bool(site) == bool(text)
