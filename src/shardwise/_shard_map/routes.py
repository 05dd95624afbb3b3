"""Choose which trace of a call to run. All that can be chosen mean the same.

The trace without a mesh comes first, and gives each shard its own gradient. JAX's
trace, with types, replaces it if the function needs the mesh or has a gradient that
communicates, provided that the types accept the function and sum nothing that they
should not. Failing that, a function that needs the mesh is traced without types.
"""

import dataclasses
import functools
from typing import TypeAlias, TypeVar

from shardwise import _compat
from shardwise._jaxpr.collectives import communicates
from shardwise._jaxpr.types import PyTree, varying_axes

from .analysis import mistyping
from .analysis.flow import NONE
from .analysis.gradients import (
    cast_axes,
    has_backward_rules,
    has_gradient,
    transposed,
    transposes_across_shards,
)
from .analysis.implicit_sums import has_implicit_sums
from .analysis.replication import ReplicationError, check_replication
from .call.mapped_call import MappedCall
from .call.placement import is_split_elsewhere
from .call.specs import NestedCall, spec_axes
from .derivatives.shared_losses import finish_gradients
from .derivatives.untyping import can_untype
from .traces.mesh_free import MeshFree
from .traces.native import Native
from .traces.reading import NEEDS_VALUES, ReadingCall
from .traces.replay import replayed

_Untyped = TypeVar("_Untyped", MeshFree, Native)
# What came of tracing without the mesh.
_First: TypeAlias = MeshFree | Exception


def run(call: MappedCall) -> PyTree:
    """Trace, check and run a call."""
    # This trace comes first even where JAX's will be used, so that what libraries
    # compute once and cache is computed away from the Manual mesh.
    free = call.attempt(MeshFree.trace)
    if isinstance(free, NEEDS_VALUES) and _compat.is_eager():
        call = ReadingCall(**vars(call))
        free = call.attempt(MeshFree.trace)
    if isinstance(free, Exception):
        return _under_mesh(call, free).run()
    free.call.check_ports(free.outputs)
    if free.needs_mesh:
        return _under_mesh(free.call, free).run()
    return _without_mesh(free).run()


def _without_mesh(free: MeshFree) -> MeshFree | Native:
    """A mesh-free trace, checked, unless JAX's own has something that it lacks."""
    call, jaxpr = free.call, free.jaxpr
    wants_types = any(
        is_split_elsewhere(aval, call.manual) for aval in free.operand_types
    ) or (
        # A `pcast` may decide which cotangent a backward rule is given.
        call.check and has_backward_rules(jaxpr) and cast_axes(jaxpr, call.manual.sizes)
    )
    if wants_types or (call.check and has_gradient(jaxpr)):
        typed = _if_right(_jax_trace(call), free)
        if typed and _differentiates_a_collective(typed):
            return _repaired(typed)
        if typed and wants_types and not typed.refuses_a_backward_rule:
            return _typed_or_untyped(call, typed, free)
    try:
        return _checked(free, free)
    except ReplicationError:
        # The function may choose its collectives by looking at the mesh.
        if typed := _if_right(_jax_trace(call), free):
            return _repaired(typed)
        raise


def _under_mesh(call: MappedCall, free: _First) -> Native:
    """A trace with the mesh in view."""
    typed = _jax_trace(call) if call.check else None
    if isinstance(free, Exception) and type(typed) is type(free):
        raise free  # The mesh is not what it lacked.
    return _typed_or_untyped(call, _if_right(typed, free), free)


def _typed_or_untyped(call: MappedCall, typed: Native | None, free: _First) -> Native:
    """JAX's trace with types, if they serve a gradient outside too, or without."""
    if typed and _should_keep(typed, free):
        return _repaired(typed)
    trace = functools.partial(Native.trace, typed=False)
    untyped = call.attempt(trace)
    if isinstance(untyped, Exception) and typed:
        return _repaired(typed)
    if isinstance(untyped, ValueError) and isinstance(free, MeshFree):
        # A `pmap` refuses to run under the mesh, but is a `vmap` in the first trace.
        again = replayed(free).attempt(trace)
        untyped = untyped if isinstance(again, Exception) else again
    if isinstance(untyped, Exception):
        # JAX, too, raises a RuntimeError where it finds no mesh.
        if isinstance(free, MeshFree | RuntimeError):
            raise untyped
        if type(untyped) is not type(free):
            free.add_note(f"With the mesh in view, the function raises {untyped!r}")
        raise free
    if not call.check:
        return untyped
    axes = call.manual.split_axes
    casts = cast_axes(free.jaxpr, axes) if isinstance(free, MeshFree) else NONE
    return _checked(untyped, free).with_adapted_rules(had_types=False, casts=casts)


