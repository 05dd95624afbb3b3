import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import shardwise as sw


def counted(trips):
    return lambda x: lax.fori_loop(0, trips, lambda _, y: jnp.sqrt(y + 1), x)


def endless(x):
    return lax.while_loop(lambda y: y < 1000, lambda y: 2 * y, x)


@pytest.mark.parametrize(
    ("member", "loops"),
    [
        (counted(1000), 0),
        (counted(10**8), 1),
        (endless, 1),
        (lambda x: lax.fori_loop(0, 10**6, lambda _, y: counted(1000)(y), x), 1),
    ],
)
def test_only_a_loop_that_may_be_long_polls(member, loops):
    (region,) = sw.ensemble(member).explain(np.ones(64, np.float32)).regions
    calls = [line for line in region.assembly.splitlines() if "poll" in line]
    assert len(calls) == 1 + loops  # One is between two claims of members.
