"""A carry that no trip reads is computed in the last trip alone."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.lanes import Case, assert_matches_vmap, program_of

from shardwise._compiler.ir import Opcode, walk

ROWS = np.random.default_rng(0).integers(0, 99, (11, 60)).astype(np.int32)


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
