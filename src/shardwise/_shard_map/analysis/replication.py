"""The replication check, and the check that every shard reaches each collective."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from shardwise._jaxpr.collectives import is_collective, named_axes
from shardwise._jaxpr.sources import source_line, user_line

from ..call.specs import Axes, Port, Specs, spec_axes
from .flow import NONE, Tags
from .variance import Variance

_LINES_SHOWN = 4


class ReplicationError(ValueError):
    """The shards disagree where a program needs them to agree."""


def _quoted(axes: Axes) -> str:
    return ", ".join(sorted(map(repr, axes)))


class _Lockstep(Variance):
    """Refuses a collective that only some of its shards would reach."""

    def first_order(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> Tags:
        if control and is_collective(eqn, control & self.axes):
            axes = _quoted(named_axes(eqn) & control)
            raise ReplicationError(
                f"The collective `{eqn.primitive.name}` at "
                f"{source_line(eqn)} is inside a loop or branch "
                f"whose predicate can differ along mesh axis {axes}. Some shards "
                "would wait for it forever.\nMove the collective out, or make the "
                f"shards agree on the predicate, as with lax.pmax(predicate, {axes})."
            )
        return super().first_order(eqn, ins, control)


class _Line(NamedTuple):
    where: str


class _Blame(Variance):
    """Also tags a value with the lines through which it came to vary along `axis`."""

    def __init__(self, axis: Hashable):
        super().__init__(frozenset({axis}))
        self.axis = axis
        self.order: dict[_Line, None] = {}

    def equation(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> list[Tags]:
        outs = super().equation(eqn, ins, control)
        where = user_line(eqn) if any(self.axis in tags for tags in outs) else None
        here = {_Line(where)} if where else set()
        self.order.update(dict.fromkeys(here))
        return [tags | here if self.axis in tags else NONE for tags in outs]


def check_replication(
    jaxpr: Jaxpr, in_specs: Specs, outputs: Sequence[Port], axes: Axes
) -> None:
    """Raise unless every output is equal along the axes that its spec leaves out."""
    ins = [spec_axes(spec) & axes for spec in in_specs]
    for index, tags in enumerate(_Lockstep(axes).run(jaxpr, ins)):
        output = outputs[index]
        if extra := tags - spec_axes(output.spec):
            # Finding source lines is slow, so it waits until there is an error.
            blame = _Blame(min(extra, key=str))
            lines = blame.run(jaxpr, [tags & blame.axes for tags in ins])[index]
            trail = [line.where for line in blame.order if line in lines]
            raise ReplicationError(_not_replicated(output, extra, trail))


def _not_replicated(output: Port, axes: Axes, trail: list[str]) -> str:
    if len(trail) > _LINES_SHOWN:
        trail = [*trail[:2], "...", *trail[-2:]]
    cause = "".join(f"\n  {line}" for line in trail)
    return (
        f"{output.describe()}, but it can differ along mesh axis {_quoted(axes)}. "
        "These out_specs require replication there, and that cannot be statically "
        "inferred. "
        + (f"It comes to vary at:{cause}" if trail else "It is a sharded argument.")
        + f"\nName {_quoted(axes)} in out_specs to keep every shard's value, or "
        "combine the shards with lax.psum, lax.pmean or lax.all_gather. If you know "
        "that they are equal, pass check_vma=False."
    )
