"""Cut a member into regions, at its collectives and at what lanes cannot run."""

from collections.abc import Hashable, Sequence
from itertools import compress
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from shardwise import _compiler
from shardwise._compat import weakref_lru_cache
from shardwise._jaxpr.control import CONTROL_FLOW, callee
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

from ..analysis.guards import expose_guards, fault_p, holds_guard
from ..analysis.hazards import callbacks_for_all, calls_host, skips_a_loop
from ..analysis.pools import flattened
from ..analysis.variation import POOLS, Given, Variation, collectives_in
from ..exchange import collectives
from ..job import job_of
from .scheduling import Schedule
from .steps import Check, Control, Exchange, Gathered, Plan, Reason, Region, Step


class Policy(NamedTuple):
    """What a plan depends on, besides the member.

    Attributes:
        axis: The members' axis name.
        insist: Use lanes even where XLA would be faster.
        xla: If set, why nothing may use lanes.
        recompute: Compute large values again, rather than pass them between regions.
        expose: Keep each `error_if` out of kernels, so what it passes stays shared.
        ragged: Only some members get here, so each that does has its own effects.
    """

    axis: Hashable
    insist: bool = False
    xla: str | None = None
    recompute: bool = False
    expose: bool = False
    ragged: bool = False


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
        return is_barrier(eqn, policy) or not POOLS.isdisjoint(primitives_in(eqn))

    flat = flattened(closed, lambda eqn: in_the_way(eqn) or holds_guard(eqn))
    flat = expose_guards(flat, lambda eqn: is_barrier(eqn, policy))
    return _Planner(flat, mapped, policy, wanted).plan()


def is_barrier(eqn: JaxprEqn, policy: Policy) -> bool:
    """Whether `eqn` holds a collective, or something that lanes cannot run."""
    if collectives_in(eqn, policy.axis) or eqn.primitive is fault_p:
        return True
    if (policy.xla or policy.expose) and _opens(eqn) and holds_guard(eqn):
        return True
    if policy.xla:
        return calls_host(eqn) or (_opens(eqn) and skips_a_loop(eqn))
    return _compiler.obstacle(eqn, insist=policy.insist) is not None


def _opens(eqn: JaxprEqn) -> bool:
    """Whether we can plan the inside of `eqn`."""
    # Some branches of a choice by platform cannot even be lowered on this one.
    by_platform = eqn.params.get("branches_platforms") is not None
    control = eqn.primitive.name in CONTROL_FLOW and not by_platform
    return control or callee(eqn) is not None


def _find_barriers(closed: ClosedJaxpr, policy: Policy) -> list[bool]:
    """Which equations cannot be part of a region of ordinary work.

    A kernel takes Equinox's `unvmap_*` over each member alone, which is only right
    when the result does no more than steer a loop or a branch of that kernel.
    """
    escaping = set(variables(closed.jaxpr.outvars))
    barriers = []
    for eqn in reversed(closed.jaxpr.eqns):
        escapes = not escaping.isdisjoint(eqn.outvars)
        name = eqn.primitive.name
        barrier = (escapes and name in POOLS) or is_barrier(eqn, policy)
        if barrier or (escapes and name not in CONTROL_FLOW):
            escaping.update(variables(eqn.invars))
        barriers.append(barrier)
    return barriers[::-1]


def _reason(eqn: JaxprEqn, text: str, primitive: str, source: str | None) -> Reason:
    nests = any(job_of(e) and e.primitive.name == primitive for e in walk(eqn))
    return Reason(text, primitive, source, nests)


