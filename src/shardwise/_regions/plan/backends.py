"""Choose between lanes and XLA for a whole member."""

import contextlib
import functools
import warnings

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from shardwise import _compiler
from shardwise._jaxpr.types import AxisName

from ..analysis.pools import separated
from ..analysis.variation import POOLS, axes_of
from ..job import Job
from .planning import Policy, RaggedCollectiveError, is_barrier, make_plan
from .steps import Exchange, Gathered, Plan, Region, Step


def plan_for(job: Job, platform: str) -> Plan:
    """How `job` runs on `platform`. Raises if `backend="lanes"` cannot be met."""
    jaxpr, insist = job.jaxpr, job.backend == "lanes"
    xla = _why_not_lanes(jaxpr, job.backend, platform)
    policy = Policy(job.axis, insist, xla, recompute=job.recompute and not xla)
    # Kernels keep members apart by themselves, even with collectives between them.
    if xla or any(is_barrier(eqn, policy) and not axes_of(eqn) for eqn in jaxpr.eqns):
        jaxpr = separated(jaxpr, job.axis, results=True)
    plan = _planned(jaxpr, job, policy)
    if job.record and any(map(_is_pool, plan.walk())):
        # These members are a chunk of a longer run, which must not show in its results.
        plan = _planned(separated(jaxpr, job.axis, results=False), job, policy)
    for step in plan.walk() if insist else ():
        reason = step.reason if isinstance(step, Region | Gathered) else None
        if reason is None or reason.nests:
            continue
        what = (
            f"`{reason.primitive}` at {reason.source}"
            if reason.primitive
            else "this member"
        )
        raise ValueError(
            f'backend="lanes" cannot run {what}: {reason.text}.\n'
            'Pass backend="auto" to leave that part to XLA.'
        )
    return plan


def cuts(eqn: JaxprEqn, axis: AxisName, backend: str) -> bool:
    """Whether a kernel would have to end at `eqn`."""
    return is_barrier(eqn, Policy(axis, backend == "lanes"))


def _planned(jaxpr: ClosedJaxpr, job: Job, policy: Policy) -> Plan:
    with contextlib.suppress(RaggedCollectiveError):
        return make_plan(jaxpr, job.mapped, policy, job.out_mapped)
    # The predicate may only have passed a member's check.
    policy = policy._replace(expose=True)
    return make_plan(jaxpr, job.mapped, policy, job.out_mapped)


def _is_pool(step: Step) -> bool:
    return isinstance(step, Exchange) and step.eqns[0].primitive.name in POOLS


def _why_not_lanes(jaxpr: ClosedJaxpr, backend: str, platform: str) -> str | None:
    if backend == "xla":
        return 'backend="xla" was asked for'
    if platform != "cpu":
        return f"lanes run on CPUs, and this is a {platform} device"
    if not getattr(jax.config, "jax_cpu_flush_subnormals", True):
        return "lanes flush subnormals, and `jax_cpu_flush_subnormals` is off"
    reason = _compiler.unsupported_platform()
    if reason and backend == "auto":
        _warn_once(reason)
    return reason or _compiler.too_large(jaxpr.jaxpr)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"Ensembles will run through XLA: {reason}.", stacklevel=2)
