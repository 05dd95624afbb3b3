"""Cut a member into regions, at its collectives and at what lanes cannot run."""

from collections.abc import Sequence
from itertools import compress

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from shardwise import _compiler
from shardwise._compat import weakref_lru_cache
from shardwise._jaxpr.editing import build, prune
from shardwise._jaxpr.masks import Mask, invert, mask_of
from shardwise._jaxpr.nesting import (
    constants_of,
    has_effects,
    primitives_in,
    variables,
    walk,
)
from shardwise._jaxpr.sources import source_line

from ..analysis.callbacks import callbacks_for_all, calls_host
from ..analysis.guards import holds_guard
from ..analysis.pools import POOLS
from ..analysis.variation import (
    Given,
    Variation,
    bodies_of,
    collectives_in,
    meetings_in,
)
from ..exchange.collectives import has_rule
from ..job import job_of
from .barriers import Policy, find_barriers, is_barrier, obstacle, opens
from .calls import flattened
from .checks import expose_guards, fault_p
from .scheduling import Schedule
from .steps import Check, Control, Exchange, Gathered, Plan, Reason, Region, Step


class RaggedCollectiveError(ValueError):
    """A collective lies under a predicate that differs between members."""


@weakref_lru_cache
def make_plan(
    closed: ClosedJaxpr, mapped: Mask, policy: Policy, wanted: Mask = ()
) -> Plan:
    """Plan `closed` for members that differ in the `mapped` inputs.

    The `wanted` results are going to get a member axis, even if they are shared.
    """

    def in_the_way(eqn: JaxprEqn) -> bool:
        pools = not POOLS.isdisjoint(primitives_in(eqn))
        return is_barrier(eqn, policy) or pools or holds_guard(eqn)

    flat = flattened(_compiler.mark_free_signs(closed), in_the_way)
    flat = expose_guards(flat, lambda eqn: is_barrier(eqn, policy))
    return _Planner(flat, mapped, policy, wanted).plan()


def _reason(eqn: JaxprEqn, text: str, primitive: str, source: str | None) -> Reason:
    nests = any(job_of(e) and e.primitive.name == primitive for e in walk(eqn))
    return Reason(text, primitive, source, nests)


