"""Call the host from XLA as often as the members would alone, and no more."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.types import avals_of

from ..analysis.callbacks import takes_batches
from ..job import vmapped
from ..plan.steps import Region
from .attendance import Attendance
from .masking import only_if

# Each size of batch is this many times the next, which bounds both calls and code.
_RATIO = 4
# How many of the chosen rows are done, and the results so far.
_Progress = tuple[Array, list[Array]]


def call_once(region: Region, args: Sequence[Array], here: Attendance) -> list[Array]:
    """Perform an effect on shared values once, rather than on each device."""
    shard, needed = here.shard, here.needed()
    perform = lambda: run_jaxpr(region.jaxpr, *args)
    if shard.devices == 1 or not here.together:
        return only_if(needed, perform)
    # A device whose members have all failed may have skipped the operands' work.
    first, each = here.first_device(), dataclasses.replace(shard, size=shard.devices)
    outs = only_if(here.is_on(first), perform)
    return [each.all_members(x[None])[first] for x in outs]


def call_for_rows(region: Region, args: Sequence[Array], rows: Array) -> list[Array]:
    """Run a region that calls the host, once for each of `rows`, in order."""
    (eqn,) = region.jaxpr.eqns
    jaxpr, mapped, batches = region.jaxpr, region.mapped, takes_batches(eqn)
    outs = [jnp.zeros((len(rows), *a.shape), a.dtype) for a in avals_of(region.outvars)]
    if not len(rows):
        return outs
    (order,) = jnp.nonzero(rows, size=len(rows))
    count = rows.sum(dtype=np.int32)

    def call(size: int, progress: _Progress) -> _Progress:
        done, outs = progress
        # A slice of all rows would not depend on `done`, and XLA would then move a
        # pure callback out of the loop.
        at = order[done + np.arange(size, dtype=np.int32)]
        batch = [x[at] if bit else x for x, bit in zip(args, mapped)]
        if batches:
            results = vmapped(jaxpr, mapped, region.out_mapped, size)(*batch)
        else:
            own = (x[0] if bit else x for x, bit in zip(batch, mapped))
            results = [lax.broadcast(x, (1,)) for x in run_jaxpr(jaxpr, *own)]
        return done + size, [x.at[at].set(new) for x, new in zip(outs, results)]

    def fits(size: int, progress: _Progress) -> Array:
        return progress[0] + size <= count

    # Shapes are static, so a few falling sizes have to make up the count.
    sizes = [len(rows) if batches else 1]
    while sizes[-1] > 1:
        sizes.append(-(-sizes[-1] // _RATIO))
    progress = jnp.zeros((), np.int32), outs
    for size in sizes:
        progress = lax.while_loop(partial(fits, size), partial(call, size), progress)
    return progress[1]