def _jax_trace(call: MappedCall) -> Native | Exception:
    def checked(call: MappedCall) -> Native:
        typed = Native.trace(call, typed=call.check)
        if call.check:  # JAX's own check passes some outputs that do differ.
            _check_replication(typed)
        return typed

    return call.attempt(checked)


def _if_right(typed: Native | Exception | None, free: _First) -> Native | None:
    """JAX's trace, if there is one and its gradients are those of forward mode."""
    if not isinstance(typed, Native):
        return None
    jaxpr, manual = typed.jaxpr, typed.call.manual
    if not (typed.call.check and has_gradient(jaxpr)):
        return typed
    if mistyping.spoils_inner_gradient(jaxpr, typed.in_specs, manual.split_axes):
        return None
    untyped, args = (
        (free.jaxpr, free.args) if isinstance(free, MeshFree) else (None, [])
    )
    axes = frozenset(manual.gradient_sizes)
    is_summed = has_implicit_sums(jaxpr, axes, untyped, typed.inputs(args))
    return None if is_summed else typed


def _differentiates_a_collective(typed: Native) -> bool:
    """Whether a gradient inside has a meaning that JAX's types tell best."""
    jaxpr, axes = typed.jaxpr, frozenset(typed.call.manual.gradient_sizes)
    if not (typed.call.check and communicates(jaxpr, axes)):
        return False
    # With types, a `psum` transposes to a cast, which does not communicate.
    has_cast = any(eqn.primitive.name == "pvary" for eqn in transposed(jaxpr))
    return has_cast or transposes_across_shards(jaxpr, axes)


def _should_keep(typed: Native, free: _First) -> bool:
    """Whether a trace with types is to be used, rather than another made without."""
    if _differentiates_a_collective(typed):
        return True
    has_rules = has_backward_rules(typed.jaxpr)
    if isinstance(free, NestedCall) and not (has_rules or has_gradient(typed.jaxpr)):
        return False  # JAX cannot lower the residuals of nested checked shard_maps.
    if not _types_hinder_gradients(typed):
        return True
    # Tracing again would lose the casts that decide what a rule is given.
    return has_rules and not typed.refuses_a_backward_rule and can_untype(typed.jaxpr)


def _types_hinder_gradients(typed: Native) -> bool:
    """Whether JAX's types would spoil or refuse a gradient taken outside."""
    # Asking whether a rule is refused costs a trace of the backward pass.
    return _is_mistyped(typed) or (
        mistyping.has_rule_of_mixed_types(typed.jaxpr) and typed.refuses_a_backward_rule
    )


def _is_mistyped(typed: Native) -> bool:
    return typed.call.check and mistyping.spoils_outer_gradient(
        typed.jaxpr, typed.in_specs, typed.call.manual.split_axes
    )


def _repaired(typed: Native) -> Native:
    """JAX's trace without its types or, where they must stay, without a derivative."""
    if not _types_hinder_gradients(typed):
        return typed
    if can_untype(typed.jaxpr):
        return typed.without_types()
    return dataclasses.replace(typed, is_mistyped=_is_mistyped(typed))


def _checked(traced: _Untyped, free: _First) -> _Untyped:
    """A trace without types, with its gradients finished and its outputs checked."""
    if not traced.call.check:
        return traced
    ins = [
        spec_axes(spec) | varying_axes(aval)
        for spec, aval in zip(traced.in_specs, traced.operand_types)
    ]
    sizes = traced.call.manual.gradient_sizes
    casts = frozenset(sizes)  # Only a mesh-free trace can show that there are none.
    if isinstance(free, MeshFree):
        casts = cast_axes(free.jaxpr, sizes, under_jvp=False)
    traced = traced.with_body(finish_gradients(traced.jaxpr, ins, sizes, casts))
    try:
        _check_replication(traced)
    except ReplicationError as error:
        if has_gradient(traced.jaxpr):
            error.add_note(
                "A gradient taken inside is each shard's own, even that of a "
                "replicated value. For the sum over shards, apply lax.psum to it."
            )
        raise
    return traced


def _check_replication(traced: MeshFree | Native) -> None:
    outputs, axes = list(traced.outputs.ports.values()), traced.call.manual.split_axes
    check_replication(traced.jaxpr, traced.in_specs, outputs, axes)