class _Planner:
    """Makes the steps of one jaxpr whose calls have been inlined."""

    def __init__(self, closed: ClosedJaxpr, mapped: Mask, policy: Policy, wanted: Mask):
        self.closed, self.mapped, self.policy = closed, mapped, policy
        self.as_vmap = Variation(policy.axis, pooled=True)
        self.varying = set(compress(closed.jaxpr.invars, mapped))
        barriers = find_barriers(closed, policy)
        self.schedule = Schedule(closed.jaxpr, barriers, policy.recompute)
        # A kernel may as well write these for each member, and save a shared kernel.
        results = closed.jaxpr.outvars
        unwanted = variables(compress(results, invert(wanted)))
        self.spread = {
            var
            for var in variables(compress(results, wanted))
            if self.schedule.readers[var] == 1 and var not in unwanted
        }
        # A region adds these up as it goes, so their rows are never all in memory.
        self.summands = {
            var
            for eqn in closed.eqns
            if eqn.primitive.name == "psum" and has_rule(eqn, policy.axis)
            for var in variables(eqn.invars)
        }

    def plan(self) -> Plan:
        steps: list[Step] = []
        for stage in sorted(self.schedule.stages):
            steps.extend(self._barriers(stage) if stage % 2 else self._work(stage))
        out_mapped = mask_of(self.closed.jaxpr.outvars, self.varying)
        lanes, cpu = not self.policy.xla, self.policy.cpu
        return Plan(self.closed, self.mapped, out_mapped, steps, lanes, cpu)

    def _work(self, stage: int) -> list[Step]:
        """The region of one even stage, if it has anything to do."""
        schedule = self.schedule
        invars, outvars = schedule.inputs(stage), schedule.outputs(stage)
        consts = constants_of(self.closed)
        whole = build(self.closed.jaxpr, consts, invars, schedule.work(stage), outvars)
        jaxpr, kept = prune(whole, (True,) * len(outvars))
        if not outvars and not has_effects(jaxpr):
            return []
        summed = tuple(v in self.summands and schedule.readers[v] == 1 for v in outvars)
        reason = Reason(self.policy.xla) if self.policy.xla else None
        invars = list(compress(invars, kept))
        return [self._region(jaxpr, invars, outvars, reason, summed)]

    def _region(
        self,
        jaxpr: ClosedJaxpr,
        invars: Sequence[Var],
        outvars: Sequence[Var],
        reason: Reason | None,
        summed: Mask,
        for_each: bool = False,
    ) -> Region:
        mapped = mask_of(invars, self.varying)
        out_mapped = Variation(self.policy.axis, pooled=bool(reason))(jaxpr, mapped)
        if for_each:  # Each call may give another answer, even to the same question.
            out_mapped = (True,) * len(outvars)
        elif reason is None and any(out_mapped):
            out_mapped = tuple(
                m or v in self.spread for m, v in zip(out_mapped, outvars)
            )
        self.varying.update(compress(outvars, out_mapped))
        summed = tuple(map(all, zip(summed, out_mapped)))
        return Region(
            invars, outvars, mapped, out_mapped, jaxpr, reason, summed, for_each
        )

    def _barriers(self, stage: int) -> list[Step]:
        """The steps of one odd stage. Neighbouring sums travel together."""
        steps: list[Step] = []
        sums: list[JaxprEqn] = []
        for eqn in self.schedule.stages[stage]:
            awaited = {var for waiting in sums for var in waiting.outvars}
            if not awaited.isdisjoint(variables(eqn.invars)):
                steps.append(self._exchange(sums))
                sums = []
            if not has_rule(eqn, self.policy.axis):
                steps.append(self._barrier(eqn))
            elif eqn.primitive.name == "psum":
                sums.append(eqn)
            else:
                steps.append(self._exchange([eqn]))
        return [*steps, self._exchange(sums)] if sums else steps

    def _exchange(self, eqns: list[JaxprEqn]) -> Exchange:
        invars = [atom for eqn in eqns for atom in eqn.invars]
        outvars = [var for eqn in eqns for var in eqn.outvars]
        mapped = mask_of(invars, self.varying)
        varies = self.as_vmap.of_equation(eqns[0], mapped)[0]
        self.varying.update(outvars if varies else ())
        return Exchange(invars, outvars, mapped, (varies,) * len(outvars), eqns)

    def _barrier(self, eqn: JaxprEqn) -> Step:
        if opens(eqn):
            return self._control(eqn)
        if eqn.primitive is fault_p:
            mapped = mask_of(eqn.invars, self.varying)
            return Check(eqn.invars, (), mapped, (), eqn.params["callback"])
        invars = variables(eqn.invars)
        jaxpr = build(self.closed.jaxpr, {}, invars, [eqn], eqn.outvars)
        if collectives_in(eqn, self.policy.axis):
            text = "its collective needs all members on each device"
            reason = _reason(eqn, text, eqn.primitive.name, source_line(eqn))
            mapped = mask_of(invars, self.varying)
            out_mapped = self.as_vmap(jaxpr, mapped)
            self.varying.update(compress(eqn.outvars, out_mapped))
            return Gathered(invars, eqn.outvars, mapped, out_mapped, jaxpr, reason)
        if self.policy.xla:
            reason = _reason(eqn, self.policy.xla, eqn.primitive.name, source_line(eqn))
        else:
            found = obstacle(eqn, self.policy)
            assert found is not None
            reason = _reason(eqn, found.reason, str(found.primitive), found.source)
        unsummed = (False,) * len(eqn.outvars)
        for_each = self._calls_for_each(eqn)
        return self._region(jaxpr, invars, eqn.outvars, reason, unsummed, for_each)

    def _calls_for_each(self, eqn: JaxprEqn) -> bool:
        """Whether `eqn` calls the host for each member, rather than once for all."""
        if any(mask_of(eqn.invars, self.varying)):
            return calls_host(eqn)
        if not (self.policy.ragged and has_effects(eqn)):
            return False
        return all(eqn is not other for other in callbacks_for_all(self.closed.jaxpr))

    def _control(self, eqn: JaxprEqn) -> Control:
        def plan(body: ClosedJaxpr, mapped: Mask, ragged: bool = False) -> Plan:
            # Only effects heed this, so other bodies reuse the plans that `flow` made.
            ragged = self.policy.ragged or (ragged and has_effects(eqn))
            return make_plan(body, mapped, self.policy._replace(ragged=ragged))

        # A kernel's results may vary where vmap's would not, so we ask the plans.
        flow = Given(lambda body, mapped: plan(body, mapped).out_mapped)
        name, mapped = eqn.primitive.name, mask_of(eqn.invars, self.varying)
        out_mapped = tuple(flow.equation(eqn, list(mapped), False))
        bodies, ragged = bodies_of(eqn, mapped, flow)
        plans = [plan(body, tuple(inputs), ragged) for body, inputs in bodies]
        meetings = meetings_in(eqn, self.policy.axis)
        if ragged and meetings:
            raise RaggedCollectiveError(
                f"`{meetings[0].primitive.name}` at {source_line(meetings[0])} needs "
                f"every member, but it is inside the `{name}` at {source_line(eqn)}, "
                "whose predicate differs between members.\nMove the collective out, or "
                "make the predicate shared, as `jax.lax.pmax(predicate, axis_name)` is."
            )
        self.varying.update(compress(eqn.outvars, out_mapped))
        ends = eqn.invars, eqn.outvars, mapped, out_mapped
        return Control(*ends, eqn, plans, bool(meetings), ragged, self._refusal(eqn))

    def _refusal(self, eqn: JaxprEqn) -> Reason | None:
        """What lanes have against `eqn` itself, not against an equation inside it."""
        found = None if self.policy.xla else _compiler.obstacle(eqn, self.policy.insist)
        own = eqn.primitive.name, source_line(eqn)
        if found and (found.primitive, found.source) == own:
            return Reason(found.reason, *own)
        return None
