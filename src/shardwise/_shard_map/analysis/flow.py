"""Dataflow of tags in a `shard_map`'s body, with its axes and mutable references."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TypeAlias

from jax.extend.core import Jaxpr, JaxprEqn
from jax.ref import AbstractRef

from shardwise._jaxpr.collectives import bound_axes
from shardwise._jaxpr.dataflow import Flow
from shardwise._jaxpr.nesting import children, opened
from shardwise._jaxpr.types import AnyJaxpr

from ..call.specs import Axes

# The names of mesh axes, and whatever else an analysis follows.
Tags: TypeAlias = frozenset[Hashable]
NONE: Tags = frozenset()


def join(tags: Iterable[Tags]) -> Tags:
    """Every tag that any of the values has."""
    return NONE.union(*tags)


class TagFlow(Flow[Tags]):
    """A forward analysis. Subclasses say what first-order equations do."""

    nothing = NONE

    def __init__(self, axes: Axes):
        self.axes = axes
        # All mutable references count as one cell: coarse, but sound.
        self._stored = NONE
        self._results: dict[Hashable, tuple[Jaxpr, list[Tags]]] = {}

    def run(self, jaxpr: Jaxpr, ins: Sequence[Tags]) -> list[Tags]:
        """The tags of a jaxpr's outputs, given those of its inputs."""
        while True:
            stored = self._stored
            outs = self.jaxpr(jaxpr, ins, NONE)
            if stored == self._stored:
                return outs
            self._results.clear()

    def first_order(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> Tags:
        """The tags of every result of an equation, before looking inside it."""
        return join(ins)

    def jaxpr(self, jaxpr: AnyJaxpr, ins: Sequence[Tags], control: Tags) -> list[Tags]:
        # Without a cache, nested loops would take time exponential in their depth.
        body = opened(jaxpr)
        key = id(body), tuple(ins), control, self.axes
        if key not in self._results:
            # Holding the body keeps its id taken.
            self._results[key] = body, self.solve(body, ins, control)
        return self._results[key][1]

    def other(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> list[Tags]:
        if rule := _RULES.get(eqn.primitive.name):
            return rule(self, eqn, ins, control)
        tags = self.first_order(eqn, ins, control)
        if eqn.effects and any(isinstance(a.aval, AbstractRef) for a in eqn.invars):
            if eqn.primitive.name not in ("get", "freeze"):
                self._stored |= tags | control
            tags |= self._stored
        for child in children(eqn):
            # Any operand may reach any input, and any output may be fed back.
            count = len(child.invars)
            while new := join(self.inside(eqn, child, [tags] * count, control)) - tags:
                tags |= new
        return [tags] * len(eqn.outvars)

    def inside(
        self, eqn: JaxprEqn, jaxpr: AnyJaxpr, ins: Sequence[Tags], control: Tags
    ) -> list[Tags]:
        """Analyse the jaxpr of an equation that may bind an axis of its own."""
        outer, self.axes = self.axes, self.axes - bound_axes(eqn)
        try:
            return self.jaxpr(jaxpr, ins, control)
        finally:
            self.axes = outer


def _mapping(
    flow: TagFlow, eqn: JaxprEqn, ins: list[Tags], control: Tags
) -> list[Tags]:
    (body,) = children(eqn)
    return flow.inside(eqn, body, ins, control)


def _linear_solve(
    flow: TagFlow, eqn: JaxprEqn, ins: list[Tags], control: Tags
) -> list[Tags]:
    # Only `solve` runs. Each of the four jaxprs has its constants, and then comes `b`.
    counts = eqn.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    own = ins[first : first + counts.solve] + ins[sum(counts) :]
    return flow.jaxpr(eqn.params["jaxprs"].solve, own, control)


_RULES = {
    "custom_linear_solve": _linear_solve,
    **dict.fromkeys(("ensemble", "per_shard", "shard_map"), _mapping),
}
