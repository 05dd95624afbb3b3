"""Turn a plan into JAX code for the members of one device."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from .. import _lanes
from . import collectives, control
from .control import State
from .faults import FaultLog, Sites
from .jaxprs import Mask, constants_of
from .layout import Layout
from .regions import run_region, vmapped
from .shard import Shard
from .steps import Check, Control, Exchange, Gathered, Plan, Region, Step
from .variation import POOLS


def execute(plan: Plan, layout: Layout, shard: Shard, args: Sequence[Any]) -> list[Any]:
    """Run `plan` on `args`, whose mapped arrays hold this device's rows."""
    log = FaultLog(shard, layout.sites or Sites())
    fallible = may_fault(plan)
    faults = log.blank(shard.rows) if fallible else None
    executor = _Executor(shard, log, layout.axis, layout.record)
    outs, faults = executor.run(plan, args, faults, layout.out_mapped)
    # A shared value that passes a member's `error_if` leaves a kernel once for each.
    outs = [
        shard.first_member(x) if had and not wanted else x
        for x, had, wanted in zip(outs, plan.out_mapped, layout.out_mapped)
    ]
    if faults is None:
        return outs
    if layout.record:
        return [*outs[:-1], log.failed(faults)]
    if layout.sites:
        return [*outs[:-1], log.verdict(faults)]
    log.raise_from_program(log.verdict(faults))
    return outs


def may_fault(plan: Plan) -> bool:
    """Whether a member can reach an `equinox.error_if` that we record."""
    return any(map(_may_fault, plan.walk()))


def _may_fault(step: Step) -> bool:
    if isinstance(step, Region) and step.reason is None:
        return _lanes.may_fail(step.jaxpr)
    return isinstance(step, Check)


@dataclasses.dataclass(frozen=True)
class _Executor:
    """Runs plans. `together` says that every device reaches this point in step."""

    shard: Shard
    log: FaultLog
    axis: Hashable
    record: bool
    together: bool = True

    def run(self, plan: Plan, args: Sequence[Any], faults: Any, want: Mask) -> State:
        """Run `plan`, and give a member axis to the results that `want` one."""
        jaxpr = plan.jaxpr.jaxpr
        env = constants_of(plan.jaxpr) | dict(zip(jaxpr.invars, args))

        def read(atom: Any) -> Any:
            if isinstance(atom, Literal):
                return jnp.asarray(atom.val, atom.aval.dtype)  # pyright: ignore
            return env[atom]

        for step in plan.steps:
            operands = [read(atom) for atom in step.invars]
            outs, faults = _RULES[type(step)](self, step, operands, faults)
            env.update(zip(step.outvars, outs))
        outs = [read(atom) for atom in jaxpr.outvars]
        return self.shard.spread(outs, plan.out_mapped, want), faults

    def healthy(self, faults: Any) -> jax.Array:
        """Which rows are members that have not failed."""
        real = self.shard.real()
        return real if faults is None else real & ~self.log.failed(faults)

    def may_continue(self, faults: Any) -> Any:
        """Whether a loop that all members share is worth another iteration."""
        if faults is None or self.record:
            return True
        failed = self.log.failed(faults).any()
        return ~(self.shard.maximum(failed) if self.together else failed)

    def region(self, step: Region, args: Sequence[Any], faults: Any) -> State:
        outs, tables = run_region(step, args, self.shard, self.log)
        for table in tables:
            faults = self.log.first(faults, table)
        return outs, faults

    def check(self, step: Check, args: Sequence[Any], faults: Any) -> State:
        args = self.shard.spread(args, step.mapped, (True, True))
        failing, detail = (
            args[0].astype(bool).astype(np.int32),
            args[1].astype(np.int32),
        )
        columns = (x.max(tuple(range(1, x.ndim)), initial=0) for x in (failing, detail))
        found = _lanes.Faults(jnp.stack(list(columns), axis=1), (step.callback,))
        return [], self.log.first(faults, self.log.entries(found.codes, found.message))

    def exchange(self, step: Exchange, args: Sequence[Any], faults: Any) -> State:
        shard, eqn = self.shard, step.eqns[0]
        name = eqn.primitive.name
        if name in POOLS and not step.mapped[0]:
            return [eqn.primitive.bind(*args)], faults
        args = shard.spread(args, step.mapped, (True,) * len(args))
        if name == "psum":
            return collectives.psum(shard, args), faults
        if name in POOLS:
            counted = self.healthy(faults)
            return [
                collectives.pool(shard, name, args[0], counted, self.together)
            ], faults
        return [collectives.RULES[name](shard, *args, **eqn.params)], faults

    def gathered(self, step: Gathered, args: Sequence[Any], faults: Any) -> State:
        shard = self.shard
        args = [shard.all_members(x) if m else x for x, m in zip(args, step.mapped)]
        f = vmapped(step.jaxpr, step.mapped, step.out_mapped, shard.size, self.axis)
        outs = zip(f(*args), step.out_mapped)
        return [shard.own_rows(x) if m else x for x, m in outs], faults

    def control(self, step: Control, args: Sequence[Any], faults: Any) -> State:
        inner = dataclasses.replace(self, together=step.together)
        return control.RULES[step.eqn.primitive.name](inner, step, args, faults)


_RULES: dict[type, Any] = {
    Region: _Executor.region,
    Check: _Executor.check,
    Exchange: _Executor.exchange,
    Gathered: _Executor.gathered,
    Control: _Executor.control,
}
