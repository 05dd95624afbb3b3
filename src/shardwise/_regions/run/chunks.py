"""Compute for a device's members, a chunk at a time if their results are summed."""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr
from jax.typing import ArrayLike

from shardwise._compiler import current_settings
from shardwise._jaxpr.masks import Mask, invert, merge
from shardwise._jaxpr.types import avals_of

from ..exchange.shard import Shard
from ..exchange.sums import Sum
from .faults import Table

# Results that are summed over members are made for about this many numbers at a time,
# but never for too few members to keep the lanes of a few cores busy.
_NUMBERS = 1 << 20
_MEMBERS = 64
_NUMBERS_ON_A_GPU = 1 << 25  # It has no cache to fit, and many threads to keep busy.

# Takes a member count and operands. Gives results, and perhaps a table of faults.
Compute = Callable[[int, Sequence[Array]], tuple[list[Array], Table | None]]
# What has a row for each member, the table included, and what has been added up.
_Outcome = tuple[list[Array], list[Sum]]


def for_members(
    compute: Compute,
    jaxpr: ClosedJaxpr,
    args: Sequence[Array],
    mapped: Mask,
    summed: Mask,
    shard: Shard,
) -> tuple[list[Array], Table | None]:
    """`compute`, which runs `jaxpr`, on all rows but the padding."""
    terms = avals_of(compress(jaxpr.jaxpr.outvars, summed))
    numbers = sum(math.prod(aval.shape) for aval in terms)
    at_once = _NUMBERS_ON_A_GPU if current_settings().gpu else _NUMBERS
    chunk = max(1, at_once // numbers // _MEMBERS) * _MEMBERS if numbers else 0

    def once(count: int, args: Sequence[Array]) -> _Outcome:
        outs, table = compute(count, args)
        rows = [*compress(outs, invert(summed)), *([] if table is None else [table])]
        return rows, [Sum.of(x, shard.lanes) for x in compress(outs, summed)]

    def call(count: int, args: Sequence[Array]) -> _Outcome:
        if not 0 < chunk < count:
            rows, sums = once(count, args)
            # Devices with different counts must give their sums one shape.
            return rows, sums if shard.devices == 1 else [s.compact() for s in sums]

        def add(
            sums: list[Sum], start: ArrayLike, size: int = chunk
        ) -> tuple[list[Sum], list[Array]]:
            cut = lambda x: lax.dynamic_slice_in_dim(x, start, size)
            rows, more = once(size, [cut(x) if m else x for x, m in zip(args, mapped)])
            return [a + b for a, b in zip(sums, more)], rows

        whole = count - count % chunk
        sums = [Sum.of(jnp.zeros((0, *a.shape), a.dtype), shard.lanes) for a in terms]
        sums, rows = lax.scan(add, sums, np.arange(0, whole, chunk, dtype=np.int32))
        rows = [lax.collapse(x, 0, 2) for x in rows]
        if whole < count:
            sums, last = add(sums, whole, count - whole)
            rows = [jnp.concatenate(pair) for pair in zip(rows, last)]
        return rows, sums

    rows, sums = shard.on_members(call, args, mapped)
    table = rows.pop() if len(rows) > summed.count(False) else None
    # A `Sum` can pass for an array, since only the `psum` that it is for reads it.
    return merge(summed, rows, cast(list[Array], sums)), table