class _Planner:
    """Makes the steps of one jaxpr whose calls have been inlined."""

    def __init__(self, closed: ClosedJaxpr, mapped: Mask, policy: Policy, wanted: Mask):
        self.closed, self.mapped, self.policy = closed, mapped, policy
        self.varying = set(compress(closed.jaxpr.invars, mapped))
        barriers = _find_barriers(closed, policy)
        self.schedule = Schedule(closed.jaxpr, barriers, policy.recompute)
        # A kernel may as well write these for each member, and save a shared kernel.
        results = closed.jaxpr.outvars
        unwanted = variables(compress(results, invert(wanted)))
        self.spread = {
            var
            for var in variables(compress(results, wanted))
            if self.schedule.readers[var] == 1 and var not in unwanted
        }
        self.summands = {
            var
            for eqn in closed.eqns
            if eqn.primitive.name == "psum" and collectives.has_rule(eqn, policy.axis)
            for var in variables(eqn.invars)
        }

    def plan(self) -> Plan:
        steps: list[Step] = []
        for stage in sorted(self.schedule.stages):
            steps.extend(self._barriers(stage) if stage % 2 else self._work(stage))
        out_mapped = mask_of(self.closed.jaxpr.outvars, self.varying)
        return Plan(self.closed, self.mapped, out_mapped, steps, not self.policy.xla)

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
        out_mapped = Variation(self.policy.axis, reason is not None)(jaxpr, mapped)
        if for_each:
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
        pending: list[JaxprEqn] = []

        def flush() -> None:
            if pending:
                steps.append(self._exchange(list(pending)))
                pending.clear()

        for eqn in self.schedule.stages[stage]:
            awaited = {var for waiting in pending for var in waiting.outvars}
            if not awaited.isdisjoint(variables(eqn.invars)):
                flush()
            if not collectives.has_rule(eqn, self.policy.axis):
                steps.append(self._barrier(eqn))
            elif eqn.primitive.name == "psum":
                pending.append(eqn)
            else:
                steps.append(self._exchange([eqn]))
        flush()
        return steps

    def _exchange(self, eqns: list[JaxprEqn]) -> Exchange:
        invars = [atom for eqn in eqns for atom in eqn.invars]
        outvars = [var for eqn in eqns for var in eqn.outvars]
        mapped = mask_of(invars, self.varying)
        varies = Variation(self.policy.axis, True).of_equation(eqns[0], mapped)[0]
        self.varying.update(outvars if varies else ())
        return Exchange(invars, outvars, mapped, (varies,) * len(outvars), eqns)

    def _barrier(self, eqn: JaxprEqn) -> Step:
        if _opens(eqn):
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
            out_mapped = Variation(self.policy.axis, True)(jaxpr, mapped)
            self.varying.update(compress(eqn.outvars, out_mapped))
            return Gathered(invars, eqn.outvars, mapped, out_mapped, jaxpr, reason)
        if self.policy.xla:
            reason = _reason(eqn, self.policy.xla, eqn.primitive.name, source_line(eqn))
        else:
            found = _compiler.obstacle(eqn, insist=self.policy.insist)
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
        def plan(inner: ClosedJaxpr, mapped: Mask, ragged: bool = False) -> Plan:
            ragged = self.policy.ragged or (ragged and has_effects(eqn))
            return make_plan(inner, tuple(mapped), self.policy._replace(ragged=ragged))

        outputs = lambda inner, mapped: plan(inner, mapped).out_mapped
        mapped = mask_of(eqn.invars, self.varying)
        name, params = eqn.primitive.name, eqn.params
        out_mapped = tuple(Given(outputs).equation(eqn, list(mapped), False))
        if name == "scan":
            inputs = Given(outputs).scan_inputs(eqn, mapped, False)
            plans = [plan(params["jaxpr"], tuple(inputs))]
            ragged = False
        elif name == "while":
            test_end = params["cond_nconsts"]
            body_end = test_end + params["body_nconsts"]
            tested, stepped = mapped[:test_end], mapped[test_end:body_end]
            (ragged,) = outputs(params["cond_jaxpr"], tested + out_mapped)
            plans = [
                plan(params["cond_jaxpr"], tested + out_mapped, ragged),
                plan(params["body_jaxpr"], stepped + out_mapped, ragged),
            ]
        else:
            ragged = mapped[0]
            plans = [plan(branch, mapped[1:], ragged) for branch in params["branches"]]
        talking = [
            found
            for found in collectives_in(eqn, self.policy.axis)
            if found.primitive.name != "axis_index"
        ]
        if ragged and talking:
            raise RaggedCollectiveError(
                f"`{talking[0].primitive.name}` at {source_line(talking[0])} needs "
                f"every member, but it is inside the `{name}` at {source_line(eqn)}, "
                "whose predicate differs between members.\nMove the collective out, or "
                "make the predicate shared, as `jax.lax.pmax(predicate, axis_name)` is."
            )
        self.varying.update(compress(eqn.outvars, out_mapped))
        return Control(
            eqn.invars,
            eqn.outvars,
            mapped,
            out_mapped,
            eqn,
            plans,
            bool(talking),
            ragged,
        )
