"""Keep devices that finish early where Ctrl-C can reach them.

A kernel stops only if all devices do: one that had gone on would wait for it in the
next collective, or hand out its part of a result that is not whole.
"""

import jax

from shardwise._compiler import cpu
from shardwise._jaxpr.nesting import primitives

from ..plan.steps import Control, Region, Step
from .attendance import Attendance, State
from .stretches import Stretch


def _may_lag(step: Step, loops: set[str]) -> bool:
    """Whether one device may be in a kernel here for much longer than another."""
    if isinstance(step, Region):
        return step.reason is None and bool(loops & primitives(step.jaxpr.jaxpr))
    if isinstance(step, Stretch):
        inner = step.plan.steps
        return step.tiling.threads > 1 or any(_may_lag(s, loops) for s in inner)
    if isinstance(step, Control) and not step.together:
        inner = [s for plan in step.plans for s in plan.walk() if isinstance(s, Region)]
        is_loop = step.eqn.primitive.name in loops
        return any(_may_lag(s, loops) or (is_loop and not s.reason) for s in inner)
    return False


def gathered(step: Step, here: Attendance, state: State) -> State:
    """The `state` after `step`, which devices may first have to wait for."""
    shard = here.shard
    if shard.devices == 1 or not here.together:
        return state
    # Counted loops take equally long on devices that have equally many members.
    loops = {"while", "scan"} if shard.size % shard.devices else {"while"}
    if not _may_lag(step, loops):
        return state
    leaves, tree = jax.tree.flatten(state)
    return jax.tree.unflatten(tree, cpu.gather(leaves))
