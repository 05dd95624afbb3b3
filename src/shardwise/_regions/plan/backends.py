"""Choose between lanes and XLA for a whole member."""

import contextlib
import functools
import warnings

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from shardwise import _compiler
from shardwise._jaxpr.platforms import settled_for

from ..analysis.callbacks import is_callback, takes_batches
from ..analysis.pools import POOLS
from ..analysis.variation import axes_of
from ..job import MapJob
from .barriers import Policy, is_barrier
from .hosting import hosted
from .planning import RaggedCollectiveError, make_plan
from .separation import separated
from .steps import Control, Exchange, Plan, Reason, Step


def plan_for(job: MapJob, platform: str, effects: bool = True) -> Plan:
    """How `job` runs on `platform`. Raises if `backend="lanes"` cannot be met.

    Without `effects`, XLA makes every callback, even where kernels could.
    """
    jaxpr, insist = job.jaxpr, job.backend == "lanes"
    platform = _compiler.kernel_platform(platform)
    xla = _why_not_lanes(jaxpr, job.backend, platform)
    recompute, gpu = job.recompute and not xla, platform == "cuda" and not xla
    policy = Policy(job.axis, insist, xla, recompute, cpu=platform == "cpu", gpu=gpu)
    if gpu:  # A kernel would take the CPU's branch.
        jaxpr = settled_for(jaxpr, platform)
    if effects and policy.runs_effects:
        jaxpr = hosted(jaxpr, job.mapped, job.axis, insist)
    # Kernels keep members apart by themselves, even with collectives between them.
    if xla or any(is_barrier(eqn, policy) and not axes_of(eqn) for eqn in jaxpr.eqns):
        jaxpr = separated(jaxpr, job.axis, platform, results=True)
    plan = _planned(jaxpr, job, policy)
    if job.record and any(map(_is_pool, plan.walk())):
        # These members are a chunk of a longer run, which must not show in its results.
        jaxpr = separated(jaxpr, job.axis, platform, results=False)
        plan = _planned(jaxpr, job, policy)
    for reason in _refusals(plan, gpu) if insist else ():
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


def _refusals(plan: Plan, gpu: bool) -> list[Reason]:
    controls = (step.reason for step in plan.walk() if isinstance(step, Control))
    regions = (
        reason
        for reason, jaxpr in plan.in_xla()
        if not all(map(_is_for_xla_on_a_gpu if gpu else _is_for_all, jaxpr.eqns))
    )
    return [*regions, *filter(None, controls)]


def _is_for_all(eqn: JaxprEqn) -> bool:
    """Whether `eqn` calls the host once for all, and so is like a collective."""
    return is_callback(eqn) and not takes_batches(eqn)


def _is_for_xla_on_a_gpu(eqn: JaxprEqn) -> bool:
    """Whether only a GPU keeps `eqn` out of kernels.

    Nothing but `backend="lanes"` gives a GPU kernels, so it must allow for these.
    """
    return is_callback(eqn) or _compiler.obstacle(eqn, insist=True) is None


def _planned(jaxpr: ClosedJaxpr, job: MapJob, policy: Policy) -> Plan:
    with contextlib.suppress(RaggedCollectiveError):
        return make_plan(jaxpr, job.mapped, policy, job.out_mapped)
    # The predicate may vary only because it passed a member's check in a kernel.
    policy = policy._replace(expose=True)
    return make_plan(jaxpr, job.mapped, policy, job.out_mapped)


def _is_pool(step: Step) -> bool:
    return isinstance(step, Exchange) and step.name in POOLS


def _why_not_lanes(jaxpr: ClosedJaxpr, backend: str, platform: str) -> str | None:
    if backend == "xla":
        return 'backend="xla" was asked for'
    if platform == "cuda":
        if backend != "lanes":
            return 'a GPU gets kernels only with backend="lanes"'
        return _compiler.too_large(jaxpr.jaxpr)
    if "/" in platform:
        return f"a kernel is for one platform, and this program is for {platform}"
    if platform != "cpu":
        return f"lanes run on CPUs and NVIDIA's GPUs, and this is a {platform} device"
    if not getattr(jax.config, "jax_cpu_flush_subnormals", True):
        return "lanes flush subnormals, and `jax_cpu_flush_subnormals` is off"
    reason = _compiler.unsupported_platform()
    if reason and backend == "auto":
        _warn_once(reason)
    return reason or _compiler.too_large(jaxpr.jaxpr)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"Ensembles will run through XLA: {reason}.", stacklevel=2)
