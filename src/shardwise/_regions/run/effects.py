"""Call the host from XLA as often as the members would alone, and no more."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.nesting import has_effects
from shardwise._jaxpr.types import avals_of

from ..analysis.callbacks import takes_batches
from ..job import vmapped
from ..plan.steps import Plan, Region
from .attendance import Attendance, State
from .faults import Table, no_faults
from .masking import only_if

# Each size of batch is this many times the next, which bounds both calls and code.
_RATIO = 4
# How many of the chosen rows are done, and the results so far.
_Progress = tuple[Array, list[Array]]


def first_turn(plan: Plan, rows: int) -> Table | None:
    """A table to start with, if XLA makes a call that must keep its place."""
    steps = [x for x in plan.walk() if isinstance(x, Region) and has_effects(x.jaxpr)]
    if len(steps) < 2 or not any(step.reason for step in steps):
        return None
    # If XLA knew the table, it would know each count in `_after` too.
    return lax.optimization_barrier(no_faults(rows))


def _after(count: Array, faults: Table | None) -> Table | None:
    """The same table, but only once `count` calls have been made.

    XLA orders unordered calls by their operands alone, and every later one reads this.
    """
    return None if faults is None else jnp.where(count < 0, 0, faults)


def call_once(region: Region, args: Sequence[Array], here: Attendance) -> State:
    """Perform an effect on shared values once, rather than on each device."""
    shard, needed = here.shard, here.needed()
    perform = lambda: (jnp.int32(1), run_jaxpr(region.jaxpr, *args))
    if shard.devices == 1 or not here.together:
        count, outs = only_if(needed, perform)
        return outs, _after(count, here.faults)
    # A device whose members have all failed may have skipped the operands' work.
    first, each = here.first_device(), dataclasses.replace(shard, size=shard.devices)
    count, outs = only_if(here.is_on(first), perform)
    return [each.all_members(x[None])[first] for x in outs], _after(count, here.faults)


def call_for_rows(region: Region, args: Sequence[Array], here: Attendance) -> State:
    """Run a region that calls the host, once for each member `here`, in order."""
    (eqn,), rows = region.jaxpr.eqns, here.healthy()
    jaxpr, mapped, batches = region.jaxpr, region.mapped, takes_batches(eqn)
    outs = [jnp.zeros((len(rows), *a.shape), a.dtype) for a in avals_of(region.outvars)]
    if not len(rows):
        return outs, here.faults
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
    return progress[1], _after(progress[0], here.faults)
