"""Loops and branches that XLA drives, because they hold a barrier.

With a per-member predicate, every member goes through the plain work, and a select
keeps the results of those that should have. The runner is told which those are, for
the sake of loops and callbacks.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from shardwise._compat import scan_counts
from shardwise._jaxpr.masks import Mask

from ..exchange.shard import Shard, select_rows
from ..plan.steps import Control, Plan

# Values, and the table of faults so far (None if no member can have failed).
State = tuple[list[Any], Any]
_T = TypeVar("_T")


class Runner(Protocol):
    @property
    def shard(self) -> Shard: ...

    def run(
        self, plan: Plan, args: Sequence[Any], faults: Any, want: Mask
    ) -> State: ...

    def among(self, rows: jax.Array) -> "Runner": ...

    def healthy(self, faults: Any) -> jax.Array: ...

    def needed(self, faults: Any) -> jax.Array | None: ...

    def agreed(self, x: jax.Array, faults: Any) -> jax.Array: ...


def _keep(mask: jax.Array, new: _T, old: _T) -> _T:
    return jax.tree.map(lambda a, b: select_rows(mask, a, b), new, old)


def _swap_leading(values: Sequence[Any], mapped: Mask) -> list[Any]:
    return [jnp.swapaxes(x, 0, 1) if bit else x for x, bit in zip(values, mapped)]


def _scan(runner: Runner, step: Control, args: Sequence[Any], faults: Any) -> State:
    (body,), params = step.plans, step.eqn.params
    start, count = scan_counts(step.eqn.params)
    end = start + count
    args = runner.shard.spread(args, step.mapped, body.mapped)

    def iterate(state: State, xs: list[Any]) -> tuple[State, list[Any]]:
        inputs = [*args[:start], *state[0], *xs]
        outs, faults = runner.run(body, inputs, state[1], step.out_mapped)
        return (outs[:count], faults), outs[count:]

    (carry, faults), ys = lax.scan(
        iterate,
        (args[start:end], faults),
        _swap_leading(args[end:], body.mapped[end:]),
        length=params["length"],
        reverse=params["reverse"],
    )
    return [*carry, *_swap_leading(ys, step.out_mapped[count:])], faults


def _while(runner: Runner, step: Control, args: Sequence[Any], faults: Any) -> State:
    test, body = step.plans
    test_end = step.eqn.params["cond_nconsts"]
    body_end = test_end + step.eqn.params["body_nconsts"]

    def tested(runner: Runner, state: State) -> tuple[jax.Array, State]:
        carry, faults = state
        inputs = [*args[:test_end], *carry]
        (go,), faults = runner.run(test, inputs, faults, test.out_mapped)
        # A member that has failed, or is not here, may never meet its condition.
        if step.ragged:
            return go & runner.healthy(faults), (carry, faults)
        if (needed := runner.needed(faults)) is not None:
            go &= needed
        return runner.agreed(go, faults), (carry, faults)

    def iterate(loop: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        go, old = loop
        inner = runner.among(go) if step.ragged else runner
        inputs = [*args[test_end:body_end], *old[0]]
        new = inner.run(body, inputs, old[1], step.out_mapped)
        if not step.ragged:
            return tested(inner, new)
        again, (carry, faults) = tested(inner, _keep(go, new, old))
        return again, (carry, _keep(go, faults, old[1]))

    carry = runner.shard.spread(
        args[body_end:], step.mapped[body_end:], step.out_mapped
    )
    start = tested(runner, (carry, faults))
    return lax.while_loop(lambda loop: loop[0].any(), iterate, start)[1]


def _cond(runner: Runner, step: Control, args: Sequence[Any], faults: Any) -> State:
    index, *operands = args

    def run(plan: Plan, runner: Runner = runner) -> State:
        return runner.run(plan, operands, faults, step.out_mapped)

    if not step.ragged:
        branches = [partial(run, plan) for plan in step.plans]
        return lax.switch(runner.agreed(index, faults), branches)

    def add(plan: Plan, rows: jax.Array, state: State) -> State:
        return _keep(rows, run(plan, runner.among(rows)), state)

    index, here = jnp.clip(index, 0, len(step.plans) - 1), runner.healthy(faults)
    state = run(step.plans[0], runner.among(here & (index == 0)))
    state = state[0], _keep(here & (index == 0), state[1], faults)
    for case, plan in enumerate(step.plans[1:], start=1):
        rows = here & (index == case)
        state = lax.cond(rows.any(), partial(add, plan, rows), lambda s: s, state)
    return state


RULES = {"scan": _scan, "while": _while, "cond": _cond}
