"""JAX's values at poles and at infinity differ between its releases."""

import jax
import numpy as np
import pytest
from jax import lax

import shardwise as sw

INF = np.inf


@pytest.mark.parametrize(
    ("function", "columns"),
    [
        (lax.digamma, [[0.0, -0.0, -1, -2, INF]]),
        (lax.zeta, [[2, 1, 3], [INF, INF, INF]]),
        (lax.igamma, [[INF, INF, INF], [0.5, 2, INF]]),
        (lax.igammac, [[INF, INF, INF], [0.5, 2, INF]]),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_limits_are_those_of_the_installed_jax(function, columns):
    columns = np.array(columns, np.float32)
    np.testing.assert_array_equal(
        sw.ensemble(function, backend="lanes")(*columns), jax.vmap(function)(*columns)
    )
