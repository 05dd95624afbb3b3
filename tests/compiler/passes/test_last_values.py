"""A carry that no trip reads is computed in the last trip alone."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.ir import assert_becomes, assert_unchanged
from support.lanes import Case, assert_matches_vmap, program_of

from shardwise._compiler.ir import Opcode, walk
from shardwise._compiler.passes import defer_last_values

ROWS = np.random.default_rng(0).integers(0, 99, (11, 60)).astype(np.int32)


SUMMARIES = """
    members with m: i32
      last: i32 = for[5] 0 with i: i32, before: i32
        total: i32 = for[{trips}] {start} with j: i32, s: i32
          t: i32 = xor s, j
          yield t
        yield total
"""


def test_a_costly_value_that_no_trip_reads_waits_for_the_last():
    assert_becomes(
        [defer_last_values],
        SUMMARIES.format(trips=60, start="i"),
        """
        members with m: i32
          last: i32 = for[5] 0 with i: i32, before: i32
            %0: bool = eq i, 4
            %1: i32 = if %0
              total: i32 = for[60] i with j: i32, s: i32
                t: i32 = xor s, j
                yield t
              yield total
            else
              yield before
            yield %1
        """,
    )


def test_a_cheap_value_or_one_that_the_next_trip_reads_does_not_wait():
    assert_unchanged([defer_last_values], SUMMARIES.format(trips=9, start="i"))
    assert_unchanged([defer_last_values], SUMMARIES.format(trips=60, start="before"))


def _loop(step, reverse=False):
    def member(x):
        body = lambda carry, i: (step(i, *carry), None)
        return lax.scan(body, (x, x[0]), jnp.arange(5), reverse=reverse)[0]

    return member


def _summary(i, x, _):
    return (y := 3 * x + i), (y * y % 7).sum()


def _in_a_ragged_loop(x):
    return lax.fori_loop(0, x[0] % 4, lambda _, c: _loop(_summary)(c[0]), (x, x[1]))


DEFERRED = {
    "forward": _loop(_summary),
    "backward": _loop(_summary, reverse=True),
    "in a ragged loop": _in_a_ragged_loop,
}
KEPT = {
    "read by the next trip": _loop(lambda i, x, s: (x + 1, s + (x * x % 7).sum())),
    "of an updated array": _loop(lambda i, x, _: (x.at[i].add(9), (x * x % 7).sum())),
}


@pytest.mark.parametrize("name", DEFERRED | KEPT)
def test_only_unread_carries_wait_for_the_last_trip(name):
    case = Case((DEFERRED | KEPT)[name], (ROWS,))
    has_branch = any(op.code is Opcode.IF for op in walk(program_of(case).body))
    assert has_branch == (name in DEFERRED)
    assert_matches_vmap(case)
