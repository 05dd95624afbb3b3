"""Run one region for a device's members: as a kernel, or through vmap."""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from shardwise import _compiler
from shardwise._jaxpr.editing import prune
from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.masks import Mask, invert, merge
from shardwise._jaxpr.nesting import has_effects, primitives_in

from ..exchange.shard import Shard, first_row
from ..exchange.sums import Sum
from ..job import vmapped
from ..plan.steps import Region
from .faults import FaultLog
from .masking import batch_sizes, for_rows

# Results that are summed over members are made for about this many numbers at a time,
# but never for too few members to keep the lanes of a few cores busy.
_CHUNK_NUMBERS = 1 << 20
_CHUNK_MEMBERS = 64

# Shared work made only of these has one possible result, so it needs no kernel.
_EXACT = frozenset(
    {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"}
    | {"slice", "concatenate", "iota", "select_n", "copy", "jit", "nonbatchable"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "neg"}
)
_COUNTING = frozenset({"add", "sub", "mul", "min", "max"})  # Exact for integers.

# The `vmap_method`s of a callback that takes a whole batch.
_BATCHING = ("expand_dims", "broadcast_all", "legacy_vectorized")

# Takes a member count and operands. Gives results, and a table of faults or None.
Compute = Callable[[int, Sequence[Any]], tuple[list[Any], Any]]


def run_region(
    region: Region, args: Sequence[Any], shard: Shard, log: FaultLog
) -> tuple[list[Any], list[jax.Array]]:
    """The region's results, with a `Sum` for each summed one, and its fault tables."""
    if region.reason is not None:
        return _run_xla(region, args, shard), []
    shared, tables = _run_shared(region, args, log)
    own = []
    if any(region.out_mapped):
        jaxpr, kept = prune(region.jaxpr, region.out_mapped)
        args, mapped = list(compress(args, kept)), tuple(compress(region.mapped, kept))
        summed = tuple(compress(region.summed, region.out_mapped))
        compute = _kernel(jaxpr, mapped, log)
        own, table = _for_members(compute, jaxpr, args, mapped, summed, shard)
        tables += [] if table is None else [table]
    return merge(region.out_mapped, shared, own), tables


def call_for_rows(region: Region, args: Sequence[Any], rows: jax.Array) -> list[Any]:
    """Run a region that calls the host, exactly once for each of the chosen `rows`."""
    jaxpr, mapped = region.jaxpr, region.mapped
    avals: Any = jaxpr.out_avals
    outs = [jnp.zeros((len(rows), *a.shape), a.dtype) for a in avals]
    if not len(rows):
        return outs

    def alone(_: int, args: list[Any]) -> list[Any]:
        own = (x[0] if bit else x for x, bit in zip(args, mapped))
        return [lax.broadcast(x, (1,)) for x in run_jaxpr(jaxpr, *own)]

    def batched(size: int, args: list[Any]) -> list[Any]:
        return vmapped(jaxpr, mapped, region.out_mapped, size)(*args)

    if _takes_batches(region):
        return for_rows(rows, batched, batch_sizes(len(rows)), args, mapped, outs)
    return for_rows(rows, alone, [1], args, mapped, outs)


def _takes_batches(region: Region) -> bool:
    """Whether the region's callback is meant to get many members in one call."""
    (eqn,) = region.jaxpr.eqns
    if eqn.primitive.name == "custom_vmap_call":
        return not has_effects(eqn)
    return eqn.params.get("vmap_method") in _BATCHING and not has_effects(eqn)


def _kernel(jaxpr: ClosedJaxpr, mapped: Mask, log: FaultLog) -> Compute:
    def compute(count: int, args: Sequence[Any]) -> tuple[list[Any], Any]:
        if count:
            outs, faults = _compiler.run_kernel(jaxpr, list(args), mapped, count)
        else:
            avals: Any = jaxpr.out_avals
            outs, faults = [jnp.zeros((0, *a.shape), a.dtype) for a in avals], None
        if faults is not None:
            return list(outs), log.entries(faults.codes, faults.message)
        return list(outs), log.blank(count) if _compiler.may_fail(jaxpr) else None

    return compute


def _is_exact(eqn: Any) -> bool:
    counting = (
        eqn.primitive.name in _COUNTING and eqn.outvars[0].aval.dtype.kind in "iu"
    )
    return counting or primitives_in(eqn) <= _EXACT


def _run_shared(
    region: Region, args: Sequence[Any], log: FaultLog
) -> tuple[list[Any], list[jax.Array]]:
    """The results that all members share, from a kernel of one member."""
    if all(region.out_mapped):
        return [], []
    jaxpr, kept = prune(region.jaxpr, invert(region.out_mapped))
    # Pruning cannot see through every primitive. What it leaves of the members' own
    # values has no bearing on a shared result, so any member's will do.
    args = [
        first_row(x) if mapped else x
        for x, mapped in compress(zip(args, region.mapped), kept)
    ]
    if all(map(_is_exact, jaxpr.eqns)):
        return run_jaxpr(jaxpr, *args), []
    outs, table = _kernel(jaxpr, (False,) * len(args), log)(1, args)
    stand_ins = any(compress(region.mapped, kept))
    return [x[0] for x in outs], [] if table is None or stand_ins else [table]


def _run_xla(region: Region, args: Sequence[Any], shard: Shard) -> list[Any]:
    jaxpr, mapped, out_mapped = region.jaxpr, region.mapped, region.out_mapped
    if not any(mapped):
        return run_jaxpr(jaxpr, *args)
    if all(out_mapped):
        compute = lambda n, args: (vmapped(jaxpr, mapped, out_mapped, n)(*args), None)
        return _for_members(compute, jaxpr, args, mapped, region.summed, shard)[0]

    def call(count: int, args: Sequence[Any]) -> tuple[list[Any], Any]:
        outs = vmapped(jaxpr, mapped, out_mapped, count)(*args)
        return list(compress(outs, out_mapped)), list(
            compress(outs, invert(out_mapped))
        )

    own, shared = shard.on_members(call, args, mapped)
    return merge(out_mapped, shared, own)


def _for_members(
    compute: Compute,
    jaxpr: ClosedJaxpr,
    args: Sequence[Any],
    mapped: Mask,
    summed: Mask,
    shard: Shard,
) -> tuple[list[Any], Any]:
    avals: Any = jaxpr.out_avals
    numbers = sum(math.prod(aval.shape) for aval in compress(avals, summed))
    chunk = max(_CHUNK_MEMBERS, _CHUNK_NUMBERS // numbers // 64 * 64) if numbers else 0

    def once(count: int, args: Sequence[Any]) -> tuple[list[Any], list[Sum]]:
        outs, table = compute(count, args)
        rows = [*compress(outs, invert(summed)), *([] if table is None else [table])]
        return rows, [Sum.of(x, shard.lanes) for x in compress(outs, summed)]

    def call(count: int, args: Sequence[Any]) -> tuple[list[Any], list[Sum]]:
        if 0 < chunk < count:
            empty = (jnp.zeros((0, *a.shape), a.dtype) for a in compress(avals, summed))
            nothing = [Sum.of(x, shard.lanes) for x in empty]
            return _in_chunks(once, count, chunk, args, mapped, nothing)
        rows, sums = once(count, args)
        return rows, sums if shard.devices == 1 else [s.compact() for s in sums]

    rows, sums = shard.on_members(call, args, mapped)
    table = rows.pop() if len(rows) > summed.count(False) else None
    return merge(summed, rows, sums), table


def _in_chunks(
    once: Callable[[int, Sequence[Any]], tuple[list[Any], list[Sum]]],
    count: int,
    chunk: int,
    args: Sequence[Any],
    mapped: Mask,
    sums: list[Sum],
) -> tuple[list[Any], list[Sum]]:
    def add(sums: list[Sum], start: Any, size: int = chunk) -> tuple[list[Sum], Any]:
        part = [
            lax.dynamic_slice_in_dim(x, start, size) if bit else x
            for x, bit in zip(args, mapped)
        ]
        rows, more = once(size, part)
        return [a + b for a, b in zip(sums, more)], rows

    whole = count - count % chunk
    sums, rows = lax.scan(add, sums, np.arange(0, whole, chunk, dtype=np.int32))
    rows = [lax.collapse(x, 0, 2) for x in rows]
    if whole < count:
        sums, last = add(sums, whole, count - whole)
        rows = [jnp.concatenate(pair) for pair in zip(rows, last)]
    return rows, sums
