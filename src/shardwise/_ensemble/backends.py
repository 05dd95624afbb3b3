"""Choose between lanes and XLA for a whole member."""

import contextlib
import functools
import warnings

import jax
from jax.extend.core import ClosedJaxpr

from shardwise import _compiler

from .layout import Layout
from .planning import Policy, RaggedCollectiveError, is_barrier, make_plan
from .pools import separated
from .steps import Exchange, Gathered, Plan, Region, Step
from .variation import POOLS, axes_of

BACKENDS = ("auto", "lanes", "xla")


def plan_for(jaxpr: ClosedJaxpr, layout: Layout, platform: str) -> Plan:
    """How `jaxpr` runs on `platform`. Raises if `backend="lanes"` cannot be met."""
    insist = layout.backend == "lanes"
    xla = _why_not_lanes(jaxpr, layout.backend, platform)
    policy = Policy(layout.axis, insist, xla, recompute=layout.backward and not xla)
    # Kernels keep members apart by themselves, even with collectives between them.
    if xla or any(is_barrier(eqn, policy) and not axes_of(eqn) for eqn in jaxpr.eqns):
        jaxpr = separated(jaxpr, layout.axis, results=True)
    plan = _planned(jaxpr, layout, policy)
    if layout.record and any(map(_is_pool, plan.walk())):
        # These members are a chunk of a longer run, which must not show in its results.
        plan = _planned(separated(jaxpr, layout.axis, results=False), layout, policy)
    for step in plan.walk() if insist else ():
        reason = step.reason if isinstance(step, Region | Gathered) else None
        if reason is None or reason.primitive == "ensemble":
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


def _planned(jaxpr: ClosedJaxpr, layout: Layout, policy: Policy) -> Plan:
    with contextlib.suppress(RaggedCollectiveError):
        return make_plan(jaxpr, layout.mapped, policy, layout.out_mapped)
    # The predicate may only have passed a member's check.
    policy = policy._replace(expose=True)
    return make_plan(jaxpr, layout.mapped, policy, layout.out_mapped)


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
