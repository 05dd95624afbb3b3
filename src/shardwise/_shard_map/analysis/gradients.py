"""Recognise, in a trace, what autodiff and `lax.pcast` left there."""

from collections.abc import Hashable, Iterable, Iterator

from jax.extend.core import Jaxpr, JaxprEqn

from shardwise import _compat
from shardwise._jaxpr.collectives import is_collective
from shardwise._jaxpr.nesting import cached_per_jaxpr, children, opened, primitives
from shardwise._jaxpr.types import AxisName

from ..call.specs import Axes


def cast_axis(eqn: JaxprEqn) -> str | None:
    """The name of the axis, if this equation marks a `lax.pcast`."""
    label = eqn.params["name"] if eqn.primitive.name == "name" else None
    if isinstance(label, str) and label.startswith(_compat.CAST):
        return label.removeprefix(_compat.CAST)
    return None


def cast_axes(jaxpr: Jaxpr, axes: Iterable[AxisName], under_jvp: bool = True) -> Axes:
    """Those of `axes` along which a mesh-free trace has a `lax.pcast`.

    Without `under_jvp`, the casts within a differentiated function are left out.
    """
    names = _cast_names(jaxpr, under_jvp)
    return frozenset(axis for axis in axes if str(axis) in names)


@cached_per_jaxpr
def _cast_names(jaxpr: Jaxpr, under_jvp: bool) -> set[str | None]:
    names = set()
    for eqn in jaxpr.eqns if "name" in primitives(jaxpr) else ():
        if under_jvp or "jvp" not in dict(_compat.transforms_of(eqn)):
            inner = (_cast_names(child, under_jvp) for child in children(eqn))
            names.update([cast_axis(eqn)], *inner)
    return names


def has_backward_rules(jaxpr: Jaxpr) -> bool:
    """Whether a gradient of this jaxpr would run the rule of a `custom_vjp`."""
    return "custom_vjp_call" in primitives(jaxpr)


def backward_pass_of(eqn: JaxprEqn) -> int | None:
    """A number for the outermost backward pass that made an equation, if one did."""
    transforms = _compat.transforms_of(eqn)
    return next((number for name, number in transforms if name == "transpose"), None)


def site_of(eqn: JaxprEqn) -> Hashable:
    """The expression in the source behind an equation. Its transpose has the same.

    Other equations may have it too, so a match alone must never excuse a sum.
    """
    return _compat.call_into_jax(eqn)


def transposed(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations, at any depth, that run in a backward pass."""
    # JAX marks the equation of a transposed call or loop, and not those in its body.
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
def transposes_across_shards(jaxpr: Jaxpr, axes: Axes) -> bool:
    """Whether a gradient in this jaxpr communicates along any of `axes`."""
    return any(is_collective(eqn, axes) for eqn in transposed(jaxpr))
