"""Turn what a callback, a batching rule or an inner job raises into its member's fault.

An error ends only its own device's program. The other devices would wait for that one
in their next collective, until XLA aborted the process.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import numpy as np
from jax.core import ShapedArray
from jax.experimental import io_callback
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from shardwise._jaxpr.control import Rules, callee
from shardwise._jaxpr.editing import build, inline
from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.nesting import constants_of, variables
from shardwise._jaxpr.tracing import retrace, struct
from shardwise._jaxpr.types import Aval, avals_of, is_key

from ..analysis.callbacks import calls_host
from ..analysis.guards import holds_guard
from ..callbacks import IN_A_BATCH, checked_results
from ..exchange.shard import Shard
from ..job import MapJob, job_of, vmapped, with_job
from ..plan.barriers import Policy
from ..plan.planning import make_plan
from ..plan.steps import Check, Control, Plan, Region, Relay, Step
from ..verdicts import Failures, Sites

_MAY_RAISE = ("pure_callback", "io_callback", "debug_callback")
Execute = Callable[[MapJob, Plan, Shard, Sequence[jax.Array]], list[jax.Array]]


def catching(plan: Plan, sites: Sites, execute: Execute) -> Plan:
    """`plan`, in which such work gives its error as one more result."""
    steps = [new for step in plan.steps for new in _caught(step, sites, execute)]
    return replace(plan, steps=steps)


def _caught(step: Step, sites: Sites, execute: Execute) -> list[Step]:
    if isinstance(step, Control):
        plans = [catching(plan, sites, execute) for plan in step.plans]
        return [replace(step, plans=plans)]
    # Such work is a barrier, so it has a region to itself.
    if not (isinstance(step, Region) and step.reason and len(step.jaxpr.eqns) == 1):
        return [step]
    (eqn,), own = step.jaxpr.eqns, step.for_each or any(step.mapped)
    job, may_raise = job_of(eqn), holds_guard(eqn) or calls_host(eqn)
    if may_raise and job and job.size:
        error = _integers(job.size, 3)
        jaxpr = _tabling(step.jaxpr, job, error, sites)
        after = Relay([error], (), (own,), ())
    elif may_raise and eqn.primitive.name == "custom_vmap_call":
        error, f = _integers(1, 3), _tabling_rule(step.jaxpr, sites, execute)
        jaxpr = retrace(f, avals_of(step.invars), None, 1)
        after = Relay([error], (), (own,), ())
    elif eqn.primitive.name in _MAY_RAISE:
        error, catcher = _integers(), _Catcher(eqn)
        jaxpr = retrace(catcher.stage, avals_of(step.invars), None, 1)
        after = Check([error, error], (), (own, own), (), catcher.failures)
    else:
        return [step]
    outvars, out_mapped = [*step.outvars, error], (*step.out_mapped, own)
    step = replace(step, jaxpr=jaxpr, outvars=outvars, out_mapped=out_mapped)
    return [replace(step, summed=(*step.summed, False), catches=True), after]


def _integers(*shape: int) -> Var:
    return Var(ShapedArray(shape, np.dtype(np.int32)))


def _tabling(call: ClosedJaxpr, job: MapJob, table: Var, sites: Sites) -> ClosedJaxpr:
    """`call`, whose one equation runs `job`, with its members' faults as a result."""
    (eqn,), member, row = call.eqns, job.jaxpr.jaxpr, _integers(3)
    consts = constants_of(job.jaxpr) | {row: np.zeros(3, np.int32)}
    jaxpr = build(member, consts, member.invars, member.eqns, [*member.outvars, row])
    out_mapped = (*job.out_mapped, True)
    job = job._replace(jaxpr=jaxpr, out_mapped=out_mapped, record=True, sites=sites)
    eqn = with_job(eqn, job, [*eqn.outvars, table])
    invars, outvars = call.jaxpr.invars, [*call.jaxpr.outvars, table]
    return build(call.jaxpr, constants_of(call), invars, [eqn], outvars)


def _tabling_rule(
    call: ClosedJaxpr, sites: Sites, execute: Execute
) -> Callable[..., list[jax.Array]]:
    """The same for a `custom_vmap` function. A batch runs as one member."""

    def run(f: Callable[..., list[jax.Array]], *args: jax.Array) -> list[jax.Array]:
        member = lambda *args: [*f(*args), np.zeros(3, np.int32)]
        jaxpr = retrace(member, map(jax.typeof, args), None, 1)
        shared, results = (False,) * len(args), (*(False for _ in call.out_avals), True)
        job = MapJob(jaxpr, 1, shared, results, None, record=True, sites=sites)
        plan = make_plan(jaxpr, shared, Policy(None, xla="it is a batching rule's"))
        return execute(job, plan, Shard(1), args)

    def rule(
        size: int, batched: list[bool], *args: jax.Array
    ) -> tuple[list[jax.Array], list[bool]]:
        each = (True,) * len(call.out_avals)
        known = set(sites.messages)
        *outs, table = run(vmapped(call, tuple(batched), each, size), *args)
        for site in sites.messages.keys() - known:
            sites.messages[site] = lambda x, text=sites.messages[site]: (
                IN_A_BATCH + text(x)
            )
        return [*outs, table], [*each, False]

    body = inline(call, lambda eqn: True, lambda eqn: callee(eqn, losing=Rules.ALL))
    alone = lambda *args: run(lambda *args: run_jaxpr(body, *args), *args)
    f = jax.custom_batching.custom_vmap(alone)
    f.def_vmap(rule)
    return f


class _Catcher:
    """A callback with one more result, which is zero unless it has raised."""

    def __init__(self, eqn: JaxprEqn):
        self._eqn = eqn
        types = [(aval.shape, aval.dtype) for aval in avals_of(eqn.outvars)]
        self._types = [jax.ShapeDtypeStruct(*x) for x in [*types, ((), np.int32)]]
        self._ranks = list(map(_rank_on_host, avals_of(eqn.invars)))
        self.failures = Failures()

    def stage(self, *args: jax.Array) -> list[jax.Array]:
        """Call it on the values of the equation's distinct variables."""
        eqn, params = self._eqn, self._eqn.params
        values = dict(zip(variables(eqn.invars), args))
        operands = [x.val if isinstance(x, Literal) else values[x] for x in eqn.invars]
        if eqn.primitive.name == "pure_callback":
            method = params["vmap_method"]
            return jax.pure_callback(self, self._types, *operands, vmap_method=method)
        ordered = params.get("ordered", False)
        return io_callback(self, self._types, *operands, ordered=ordered)

    def __call__(self, *args: np.ndarray) -> list[np.ndarray]:
        # Some `vmap_method`s put a batch's axes before those of every operand.
        pairs = zip(args, self._ranks)
        batch = np.broadcast_shapes(*(x.shape[: x.ndim - rank] for x, rank in pairs))
        *blanks, code = (np.zeros(batch + x.shape, x.dtype) for x in self._types)
        try:
            # JAX checks these too, but where its error cannot be caught.
            return [*checked_results(self._eqn.params["callback"](*args), blanks), code]
        except BaseException as error:  # It is raised again, once all devices know.
            number = self.failures.note(error, IN_A_BATCH if batch else "")
            return [*blanks, np.full_like(code, number)]


def _rank_on_host(aval: Aval) -> int:
    """A callback gets the words of a key."""
    if is_key(aval):
        return jax.eval_shape(jax.random.key_data, struct(aval)).ndim
    return aval.ndim
