"""Keep devices that finish early where Ctrl-C can reach them.

A kernel stops only if all devices do: one that had gone on would wait for it in the
next collective, or hand out its part of a result that is not whole.
"""

import jax

from shardwise._compiler import cpu

from ..analysis.hazards import may_hang
from ..plan.steps import Control, Region, Step
from .attendance import Attendance, State
from .metering import whole_time
from .stretches import Stretch

# Nanoseconds, if members took turns. Devices do not drift far apart in less.
_LONG = 10_000_000


def _may_lag(step: Step, rows: int) -> bool:
    """Whether one device may be in kernels here for much longer than another."""
    if isinstance(step, Stretch):
        inner = step.plan.steps
        return step.tiling.threads > 1 or any(_may_lag(s, rows) for s in inner)
    if isinstance(step, Region) and step.reason is None:
        eqns = step.jaxpr.eqns
    elif isinstance(step, Control) and not step.together:
        inner = (s for plan in step.plans for s in plan.walk())
        has_kernel = any(isinstance(s, Region) and s.reason is None for s in inner)
        eqns = [step.eqn] if has_kernel else []
    else:
        return False
    return any(map(may_hang, eqns)) or rows * sum(map(whole_time, eqns)) > _LONG


def gathered(step: Step, here: Attendance, state: State) -> State:
    """The `state` after `step`, which devices may first have to wait for."""
    shard = here.shard
    if shard.devices == 1 or not (here.together and _may_lag(step, shard.rows)):
        return state
    leaves, tree = jax.tree.flatten(state)
    return jax.tree.unflatten(tree, cpu.gather(leaves))
