"""Apply a function of one vector or matrix to a batch of them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def over_batch(function: Callable[..., Any], *arrays: Array, rank: int) -> Any:
    """Map `function` over the axes that precede the first array's last `rank`."""
    batch = arrays[0].shape[: arrays[0].ndim - rank]
    if not batch:
        return function(*arrays)
    count = math.prod(batch)
    flat = [x.reshape(count, *x.shape[len(batch) :]) for x in arrays]
    if count == 1:
        results = jax.tree.map(lambda y: y[None], function(*(x[0] for x in flat)))
    else:
        results = lax.map(lambda xs: function(*xs), flat)
    return jax.tree.map(lambda y: y.reshape(*batch, *y.shape[1:]), results)


def along_axis(function: Callable[..., Any], *arrays: Array, axis: int) -> Any:
    """Apply a function of vectors along one axis."""
    results = over_batch(function, *(jnp.moveaxis(x, axis, -1) for x in arrays), rank=1)
    return jax.tree.map(lambda y: jnp.moveaxis(y, -1, axis), results)
