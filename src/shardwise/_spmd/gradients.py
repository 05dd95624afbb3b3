"""Autodiff inside the mapped function, where the mesh changes what is computed.

Under JAX's types, the gradient of a shared value is summed over shards. In a
mesh-free trace, each shard differentiates its own computation.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var

from shardwise import _compat
from shardwise._spmd.collectives import SUMS, is_collective
from shardwise._spmd.flow import NONE, Tags, join
from shardwise._spmd.replication import quoted, source_line, user_frame
from shardwise._spmd.variance import Variance
from shardwise._trace.jaxprs import children, find, named_axes, opened

_AUTODIFF = frozenset({"jvp", "transpose"})


def cast_axis(eqn: JaxprEqn) -> str | None:
    """The name of the axis, if this equation marks a `lax.pcast` to varying."""
    label = eqn.params["name"] if eqn.primitive.name == "name" else None
    if isinstance(label, str) and label.startswith(_compat.CAST):
        return label.removeprefix(_compat.CAST)
    return None


def has_casts(jaxpr: Jaxpr) -> bool:
    """Whether `lax.pcast` was called while a jaxpr was traced without a mesh."""
    return any(cast_axis(eqn) is not None for eqn in find(jaxpr, {"name"}))


def _marks(eqn: JaxprEqn) -> frozenset:
    return _AUTODIFF.intersection(_compat.transforms_of(eqn))


def differentiated(jaxpr: Jaxpr) -> Iterator[tuple[JaxprEqn, frozenset]]:
    """The equations that autodiff made, each with "jvp", "transpose" or both."""
    pending, seen = [(jaxpr, NONE)], set()
    while pending:
        body, inherited = pending.pop()
        for eqn in body.eqns:
            marks = inherited | _marks(eqn)
            if marks:
                yield eqn, marks
            for child in _running_children(eqn):
                if (id(child), marks) not in seen:
                    seen.add((id(child), marks))
                    pending.append((child, marks))


def _running_children(eqn: JaxprEqn) -> list[Jaxpr]:
    if eqn.primitive.name == "custom_linear_solve":
        # Its other jaxprs, some of them transposes, are only derivative rules.
        return [opened(eqn.params["jaxprs"].solve)]
    return children(eqn)


def is_float(aval: Any) -> bool:
    """Whether a value of this type can have a gradient."""
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def transposes_across_shards(jaxpr: Jaxpr, axes: frozenset) -> bool:
    """Whether a gradient in this jaxpr communicates along any of `axes`."""
    return any(
        "transpose" in marks and is_collective(eqn, axes)
        for eqn, marks in differentiated(jaxpr)
    )


class _Tag(NamedTuple):
    kind: str


_INPUT, _GRADIENT = _Tag("from an input"), _Tag("from a gradient")
_FORWARD, _BACKWARD = _Tag("jvp"), _Tag("transpose")


class _GradientUse(Variance):
    """Finds what per-shard gradients meet along one axis."""

    def __init__(self, axis: Any):
        super().__init__(frozenset({axis}))
        self.axis = axis
        self.meets_shared_input = False
        self.consumer: JaxprEqn | None = None

    def visit(self, eqn: JaxprEqn, tags: dict) -> None:
        if cast_axis(eqn) == str(self.axis) and isinstance(eqn.invars[0], Var):
            tags[eqn.invars[0]] -= {_INPUT, _GRADIENT}

    def equation(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> list[Tags]:
        control |= {_Tag(mark) for mark in _marks(eqn)}
        return super().equation(eqn, ins, control)

    def first_order(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> Tags:
        result = super().first_order(eqn, ins, control)
        if _FORWARD in control and _BACKWARD not in control and self.axis in result:
            self.meets_shared_input |= any(
                is_float(atom.aval) and self.axis not in tags
                for atom, tags in zip(eqn.invars, ins)
                if tags & {_INPUT, _GRADIENT}
            )
        if is_collective(eqn, self.axes):
            if _BACKWARD not in control:
                self.consumer = eqn if _GRADIENT in join(ins) else self.consumer
            elif eqn.primitive.name in SUMS | {"reduce_scatter"}:
                raise ValueError(_through_collective(eqn))
        return result | {_GRADIENT} if _BACKWARD in control else result


def _through_collective(eqn: JaxprEqn) -> str:
    return (
        f"A gradient inside shard_map passes through the collective over "
        f"{quoted(named_axes(eqn))} at {source_line(eqn) or 'an unknown line'}, in a "
        "function that jax.shard_map cannot type, so it could be too large by the "
        "number of shards.\nTake the gradient outside shard_map, or apply the "
        "collective to the gradient instead of the loss."
    )


def check_per_shard_gradients(jaxpr: Jaxpr, ins: Sequence[Tags], axes: frozenset):
    """Raise or warn where a per-shard gradient may not be the one intended."""
    for axis in sorted(axes, key=str):
        use = _GradientUse(axis)
        use.run(jaxpr, [tags & use.axes or Tags({_INPUT}) for tags in ins])
        if use.consumer is not None and use.meets_shared_input:
            _warn(use.consumer, axis)


def _warn(collective: JaxprEqn, axis: Any) -> None:
    message = (
        f"This `{collective.primitive.name}` combines a gradient that may be with "
        "respect to a replicated input. Here each shard has its own gradient; in "
        "functions that jax.shard_map accepts, the gradient is already summed over "
        f"{axis!r}. To have per-shard gradients in both, apply lax.pcast(x, {axis!r}, "
        "to='varying') to the replicated inputs first, or pass check_vma=False."
    )
    frame = user_frame(collective)
    where = (frame.file_name, frame.start_line) if frame else (__file__, 0)
    warnings.warn_explicit(message, UserWarning, *where)
