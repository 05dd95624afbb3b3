"""Choose which trace of a call to run. All that can be chosen mean the same.

The trace without a mesh comes first, and gives each shard its own gradient. JAX's
trace, with types, replaces it if the function needs the mesh or has a gradient that
communicates, provided that the types accept the function and sum nothing that they
should not. Failing that, a function that needs the mesh is traced without types.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.errors import ConcretizationTypeError, TracerIntegerConversionError

from shardwise import _compat
from shardwise._jaxpr.collectives import communicates
from shardwise._jaxpr.nesting import primitives
from shardwise._jaxpr.types import varying_axes

from .call import Call
from .gradients import (
    cast_axes,
    has_casts,
    has_gradient,
    transposed,
    transposes_across_shards,
)
from .implicit_sums import has_implicit_sums
from .mesh_free import MeshFree
from .mistyping import (
    has_rule_of_mixed_types,
    spoils_inner_gradient,
    spoils_outer_gradient,
)
from .native import Native
from .placement import is_split_elsewhere
from .reading import ReadingCall
from .replay import replayed
from .replication import ReplicationError, check_replication
from .shared_losses import finish_gradients
from .specs import Layout, spec_axes
from .untyping import can_untype

_NEEDS_VALUES = ConcretizationTypeError, TracerIntegerConversionError
_Untyped = TypeVar("_Untyped", MeshFree, Native)


class NestedCall(RuntimeError):
    """An inner `shard_map` needs the mesh that the outer one has hidden."""


def run(call: Call) -> Any:
    """Trace, check and run a call."""
    # This trace comes first even where JAX's will be used, so that what libraries
    # compute once and cache is computed away from the Manual mesh.
    free = call.attempt(MeshFree.trace)
    if isinstance(free, _NEEDS_VALUES) and _compat.is_eager():
        call = ReadingCall(**vars(call))
        free = call.attempt(MeshFree.trace)
    if isinstance(free, Exception):
        return _under_mesh(call, free).run()
    free.call.check_ports(free.outputs)
    if free.needs_mesh:
        return _under_mesh(free.call, free).run()
    return _without_mesh(free).run()


def run_as_jax_does(
    mapped: Callable[[], Any], layout: Layout, describe: Callable[[], Call] | None
) -> Any:
    """Run a `jax.shard_map` whose types must stay, unless they sum a gradient."""
    if describe is not None:
        try:
            eqns = jax.make_jaxpr(mapped)().eqns
            last = [eqn for eqn in eqns if eqn.primitive.name == "shard_map"][-1]
            body = last.params["jaxpr"]
        except _NEEDS_VALUES:
            if not _compat.is_eager():
                raise
            body = Native.trace(ReadingCall(**vars(describe())), typed=True).jaxpr
        axes, is_input = layout.split_axes, [False] * len(body.invars)
        if transposes_across_shards(body, axes) and has_implicit_sums(
            body, None, is_input, axes
        ):
            raise ValueError(
                "This shard_map's specs or arguments need JAX's types, which sum a "
                "gradient inside it over the shards' different losses.\nCast the "
                "gradient's input with lax.pcast(x, axis, to='varying'), and apply "
                "lax.psum to the gradient if the sum is meant."
            )
    return mapped()


def _without_mesh(free: MeshFree) -> MeshFree | Native:
    """A mesh-free trace, checked, unless JAX's own has something that it lacks."""
    call = free.call
    is_differentiated = call.check and has_gradient(free.jaxpr)
    wants_types = any(
        is_split_elsewhere(t, call.layout) for t in free.operand_types
    ) or (
        # A `pcast` may decide which cotangent a backward rule is given.
        call.check
        and "custom_vjp_call" in primitives(free.jaxpr)
        and has_casts(free.jaxpr)
    )
    if is_differentiated or wants_types:
        typed = _if_right(_jax_trace(call), free)
        if typed is not None and _differentiates_a_collective(typed):
            return _repaired(typed)
        if typed is not None and wants_types and not typed.refuses_a_backward_rule:
            return _typed_or_untyped(call, typed, free)
    try:
        return _checked(free, free)
    except ReplicationError:
        # The function may choose its collectives by looking at the mesh.
        if typed := _if_right(_jax_trace(call), free):
            return _repaired(typed)
        raise


def _under_mesh(call: Call, free: MeshFree | Exception) -> Native:
    """A trace with the mesh in view. `free` is what came of tracing without it."""
    typed = _jax_trace(call) if call.check else None
    if isinstance(free, Exception) and type(typed) is type(free):
        raise free  # The mesh is not what it lacked.
    return _typed_or_untyped(call, _if_right(typed, free), free)


