"""Loops and branches that XLA drives, because they hold a barrier.

They run as vmap runs them: with a per-member predicate, every member goes through
the work, and a select keeps the results of those that should have.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from .._compat import scan_counts
from .jaxprs import Mask
from .shard import Shard, select_rows
from .steps import Control, Plan

# Values, and the table of faults so far (None if no member can fail).
State = tuple[list[Any], Any]


class Runner(Protocol):
    @property
    def shard(self) -> Shard: ...

    def run(
        self, plan: Plan, args: Sequence[Any], faults: Any, want: Mask
    ) -> State: ...

    def healthy(self, faults: Any) -> jax.Array: ...

    def may_continue(self, faults: Any) -> Any: ...


def _keep(mask: jax.Array, new: State, old: State) -> State:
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
    ragged = test.out_mapped[0]

    def tested(state: State) -> tuple[jax.Array, State]:
        carry, faults = state
        inputs = [*args[:test_end], *carry]
        (go,), faults = runner.run(test, inputs, faults, test.out_mapped)
        # A member that has failed may never meet its condition.
        go &= runner.healthy(faults) if ragged else runner.may_continue(faults)
        return go, (carry, faults)

    def iterate(loop: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        go, old = loop
        inputs = [*args[test_end:body_end], *old[0]]
        new = runner.run(body, inputs, old[1], step.out_mapped)
        if not ragged:
            return tested(new)
        again, new = tested(_keep(go, new, old))
        return go & again, _keep(go, new, old)

    carry = runner.shard.spread(
        args[body_end:], step.mapped[body_end:], step.out_mapped
    )
    return lax.while_loop(lambda loop: loop[0].any(), iterate, tested((carry, faults)))[
        1
    ]


def _cond(runner: Runner, step: Control, args: Sequence[Any], faults: Any) -> State:
    index, *operands = args

    def branch(plan: Plan) -> Callable[[], State]:
        return lambda: runner.run(plan, operands, faults, step.out_mapped)

    if not step.mapped[0]:
        return lax.switch(index, [branch(plan) for plan in step.plans])
    state = branch(step.plans[0])()
    for case, plan in enumerate(step.plans[1:], start=1):
        state = _keep(index >= case, branch(plan)(), state)
    return state


RULES = {"scan": _scan, "while": _while, "cond": _cond}
