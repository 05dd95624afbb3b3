"""Find the work that plain vmap would do for a member that does not reach it.

vmap runs both sides of a member's branch. Equinox's loops and branches go by all
members at once, which also slips past JAX's refusal of an `io_callback` there.
"""

from jax.extend.core import ClosedJaxpr, JaxprEqn

from shardwise._jaxpr.control import view_while
from shardwise._jaxpr.dataflow import Flow
from shardwise._jaxpr.masks import Mask
from shardwise._jaxpr.nesting import primitives
from shardwise._jaxpr.sources import source_line
from shardwise._jaxpr.types import AxisName
from shardwise._regions import Variation

_Tags = frozenset[str]
# A value has a row for each member under vmap, or would differ for members run alone.
_ROWS, _APART = "rows", "apart"


class _Strays(Flow[frozenset]):
    nothing: _Tags = frozenset()

    def __init__(self, closed: ClosedJaxpr, mapped: Mask, axis: AxisName):
        self._analyses = {_ROWS: Variation(axis, True), _APART: Variation(axis, False)}
        self.loops: list[JaxprEqn] = []
        self.callbacks: list[JaxprEqn] = []
        own = frozenset(self._analyses)
        self.solve(
            closed, [own if bit else self.nothing for bit in mapped], self.nothing
        )

    def equation(self, eqn: JaxprEqn, ins: list[_Tags], control: _Tags) -> list[_Tags]:
        name = eqn.primitive.name
        if name == "while" and _APART in control:
            # Equinox's inner loops are written for the false steps of its outer ones.
            is_pooled = "unvmap_any" in primitives(
                view_while(eqn.params, ins).test.jaxpr
            )
            self.loops += [eqn] if _ROWS in control or not is_pooled else []
        # One with shared operands, such as a progress meter's, runs once for all.
        if name == "io_callback" and _APART in control and _ROWS in self.join(ins):
            self.callbacks.append(eqn)
        return super().equation(eqn, ins, control)

    def other(self, eqn: JaxprEqn, ins: list[_Tags], control: _Tags) -> list[_Tags]:
        tags = frozenset(
            tag
            for tag, analysis in self._analyses.items()
            if any(analysis.of_equation(eqn, tuple(tag in x for x in ins)))
        )
        return [tags] * len(eqn.outvars)


def has_stray_loop(closed: ClosedJaxpr, mapped: Mask, axis: AxisName) -> bool:
    """Whether a loop could be given values that it was not meant for, and never end."""
    has_loop = "while" in primitives(closed.jaxpr)
    return has_loop and bool(_Strays(closed, mapped, axis).loops)


def refuse_stray_callbacks(
    closed: ClosedJaxpr, mapped: Mask, axis: AxisName, reason: str
) -> None:
    """Raise unless the member is fit for plain vmap, which `reason` calls for."""
    if "io_callback" not in primitives(closed.jaxpr):
        return
    for eqn in _Strays(closed, mapped, axis).callbacks:
        raise NotImplementedError(
            f"Only some members reach the `io_callback` at {source_line(eqn)}, but "
            f"plain vmap, which runs this ensemble because {reason}, would call it for "
            "all.\nMove it out of its loop or branch, and pass it the condition."
        )
