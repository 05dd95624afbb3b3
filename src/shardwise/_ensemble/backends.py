"""Choose between lanes and XLA for a whole member."""

import functools
import warnings

import jax
from jax.extend.core import ClosedJaxpr

from .. import _lanes
from .layout import Layout
from .planning import Policy, RaggedCollectiveError, make_plan
from .steps import Gathered, Plan, Region

BACKENDS = ("auto", "lanes", "xla")


def plan_for(jaxpr: ClosedJaxpr, layout: Layout, platform: str) -> Plan:
    """How `jaxpr` runs on `platform`. Raises if `backend="lanes"` cannot be met."""
    insist = layout.backend == "lanes"
    xla = _why_not_lanes(jaxpr, layout.backend, platform)
    policy = Policy(layout.axis, insist, xla, recompute=layout.backward and not xla)
    planned = lambda policy: make_plan(jaxpr, layout.mapped, policy, layout.out_mapped)
    try:
        plan = planned(policy)
    except RaggedCollectiveError:
        plan = None  # The predicate may only have passed a member's check.
    plan = plan or planned(policy._replace(expose=True))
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


def _why_not_lanes(jaxpr: ClosedJaxpr, backend: str, platform: str) -> str | None:
    if backend == "xla":
        return 'backend="xla" was asked for'
    if platform != "cpu":
        return f"lanes run on CPUs, and this is a {platform} device"
    if not getattr(jax.config, "jax_cpu_flush_subnormals", True):
        return "lanes flush subnormals, and `jax_cpu_flush_subnormals` is off"
    reason = _lanes.unsupported_platform()
    if reason and backend == "auto":
        _warn_once(reason)
    return reason or _lanes.too_large(jaxpr.jaxpr)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"Ensembles will run through XLA: {reason}.", stacklevel=2)
