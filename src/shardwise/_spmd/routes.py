"""Choose how to trace a call: without the mesh if possible, otherwise as JAX does."""

import dataclasses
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
from shardwise._spmd.mistyping import (
    has_rule_of_mixed_types,
    spoils_inner_gradient,
    spoils_outer_gradient,
)
from shardwise._spmd.native import Native, run_eagerly
from shardwise._spmd.placement import is_split_elsewhere
from shardwise._spmd.replay import replayed
from shardwise._spmd.replication import ReplicationError, check_replication
from shardwise._spmd.specs import spec_axes
from shardwise._spmd.untyping import can_untype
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
        traced.call.check_ports(traced.outputs)
        if not traced.needs_mesh:
            return _settle(traced).run()
        return _with_mesh(traced).run()

    if isinstance(failure, _NEEDS_VALUES) and _compat.is_eager():
        return run_eagerly(call)
    typed = _jax_answer(call) if call.check else None
    return _with_or_without_types(call, typed, failure).run()


def _with_mesh(traced: MeshFree) -> Native:
    """Trace again under the mesh or, if that is refused, put this trace under it."""
    call = traced.call
    typed = _jax_answer(call) if call.check else None
    try:
        return _with_or_without_types(call, typed, None)
    except ValueError as error:
        if "should match the mesh" not in str(error):  # What `pmap` raises there.
            raise
        failure = error
    return _with_or_without_types(replayed(traced), None, failure)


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
        return _repaired(typed)
    if typed is not None and keeps_types and not typed.refuses_a_backward_rule():
        return _with_or_without_types(call, typed, None)
    if not call.check:
        return traced
    try:
        _check(traced, has_autodiff and typed is None)
    except ReplicationError:
        # The function may choose its collectives by looking at the mesh.
        if typed := typed or _jax_answer(call):
            return _repaired(typed)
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


def _with_or_without_types(
    call: Call, typed: Native | None, failure: Exception | None
) -> Native:
    """Use JAX's types if they work, and otherwise our own check alone."""
    if typed is not None:
        if _types_carry_meaning(typed):
            return _repaired(typed)
        if not _nests_safely_untyped(typed, failure):
            if not _types_hinder_gradients(typed):
                return typed
            # Tracing again would lose the casts that decide what a rule is given.
            has_rules = "custom_vjp_call" in primitives(typed.jaxpr)
            if has_rules and not typed.backward_error and can_untype(typed.jaxpr):
                return _repaired(typed)
    try:
        untyped = call.attempt(functools.partial(Native.trace, typed=False))
    except Exception:
        if typed is not None:
            return _repaired(typed)
        if failure is None or _is_about_mesh(failure):
            raise
    else:
        if not call.check:
            return untyped
        _check(untyped, any(differentiated(untyped.jaxpr)))
        return untyped.with_adapted_rules(had_types=False)
    raise failure


def _types_carry_meaning(typed: Native) -> bool:
    """Whether a trace without JAX's types would compute something else."""
    return transposes_across_shards(typed.jaxpr, typed.call.layout.axes)


def _nests_safely_untyped(typed: Native, failure: Exception | None) -> bool:
    # JAX cannot lower the residuals of one checked shard_map inside another.
    return (
        isinstance(failure, NestedCall)
        and "custom_vjp_call" not in primitives(typed.jaxpr)
        and not any(differentiated(typed.jaxpr))
    )


def _types_hinder_gradients(typed: Native) -> bool:
    """Whether JAX's types would spoil or refuse a gradient taken outside."""
    return _is_mistyped(typed) or (
        has_rule_of_mixed_types(typed.jaxpr) and typed.refuses_a_backward_rule()
    )


def _is_mistyped(typed: Native) -> bool:
    axes = typed.call.layout.split_axes
    return typed.call.check and spoils_outer_gradient(typed.jaxpr, typed.in_specs, axes)


def _repaired(typed: Native) -> Native:
    """JAX's trace without its types or, where they must stay, with a warning."""
    if not _types_hinder_gradients(typed):
        return typed
    if can_untype(typed.jaxpr):
        return typed.without_types()
    return dataclasses.replace(typed, is_mistyped=_is_mistyped(typed))


def _is_about_mesh(error: Exception) -> bool:
    return isinstance(error, NestedCall) or "mesh" in str(error).lower()
