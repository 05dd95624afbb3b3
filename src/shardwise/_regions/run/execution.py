"""Turn a plan into JAX code for the members of one device."""

import dataclasses
from collections.abc import Hashable, Sequence
from itertools import dropwhile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from shardwise import _compiler
from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.masks import Mask
from shardwise._jaxpr.nesting import constants_of, has_effects

from ..analysis.guards import holds_guard
from ..analysis.hazards import calls_host, may_hang
from ..analysis.variation import POOLS
from ..exchange import collectives
from ..exchange.shard import Shard
from ..job import Job, vmapped
from ..plan.steps import Check, Control, Exchange, Gathered, Plan, Region, Step
from ..verdicts import Sites
from . import control
from .control import State
from .faults import FaultLog
from .masking import only_if, with_stand_ins
from .regions import call_for_rows, run_region


def execute(job: Job, plan: Plan, shard: Shard, args: Sequence[Any]) -> list[Any]:
    """Run `plan` on `args`, whose mapped arrays hold this device's rows."""
    shard = dataclasses.replace(shard, lanes=plan.lanes)
    log = FaultLog(shard, job.sites or Sites())
    executor = _Executor(shard, log, job.axis, _failure_spreads(plan))
    outs, faults = executor.run(plan, args, None, job.out_mapped)
    # A shared value that passes a member's `error_if` leaves a kernel once for each.
    outs = [
        shard.first_member(x) if had and not wanted else x
        for x, had, wanted in zip(outs, plan.out_mapped, job.out_mapped)
    ]
    if faults is None and not plan.may_fault:
        return outs
    faults = log.blank(shard.rows) if faults is None else faults
    if job.record:
        return [*outs[:-1], log.failed(faults)]
    if job.sites:
        return [*outs[:-1], log.verdict(faults)]
    return log.raise_from_program(log.verdict(faults), outs)


def _needs_mask(region: Region) -> bool:
    """Whether it could hang, call the host or raise for a row that is not meant to."""
    return any(
        may_hang(eqn) or (region.reason and (calls_host(eqn) or holds_guard(eqn)))
        for eqn in region.jaxpr.eqns
    )


def _talks(step: Step) -> bool:
    if isinstance(step, Exchange):
        return step.eqns[0].primitive.name not in {*POOLS, "axis_index"}
    return isinstance(step, Gathered) or (isinstance(step, Control) and step.together)


def _failure_spreads(plan: Plan) -> bool:
    """Whether a failed member's part in a collective could do harm before the end."""
    return any(
        isinstance(step, Control | Gathered)
        or (isinstance(step, Region) and _needs_mask(step))
        or step.may_fault
        for step in dropwhile(lambda step: not _talks(step), plan.walk())
    )


@dataclasses.dataclass(frozen=True)
class _Executor:
    """Runs plans.

    Attributes:
        spreads: Whether to stop all members at a collective once one has failed.
        together: Whether every device reaches this point in step.
        steered: Whether collectives alone keep them so.
        rows: The members that reach this point, or None for all.
    """

    shard: Shard
    log: FaultLog
    axis: Hashable
    spreads: bool
    together: bool = True
    steered: bool = True
    rows: jax.Array | None = None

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
            if self.spreads and faults is not None and _talks(step):
                faults = self.log.stop_all(faults)
            outs, faults = _RULES[type(step)](self, step, operands, faults)
            env.update(zip(step.outvars, outs))
        outs = [read(atom) for atom in jaxpr.outvars]
        return self.shard.spread(outs, plan.out_mapped, want), faults

    def among(self, rows: jax.Array) -> "_Executor":
        return dataclasses.replace(self, rows=rows)

    def healthy(self, faults: Any) -> jax.Array:
        """Which rows are members that reach this point, and have not failed."""
        rows = self.shard.real() if self.rows is None else self.rows
        return rows if faults is None else rows & (faults[:, 0] == 0)

    def needed(self, faults: Any) -> jax.Array | None:
        """Whether this device has a use for the work here. None means always."""
        if self.rows is not None:
            return self.healthy(faults).any()
        if faults is None or not self.shard.size:
            return None
        # A device that holds only padding still returns the shared results.
        idle = ~self.shard.real().any() & (faults[0, 0] == 0)
        return self.healthy(faults).any() | idle

    def agreed(self, x: jax.Array, faults: Any) -> jax.Array:
        """A shared predicate, even on devices whose members have all failed."""
        if not self.together or (self.steered and faults is None):
            return x
        if (needed := self.needed(faults)) is not None:
            x = jnp.where(needed, x, jnp.zeros_like(x))
        return self.shard.maximum(x)

    def _once(self, step: Region, args: Sequence[Any], faults: Any) -> list[Any]:
        """Perform an effect on shared values once, rather than on each device."""
        shard, needed = self.shard, self.needed(faults)
        perform = lambda: run_jaxpr(step.jaxpr, *args)
        if shard.devices == 1 or not self.together:
            return only_if(needed, perform)
        # A device whose members have all failed may have skipped the operands' work.
        each = dataclasses.replace(shard, size=shard.devices)
        able = np.ones(shard.devices, bool)
        if needed is not None:
            able = each.all_members(self.healthy(faults).any()[None])
        first = jnp.argmax(able)
        outs = only_if(able.any() & (each.start() == first), perform)
        return [each.all_members(x[None])[first] for x in outs]

    def region(self, step: Region, args: Sequence[Any], faults: Any) -> State:
        needed = self.needed(faults) if _needs_mask(step) else None
        effects = step.reason is not None and has_effects(step.jaxpr)
        if step.for_each and (effects or needed is not None):
            return call_for_rows(step, args, self.healthy(faults)), faults
        if effects:
            return self._once(step, args, faults), faults

        def run() -> tuple[list[Any], list[jax.Array]]:
            operands = args
            if needed is not None and self.shard.size:
                operands = with_stand_ins(self.healthy(faults), args, step.mapped)
            return run_region(step, operands, self.shard, self.log)

        outs, tables = only_if(needed, run)
        for table in tables:
            faults = self.log.first(faults, table)
        return outs, faults

    def check(self, step: Check, args: Sequence[Any], faults: Any) -> State:
        args = self.shard.spread(args, step.mapped, (True, True))
        failing, detail = (
            args[0].astype(bool).astype(np.int32),
            args[1].astype(np.int32),
        )
        if step.mapped[0]:
            failing = self.shard.without_padding(failing, 0)
        columns = (x.max(tuple(range(1, x.ndim)), initial=0) for x in (failing, detail))
        found = _compiler.Faults(jnp.stack(list(columns), axis=1), (step.callback,))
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
        outs = zip(only_if(self.needed(faults), lambda: f(*args)), step.out_mapped)
        return [shard.own_rows(x) if m else x for x, m in outs], faults

    def control(self, step: Control, args: Sequence[Any], faults: Any) -> State:
        if faults is None and any(plan.may_fault for plan in step.plans):
            faults = self.log.blank(self.shard.rows)
        # An effect on shared values happens on one device, which tells the others.
        shares = self.together and not step.ragged and has_effects(step.eqn)
        inner = dataclasses.replace(
            self, together=step.together or shares, steered=step.together
        )
        return control.RULES[step.eqn.primitive.name](inner, step, args, faults)


_RULES: dict[type, Any] = {
    Region: _Executor.region,
    Check: _Executor.check,
    Exchange: _Executor.exchange,
    Gathered: _Executor.gathered,
    Control: _Executor.control,
}
