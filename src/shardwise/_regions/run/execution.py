"""Turn a plan into JAX code for the members of one device."""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import dropwhile
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

from shardwise import _compiler
from shardwise._jaxpr.collectives import COLLECTIVES
from shardwise._jaxpr.masks import Mask
from shardwise._jaxpr.nesting import constants_of, has_effects
from shardwise._jaxpr.types import Atom, AxisName, aval_of

from ..analysis.callbacks import calls_host
from ..analysis.guards import holds_guard
from ..analysis.hazards import may_hang
from ..analysis.pools import POOLS
from ..exchange import collectives
from ..exchange.shard import Shard
from ..job import MapJob, vmapped
from ..plan.backends import plan_for
from ..plan.steps import Check, Control, Exchange, Gathered, Plan, Region, Relay, Step
from ..verdicts import Sites
from . import control
from .attendance import Attendance, State
from .blocks import in_blocks
from .catching import catching
from .effects import call_for_rows, call_once, first_turn
from .faults import FaultLog, Table, no_faults
from .gathering import gathered
from .hosted import Host
from .lapack import without_waiting
from .masking import only_if, with_stand_ins
from .metering import metered
from .regions import run_region
from .stretches import Stretch, stretched


def execute(
    job: MapJob, plan: Plan, shard: Shard, args: Sequence[Array]
) -> list[Array]:
    """Run `plan` on `args`, whose mapped arrays hold this device's rows."""
    if job.meter and plan.cpu:
        bare = job._replace(meter=None)
        return list(
            metered(job.meter, lambda *xs: execute(bare, plan, shard, xs), *args)
        )
    shard = dataclasses.replace(shard, lanes=plan.lanes)
    if shard.partitioned and plan.calls_host:  # Each device might run the same rows.
        plan = plan_for(job, "cpu", effects=False)
    log = FaultLog(shard, job.sites or Sites())
    relayed = job.record and job.sites
    # A run finds the member itself: a callback's error may be that of a whole batch.
    if relayed or (shard.devices > 1 and not job.record):
        plan = catching(plan, log.sites, execute)
    host = Host() if plan.calls_host else None
    executor = _Executor(log, job.axis, _failure_spreads(plan), host)
    here = Attendance(shard, first_turn(plan, shard.rows))
    outs, faults = executor.run(plan, args, here, job.out_mapped)
    # A shared value that passes a member's `error_if` leaves a kernel once for each.
    outs = [
        shard.first_member(x) if had and not wanted else x
        for x, had, wanted in zip(outs, plan.out_mapped, job.out_mapped)
    ]
    if not plan.may_fault and (faults is None or here.faults is not None):
        return outs
    faults = no_faults(shard.rows) if faults is None else faults
    if relayed:  # A member that vmap has been applied to returns several rows.
        rows = jnp.expand_dims(faults, range(1, outs[-1].ndim - 1))
        return [*outs[:-1], jnp.broadcast_to(rows, outs[-1].shape)]
    if job.record:
        if host:
            outs = log.raise_from_program(log.verdict(log.blameless(faults)), outs)
        return [*outs[:-1], log.failed(faults)]
    if job.sites:
        return [*outs[:-1], log.verdict(faults)]
    return log.raise_from_program(log.verdict(faults), outs)


def _needs_mask(region: Region) -> bool:
    """Whether it could hang, call the host or raise for a row that is not meant to."""
    return region.catches or any(
        may_hang(eqn) or (region.reason and (calls_host(eqn) or holds_guard(eqn)))
        for eqn in region.jaxpr.eqns
    )


def _meets(step: Step) -> bool:
    """Whether one member's values reach the others here."""
    if isinstance(step, Exchange):
        return step.name in COLLECTIVES
    return isinstance(step, Gathered) or (isinstance(step, Control) and step.together)


def _failure_spreads(plan: Plan) -> bool:
    """Whether a failed member's part in a collective could do harm before the end."""
    return any(
        isinstance(step, Control | Gathered)
        or (isinstance(step, Region) and _needs_mask(step))
        or step.may_fault
        for step in dropwhile(lambda step: not _meets(step), plan.walk())
    )


