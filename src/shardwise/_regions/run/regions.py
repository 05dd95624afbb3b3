"""Run one region for a device's members: as a kernel, or through vmap."""

from collections.abc import Sequence
from functools import partial
from itertools import compress

import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from shardwise import _compiler
from shardwise._jaxpr.editing import prune
from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.masks import Mask, invert, merge
from shardwise._jaxpr.nesting import primitives_in, walk
from shardwise._jaxpr.types import aval_of, avals_of, is_inexact

from ..analysis.pools import DECLARATION
from ..exchange.shard import Block, Shard, first_row
from ..job import vmapped
from ..plan.steps import Region
from .chunks import Compute, for_members
from .faults import FaultLog, Table, no_faults
from .lapack import without_waiting

# Shared work made only of these has one possible result, so it needs no kernel.
_EXACT = frozenset(
    {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"}
    | {"slice", "concatenate", "iota", "select_n", "copy", "jit", DECLARATION}
    | {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "neg"}
)
_COUNTING = frozenset({"add", "sub", "mul", "min", "max"})  # Exact for integers.
# Of those, these see or make subnormals and NaNs, which XLA on a GPU treats otherwise.
_READING = frozenset(
    {"convert_element_type", "eq", "ne", "lt", "le", "gt", "ge", "neg"}
)


def run_region(
    region: Region, args: Sequence[Array], shard: Shard, log: FaultLog
) -> tuple[list[Array], list[Table]]:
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
        own, table = for_members(compute, jaxpr, args, mapped, summed, shard)
        tables += [] if table is None else [table]
    return merge(region.out_mapped, shared, own), tables


def _kernel(jaxpr: ClosedJaxpr, mapped: Mask, log: FaultLog) -> Compute:
    def compute(count: int, args: Sequence[Array]) -> tuple[list[Array], Table | None]:
        if count:
            outs, faults = _compiler.run_kernel(jaxpr, list(args), mapped, count)
        else:
            avals = avals_of(jaxpr.jaxpr.outvars)
            outs, faults = [jnp.zeros((0, *a.shape), a.dtype) for a in avals], None
        if faults is not None:
            return list(outs), log.entries(faults)
        # Devices with different counts are branches of one switch, and must agree.
        return list(outs), no_faults(count) if _compiler.may_fail(jaxpr) else None

    return compute


def _is_exact(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name in _COUNTING:
        return aval_of(eqn.outvars[0]).dtype.kind in "iu"
    if _compiler.current_settings().gpu and any(map(_reads_floats, walk(eqn))):
        return False
    return primitives_in(eqn) <= _EXACT


def _reads_floats(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _READING and is_inexact(aval_of(eqn.invars[0]))


def _run_shared(
    region: Region, args: Sequence[Array], log: FaultLog
) -> tuple[list[Array], list[Table]]:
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
    # XLA would round as it pleases, and the members' bits depend on these.
    outs, table = _kernel(jaxpr, (False,) * len(args), log)(1, args)
    # A borrowed row's fault is not everyone's. The members' kernel finds it again.
    stand_ins = any(compress(region.mapped, kept))
    return [x[0] for x in outs], [] if table is None or stand_ins else [table]


def _run_xla(region: Region, args: Sequence[Array], shard: Shard) -> list[Array]:
    jaxpr, mapped, out_mapped = region.jaxpr, region.mapped, region.out_mapped
    alone = without_waiting(partial(run_jaxpr, jaxpr), jaxpr)
    if not any(mapped):
        return alone(*args)
    if isinstance(shard, Block) and shard.rows == 1:
        # Without vmap, slices stay slices, and a branch that is not taken does not run.
        outs = alone(*(x[0] if own else x for x, own in zip(args, mapped)))
        return shard.spread(outs, (False,) * len(outs), out_mapped)

    def batch(count: int, args: Sequence[Array]) -> list[Array]:
        return without_waiting(vmapped(jaxpr, mapped, out_mapped, count), jaxpr)(*args)

    if all(out_mapped):
        compute = lambda count, args: (batch(count, args), None)
        return for_members(compute, jaxpr, args, mapped, region.summed, shard)[0]

    def call(count: int, args: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        outs = batch(count, args)
        shared = list(compress(outs, invert(out_mapped)))
        return list(compress(outs, out_mapped)), shared

    own, shared = shard.on_members(call, args, mapped)
    return merge(out_mapped, shared, own)
