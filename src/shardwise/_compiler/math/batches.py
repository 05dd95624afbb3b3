"""Apply a function of one vector or matrix to a batch of them."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

_R = TypeVar("_R")


def over_batch(function: Callable[..., _R], *arrays: Array, rank: int) -> _R:
    """Map `function` over the axes that precede the first array's last `rank`."""
    batch = arrays[0].shape[: arrays[0].ndim - rank]
    if not batch:
        return function(*arrays)
    count = math.prod(batch)
    flat = [x.reshape(count, *x.shape[len(batch) :]) for x in arrays]
    if count == 1:
        results = jax.tree.map(lambda y: y[None], function(*(x[0] for x in flat)))
    else:
        # One matrix at a time: under `vmap`, each of its scalars would be an array.
        results = lax.map(lambda xs: function(*xs), flat)
    return jax.tree.map(lambda y: y.reshape(*batch, *y.shape[1:]), results)


def along_axis(function: Callable[..., _R], *arrays: Array, axis: int) -> _R:
    """Apply a function of vectors along one axis."""
    results = over_batch(function, *(jnp.moveaxis(x, axis, -1) for x in arrays), rank=1)
    return jax.tree.map(lambda y: jnp.moveaxis(y, -1, axis), results)
