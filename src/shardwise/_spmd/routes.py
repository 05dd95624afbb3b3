"""Choose how to trace a call: without the mesh if possible, otherwise as JAX does."""

import functools
from typing import Any

import jax
from jax.errors import (
    ConcretizationTypeError,
    TracerArrayConversionError,
    TracerIntegerConversionError,
)
from jax.extend.core import Jaxpr

from shardwise import _compat
from shardwise._spmd.call import Call
from shardwise._spmd.gradients import (
    check_per_shard_gradients,
    differentiated,
    has_casts,
    transposes_across_shards,
)
from shardwise._spmd.mesh_free import MeshFree
from shardwise._spmd.mistyping import spoils_inner_gradient, spoils_outer_gradient
from shardwise._spmd.native import Native, run_eagerly
from shardwise._spmd.placement import is_split_elsewhere
from shardwise._spmd.replication import ReplicationError, check_replication
from shardwise._spmd.specs import spec_axes
from shardwise._trace.jaxprs import primitives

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
    if typed is not None and any(
        transposes_across_shards(trace.jaxpr, layout.axes) for trace in (typed, traced)
    ):
        return typed
    if typed is not None and keeps_types and not typed.refuses_a_backward_rule():
        return _trace_with_mesh(call, None) if _is_safer_untyped(typed) else typed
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
    is_wrong = call.check and spoils_inner_gradient(
        typed.jaxpr, typed.in_specs, call.layout.split_axes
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
        ins = [spec_axes(spec) for spec in traced.in_specs]
        check_per_shard_gradients(traced.jaxpr, ins, layout.split_axes)


def _trace_with_mesh(call: Call, failure: Exception | None) -> Native:
    """Use JAX's types if they work, and otherwise our own check alone."""
    typed = _jax_answer(call) if call.check else None
    if typed is not None and not _is_safer_untyped(typed, failure):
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


def _is_safer_untyped(typed: Native, failure: Exception | None = None) -> bool:
    """Whether JAX's types would spoil a gradient taken outside, and add nothing."""
    jaxpr, layout = typed.jaxpr, typed.call.layout
    if not typed.call.check or transposes_across_shards(jaxpr, layout.axes):
        return False
    # JAX cannot lower the residuals of one checked shard_map inside another.
    if isinstance(failure, NestedCall) and "custom_vjp_call" not in primitives(jaxpr):
        return not any(differentiated(jaxpr))
    return spoils_outer_gradient(jaxpr, typed.in_specs, layout.split_axes)


def _is_about_mesh(error: Exception) -> bool:
    return isinstance(error, NestedCall) or "mesh" in str(error).lower()