@dataclasses.dataclass(frozen=True)
class _Executor:
    """Runs plans, with a method for each kind of step.

    `spreads` says to stop all members at a collective once one has failed. That costs
    a message of its own, so most plans leave it to the end.
    """

    log: FaultLog
    axis: AxisName
    spreads: bool
    host: Host | None

    def run(
        self, plan: Plan, args: Sequence[Array], here: Attendance, want: Mask
    ) -> State:
        """Run `plan`, and give a member axis to the results that `want` one."""
        jaxpr = plan.jaxpr.jaxpr
        values = constants_of(plan.jaxpr) | dict(zip(jaxpr.invars, args))

        def read(atom: Atom) -> Array:
            if isinstance(atom, Literal):
                return jnp.asarray(atom.val, aval_of(atom).dtype)
            return cast(Array, values[atom])

        for step in stretched(plan, here.shard):
            operands = list(map(read, step.invars))
            if self.spreads and here.faults is not None and _meets(step):
                here = here.after(self.log.stop_all(here.faults))
            outs, faults = _RULES[type(step)](self, step, operands, here)
            outs, faults = gathered(step, here, (outs, faults))
            values.update(zip(step.outvars, outs))
            here = here.after(faults)
        outs = list(map(read, jaxpr.outvars))
        return here.shard.spread(outs, plan.out_mapped, want), here.faults

    def region(self, step: Region, args: Sequence[Array], here: Attendance) -> State:
        shard, faults = here.shard, here.faults
        needed = here.needed() if _needs_mask(step) else None
        effects = step.reason is not None and has_effects(step.jaxpr)
        # A pure callback that every member reaches is left to its `vmap_method`.
        if step.for_each and (effects or needed is not None):
            return call_for_rows(step, args, here)
        if effects:
            return call_once(step, args, here)

        def run() -> tuple[list[Array], list[Table]]:
            operands = args
            if needed is not None and shard.size:
                operands = with_stand_ins(here.healthy(), args, step.mapped)
            return run_region(step, operands, shard, self.log)

        if self.host and step.calls_host:
            outs, tables = self.host.run(step, args, here, self.log)
        else:
            outs, tables = only_if(needed, run)
        for table in tables:
            faults = self.log.first(faults, table)
        return outs, faults

    def check(self, step: Check, args: Sequence[Array], here: Attendance) -> State:
        failing, detail = here.shard.spread(args, step.mapped, (True, True))
        failing, detail = failing.astype(bool).astype(np.int32), detail.astype(np.int32)
        if step.mapped[0]:
            failing = here.shard.without_padding(failing, 0)
        # A member's own predicate may be an array, of which any entry fails it.
        failing = failing.max(tuple(range(1, failing.ndim)), initial=0)
        least = np.iinfo(np.int32).min  # A callback's detail may be negative.
        columns = [failing, detail.max(tuple(range(1, detail.ndim)), initial=least)]
        found = _compiler.Faults(jnp.stack(columns, axis=1), (step.callback,))
        return [], self.log.first(here.faults, self.log.entries(found))

    def relay(self, step: Relay, args: Sequence[Array], here: Attendance) -> State:
        (tables,) = here.shard.spread(args, step.mapped, (True,))
        first = jnp.argmax(tables[..., :1] > 0, axis=1, keepdims=True)
        rows = jnp.take_along_axis(tables, first, axis=1)[:, 0]
        return [], self.log.first(here.faults, rows)

    def exchange(
        self, step: Exchange, args: Sequence[Array], here: Attendance
    ) -> State:
        shard, name, eqn = here.shard, step.name, step.eqns[0]
        if name in POOLS and not step.mapped[0]:
            return [eqn.primitive.bind(*args)], here.faults
        args = shard.spread(args, step.mapped, (True,) * len(args))
        if name == "psum":
            outs = collectives.psum(shard, args)
        elif name in POOLS:
            outs = [
                collectives.pool(shard, name, args[0], here.healthy(), here.together)
            ]
        else:
            outs = [collectives.RULES[name](shard, *args, **eqn.params)]
        return outs, here.faults

    def gathered(
        self, step: Gathered, args: Sequence[Array], here: Attendance
    ) -> State:
        shard = here.shard
        args = [shard.all_members(x) if m else x for x, m in zip(args, step.mapped)]
        f = vmapped(step.jaxpr, step.mapped, step.out_mapped, shard.size, self.axis)
        f = without_waiting(f, step.jaxpr)
        outs = zip(only_if(here.needed(), lambda: f(*args)), step.out_mapped)
        return [shard.own_rows(x) if m else x for x, m in outs], here.faults

    def stretch(self, step: Stretch, args: Sequence[Array], here: Attendance) -> State:
        if here.faults is None and step.plan.may_fault:
            here = here.after(no_faults(here.shard.rows))

        def run(args: Sequence[Array], here: Attendance) -> State:
            inner = dataclasses.replace(self, log=FaultLog(here.shard, self.log.sites))
            return inner.run(step.plan, args, here, step.out_mapped)

        return in_blocks(run, step, args, here)

    def control(self, step: Control, args: Sequence[Array], here: Attendance) -> State:
        # A loop's carry, like a branch's results, cannot turn from None into a table.
        if here.faults is None and any(plan.may_fault for plan in step.plans):
            here = here.after(no_faults(here.shard.rows))
        # An effect on shared values happens on one device, which tells the others.
        shares = here.together and not step.ragged and has_effects(step.eqn)
        here = here._replace(together=step.together or shares, steered=step.together)
        return control.RULES[step.eqn.primitive.name](self.run, step, args, here)


_RULES: dict[type[Step], Callable[..., State]] = {
    Region: _Executor.region,
    Check: _Executor.check,
    Relay: _Executor.relay,
    Exchange: _Executor.exchange,
    Gathered: _Executor.gathered,
    Control: _Executor.control,
    Stretch: _Executor.stretch,
}