def _jax_trace(call: Call) -> Native | Exception:
    def checked(call: Call) -> Native:
        typed = Native.trace(call, typed=call.check)
        if call.check:
            _check_replication(typed)
        return typed

    return call.attempt(checked)


def _if_right(
    typed: Native | Exception | None, free: MeshFree | Exception
) -> Native | None:
    """JAX's trace, if there is one and its gradients are those of forward mode."""
    if not isinstance(typed, Native):
        return None
    layout = typed.call.layout
    if not (typed.call.check and has_gradient(typed.jaxpr)):
        return typed
    if spoils_inner_gradient(typed.jaxpr, typed.in_specs, layout.split_axes):
        return None
    untyped = free.jaxpr if isinstance(free, MeshFree) else None
    is_input = typed.is_input(free.args if isinstance(free, MeshFree) else ())
    is_summed = _communicates_backwards(typed) and has_implicit_sums(
        typed.jaxpr, untyped, is_input, frozenset(layout.gradient_axes)
    )
    return None if is_summed else typed


def _communicates_backwards(typed: Native) -> bool:
    axes = frozenset(typed.call.layout.gradient_axes)
    return typed.call.check and transposes_across_shards(typed.jaxpr, axes)


def _differentiates_a_collective(typed: Native) -> bool:
    # With types, a `psum` transposes to a cast.
    axes = frozenset(typed.call.layout.gradient_axes)
    return _communicates_backwards(typed) or (
        communicates(typed.jaxpr, axes)
        and any(eqn.primitive.name == "pvary" for eqn in transposed(typed.jaxpr))
    )


def _typed_or_untyped(
    call: Call, typed: Native | None, free: MeshFree | Exception
) -> Native:
    """JAX's trace with types, if they serve a gradient outside too, or without."""
    if typed is not None and _should_keep(typed, free):
        return _repaired(typed)
    trace = functools.partial(Native.trace, typed=False)
    untyped = call.attempt(trace)
    if isinstance(untyped, Exception) and typed is not None:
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
    axes = call.layout.split_axes
    casts = cast_axes(free.jaxpr, axes) if isinstance(free, MeshFree) else frozenset()
    return _checked(untyped, free).with_adapted_rules(False, casts)


def _should_keep(typed: Native, free: MeshFree | Exception) -> bool:
    """Whether a trace with types is to be used, rather than another made without."""
    if _differentiates_a_collective(typed):
        return True
    has_rules = "custom_vjp_call" in primitives(typed.jaxpr)
    if isinstance(free, NestedCall) and not (has_rules or has_gradient(typed.jaxpr)):
        return False  # JAX cannot lower the residuals of nested checked shard_maps.
    if not _types_hinder_gradients(typed):
        return True
    # Tracing again would lose the casts that decide what a rule is given.
    return has_rules and not typed.refuses_a_backward_rule and can_untype(typed.jaxpr)


def _checked(traced: _Untyped, free: MeshFree | Exception) -> _Untyped:
    """A trace without types, with its gradients finished and its outputs checked."""
    if not traced.call.check:
        return traced
    ins = [
        spec_axes(spec) | varying_axes(aval)
        for spec, aval in zip(traced.in_specs, traced.operand_types)
    ]
    sizes = traced.call.layout.gradient_axes
    casts = frozenset(sizes)  # Only a mesh-free trace shows that there are none.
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
    outputs = list(traced.outputs.ports.values())
    check_replication(traced.jaxpr, traced.in_specs, outputs, traced.call.layout)


def _types_hinder_gradients(typed: Native) -> bool:
    """Whether JAX's types would spoil or refuse a gradient taken outside."""
    return _is_mistyped(typed) or (
        has_rule_of_mixed_types(typed.jaxpr) and typed.refuses_a_backward_rule
    )


def _is_mistyped(typed: Native) -> bool:
    axes = typed.call.layout.split_axes
    return typed.call.check and spoils_outer_gradient(typed.jaxpr, typed.in_specs, axes)


def _repaired(typed: Native) -> Native:
    """JAX's trace without its types or, where they must stay, without a derivative."""
    if not _types_hinder_gradients(typed):
        return typed
    if can_untype(typed.jaxpr):
        return typed.without_types()
    return dataclasses.replace(typed, is_mistyped=_is_mistyped(typed))
