"""Loops and branches that XLA drives, because they hold a barrier.

With a per-member predicate, every member goes through the plain work, and a select
keeps the results of those that should have. The attendance says which those are, for
the sake of loops and callbacks.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from shardwise._jaxpr.control import view_cond, view_scan, view_while
from shardwise._jaxpr.masks import Mask

from ..exchange.shard import select_rows
from ..plan.steps import Control, Plan
from .attendance import Attendance, State

_T = TypeVar("_T")
# Runs a plan, and gives a member axis to the results that the mask wants one for.
Run = Callable[[Plan, Sequence[Array], Attendance, Mask], State]


def _keep(mask: Array, new: _T, old: _T) -> _T:
    return jax.tree.map(lambda a, b: select_rows(mask, a, b), new, old)


def _swap_leading(values: Sequence[Array], mapped: Sequence[bool]) -> list[Array]:
    """Members lead every array, but a scan needs its own axis there."""
    return [jnp.swapaxes(x, 0, 1) if bit else x for x, bit in zip(values, mapped)]


def _scan(run: Run, step: Control, args: Sequence[Array], here: Attendance) -> State:
    (body,), params = step.plans, step.eqn.params
    loop = view_scan(params, here.shard.spread(args, step.mapped, body.mapped))
    count = len(loop.carry)

    def iterate(state: State, xs: list[Array]) -> tuple[State, list[Array]]:
        inputs = [*loop.consts, *state[0], *xs]
        outs, faults = run(body, inputs, here.after(state[1]), step.out_mapped)
        return (outs[:count], faults), outs[count:]

    xs = _swap_leading(loop.xs, view_scan(params, body.mapped).xs)
    (carry, faults), ys = lax.scan(
        iterate, (loop.carry, here.faults), xs, loop.length, loop.reverse
    )
    return [*carry, *_swap_leading(ys, step.out_mapped[count:])], faults


def _while(run: Run, step: Control, args: Sequence[Array], here: Attendance) -> State:
    (test, body), loop = step.plans, view_while(step.eqn.params, args)

    def tested(here: Attendance, state: State) -> tuple[Array, State]:
        carry, faults = state
        inputs = [*loop.test_consts, *carry]
        (go,), faults = run(test, inputs, here.after(faults), test.out_mapped)
        here = here.after(faults)
        # A member that has failed, or is not here, may never meet its condition.
        if step.ragged:
            return go & here.healthy(), (carry, faults)
        if (needed := here.needed()) is not None:
            go &= needed
        return here.agreed(go), (carry, faults)

    # The test is in the body, because its faults have to be carried too.
    def iterate(trip: tuple[Array, State]) -> tuple[Array, State]:
        go, old = trip
        inner = (here.among(go) if step.ragged else here).after(old[1])
        new = run(body, [*loop.body_consts, *old[0]], inner, step.out_mapped)
        if not step.ragged:
            return tested(inner, new)
        again, (carry, faults) = tested(inner, _keep(go, new, old))
        return again, (carry, _keep(go, faults, old[1]))

    mapped = view_while(step.eqn.params, step.mapped).carry
    carry = here.shard.spread(loop.carry, mapped, step.out_mapped)
    start = tested(here, (carry, here.faults))
    return lax.while_loop(lambda trip: trip[0].any(), iterate, start)[1]


def _cond(run: Run, step: Control, args: Sequence[Array], here: Attendance) -> State:
    _, _, index, operands = view_cond(step.eqn.params, args)

    def take(plan: Plan, here: Attendance) -> State:
        return run(plan, operands, here, step.out_mapped)

    if not step.ragged:
        branches = [partial(take, plan, here) for plan in step.plans]
        return lax.switch(here.agreed(index), branches)

    def add(plan: Plan, rows: Array, state: State) -> State:
        return _keep(rows, take(plan, here.among(rows)), state)

    index, healthy = jnp.clip(index, 0, len(step.plans) - 1), here.healthy()
    # The first branch always runs, to give the others something to select from.
    outs, faults = take(step.plans[0], here.among(healthy & (index == 0)))
    state = outs, _keep(healthy & (index == 0), faults, here.faults)
    for case, plan in enumerate(step.plans[1:], start=1):
        rows = healthy & (index == case)
        state = lax.cond(rows.any(), partial(add, plan, rows), lambda s: s, state)
    return state


RULES = {"scan": _scan, "while": _while, "cond": _cond}
