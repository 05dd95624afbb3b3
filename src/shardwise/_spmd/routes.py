"""Choose how to trace a call: without the mesh if possible, otherwise as JAX does."""

import functools
from typing import Any

import jax
from jax.errors import (
    ConcretizationTypeError,
    TracerArrayConversionError,
    TracerIntegerConversionError,
)
from jax.extend.core import Jaxpr, JaxprEqn

from shardwise import _compat
from shardwise._spmd.call import Call
from shardwise._spmd.gradients import (
    check_per_shard_gradients,
    differentiated,
    has_casts,
    mistyped_branch,
    transposes_across_shards,
)
from shardwise._spmd.mesh_free import MeshFree
from shardwise._spmd.native import Native, run_eagerly
from shardwise._spmd.placement import is_split_elsewhere
from shardwise._spmd.replication import ReplicationError, check_replication
from shardwise._spmd.specs import spec_axes
from shardwise._trace import varying_axes
from shardwise._trace.jaxprs import find, primitives

_NEEDS_VALUES = (
    ConcretizationTypeError,
    TracerArrayConversionError,
    TracerIntegerConversionError,
)


class NestedCall(Exception):
    """An inner `shard_map` needs the mesh that the outer one has hidden."""


def run(call: Call) -> Any:
    """Trace, check and run a call."""
    # This trace comes first even where JAX's will be used, so that what libraries
    # compute once and cache is computed away from the Manual mesh.
    try:
        traced = call.attempt(MeshFree.trace)
    except Exception as error:
        failure = error
    else:
        call, failure = traced.call, None
        call.check_ports(traced.outputs)
        if not traced.needs_mesh:
            return _settle(traced).run()

    if isinstance(failure, _NEEDS_VALUES) and _compat.is_eager():
        return run_eagerly(call)
    return _trace_with_mesh(call, failure).run()


def _settle(traced: MeshFree) -> MeshFree | Native:
    """Check a mesh-free trace, or give way to JAX's if that means something else."""
    call, layout = traced.call, traced.call.layout
    has_autodiff = call.check and any(differentiated(traced.jaxpr))
    keeps_types = (call.check and _casts_meet_rules(traced.jaxpr)) or any(
        is_split_elsewhere(jax.typeof(arg), layout) for arg in traced.args
    )
    typed = _jax_answer(call) if has_autodiff or keeps_types else None
    if typed is not None and (
        keeps_types
        or transposes_across_shards(typed.jaxpr, layout.axes)
        or transposes_across_shards(traced.jaxpr, layout.axes)
    ):
        return typed
    if not call.check:
        return traced
    try:
        _check(traced, has_autodiff and typed is None)
    except ReplicationError:
        # The function may choose its collectives by looking at the mesh.
        if typed := typed or _jax_answer(call):
            return typed
        raise
    return traced


def _casts_meet_rules(jaxpr: Jaxpr) -> bool:
    """Whether a `pcast` may decide which cotangent a backward rule is given."""
    return "custom_vjp_call" in primitives(jaxpr) and has_casts(jaxpr)


def _jax_answer(call: Call) -> Native | None:
    """JAX's own trace, unless JAX refuses the call or would get it wrong."""
    try:
        typed = call.attempt(functools.partial(Native.trace, typed=call.check))
        if call.check:
            typed.check()
    except Exception:
        return None
    is_wrong = any(
        "transpose" in marks and mistyped_branch(eqn, eqn.outvars)
        for eqn, marks in differentiated(typed.jaxpr)
    )
    return None if is_wrong else typed


def _check(traced: MeshFree | Native, has_gradients: bool) -> None:
    layout, outputs = traced.call.layout, list(traced.outputs.ports.values())
    try:
        check_replication(traced.jaxpr, traced.in_specs, outputs, layout)
    except ReplicationError as error:
        if has_gradients:
            error.add_note(
                "jax.shard_map cannot type this function, so each shard has its own "
                "gradient, even of a replicated input."
            )
        raise
    if has_gradients:
        axes = frozenset(axis for axis in layout.axes if layout.mesh.shape[axis] > 1)
        ins = [spec_axes(spec) for spec in traced.in_specs]
        check_per_shard_gradients(traced.jaxpr, ins, axes)


def _trace_with_mesh(call: Call, failure: Exception | None) -> Native:
    """Use JAX's types if they work, and otherwise our own check alone."""
    typed = _jax_answer(call) if call.check else None
    if typed is not None and not _is_safer_untyped(typed.jaxpr, failure):
        return typed
    try:
        untyped = call.attempt(functools.partial(Native.trace, typed=False))
    except Exception:
        if typed is not None:
            return typed
        if failure is None or _is_about_mesh(failure):
            raise
    else:
        if call.check:
            _check(untyped, any(differentiated(untyped.jaxpr)))
        return untyped
    raise failure


def _is_safer_untyped(jaxpr: Jaxpr, failure: Exception | None) -> bool:
    """Whether JAX's types would spoil a value or a gradient, and add nothing."""
    if any(differentiated(jaxpr)):
        return False
    # JAX cannot lower the residuals of one checked shard_map inside another.
    if isinstance(failure, NestedCall) and "custom_vjp_call" not in primitives(jaxpr):
        return True
    if any(map(_stores_more_than_its_type, find(jaxpr, {"addupdate", "swap"}))):
        return True
    return any(mistyped_branch(eqn, eqn.invars) for eqn in find(jaxpr, {"cond"}))


def _stores_more_than_its_type(eqn: JaxprEqn) -> bool:
    """Whether a varying value is written to a reference that is typed as shared."""
    ref: Any = eqn.invars[0].aval
    return not varying_axes(eqn.invars[1].aval) <= varying_axes(ref.inner_aval)


def _is_about_mesh(error: Exception) -> bool:
    return isinstance(error, NestedCall) or "mesh" in str(error).lower()
