"""Recognise, in a trace, what autodiff and `lax.pcast` left there."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

from shardwise import _compat
from shardwise._jaxpr.collectives import is_collective
from shardwise._jaxpr.nesting import (
    cached_per_jaxpr,
    children,
    find,
    opened,
    primitives,
)


def cast_axis(eqn: JaxprEqn) -> str | None:
    """The name of the axis, if this equation marks a `lax.pcast`."""
    label = eqn.params["name"] if eqn.primitive.name == "name" else None
    if isinstance(label, str) and label.startswith(_compat.CAST):
        return label.removeprefix(_compat.CAST)
    return None


def has_casts(jaxpr: Jaxpr) -> bool:
    """Whether `lax.pcast` was called while a jaxpr was traced without a mesh."""
    return any(cast_axis(eqn) is not None for eqn in find(jaxpr, {"name"}))


def cast_axes(
    jaxpr: Jaxpr, axes: Iterable[Hashable], under_jvp: bool = True
) -> frozenset:
    """Those of `axes` along which a mesh-free trace has a `lax.pcast`.

    Without `under_jvp`, the casts within a differentiated function are left out.
    """
    names = set(_cast_names(jaxpr, under_jvp))
    return frozenset(axis for axis in axes if str(axis) in names)


def _cast_names(jaxpr: Jaxpr, under_jvp: bool) -> Iterator[str | None]:
    for eqn in jaxpr.eqns if "name" in primitives(jaxpr) else ():
        if under_jvp or all(name != "jvp" for name, _ in _compat.transforms_of(eqn)):
            yield cast_axis(eqn)
            for child in children(eqn):
                yield from _cast_names(child, under_jvp)


def is_float(aval: Any) -> bool:
    """Whether a value of this type can have a gradient."""
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def backward_pass_of(eqn: JaxprEqn) -> int | None:
    """A number for the outermost backward pass that made an equation, if one did."""
    transforms = _compat.transforms_of(eqn)
    return next((number for name, number in transforms if name == "transpose"), None)


def site_of(eqn: JaxprEqn) -> Hashable:
    """The expression in the source behind an equation. Its transpose has the same."""
    return next(iter(_compat.user_frames(eqn)), None)


def transposed(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations, at any depth, that run in a backward pass."""
    pending, seen = [(jaxpr, False)], set()
    while pending:
        body, inherited = pending.pop()
        for eqn in body.eqns:
            is_backward = inherited or backward_pass_of(eqn) is not None
            if is_backward:
                yield eqn
            for child in _running_children(eqn):
                if (id(child), is_backward) not in seen:
                    seen.add((id(child), is_backward))
                    pending.append((child, is_backward))


def _running_children(eqn: JaxprEqn) -> list[Jaxpr]:
    if eqn.primitive.name == "custom_linear_solve":
        # Its other jaxprs, some of them transposes, are only derivative rules.
        return [opened(eqn.params["jaxprs"].solve)]
    return children(eqn)


def has_gradient(jaxpr: Jaxpr) -> bool:
    """Whether a jaxpr holds a backward pass."""
    return any(transposed(jaxpr))


@cached_per_jaxpr
def transposes_across_shards(jaxpr: Jaxpr, axes: frozenset) -> bool:
    """Whether a gradient in this jaxpr communicates along any of `axes`."""
    return any(is_collective(eqn, axes) for eqn in transposed(jaxpr))
