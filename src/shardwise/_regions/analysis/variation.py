"""Which values differ between members, and which all members share."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from itertools import compress

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from shardwise._compat import weakref_lru_cache
from shardwise._compiler.graph.host import host_call_p
from shardwise._jaxpr.collectives import COLLECTIVES, NAMED, REDUCTIONS, named_axes
from shardwise._jaxpr.control import Rules, callee, view_cond, view_scan, view_while
from shardwise._jaxpr.dataflow import Flow
from shardwise._jaxpr.masks import Mask, mask_of
from shardwise._jaxpr.nesting import cached_per_jaxpr, children, closed_over
from shardwise._jaxpr.types import AnyJaxpr, AxisName

from ..job import job_of
from .guards import is_guard
from .pools import DECLARATION, POOLS

# The collectives that give every member the same result.
_AGREEING = REDUCTIONS | {"all_gather"}


def axes_of(eqn: JaxprEqn) -> frozenset[AxisName]:
    """The axes over which `eqn` itself is a collective, as `axis_index` is too."""
    return named_axes(eqn) if eqn.primitive.name in NAMED else frozenset()


def collectives_in(eqn: JaxprEqn, axis: AxisName) -> tuple[JaxprEqn, ...]:
    """The collectives over `axis` among `eqn` and the equations nested in it."""
    if axis in axes_of(eqn):
        return (eqn,)
    if (job := job_of(eqn)) and job.axis == axis:
        return ()  # The inner job's axis hides ours.
    return tuple(e for jaxpr in children(eqn) for e in collectives_of(jaxpr, axis))


@cached_per_jaxpr
def collectives_of(jaxpr: Jaxpr, axis: AxisName) -> tuple[JaxprEqn, ...]:
    return tuple(found for eqn in jaxpr.eqns for found in collectives_in(eqn, axis))


def meetings_in(eqn: JaxprEqn, axis: AxisName) -> list[JaxprEqn]:
    """The collectives in `eqn` that need every member: all but `axis_index`."""
    return [e for e in collectives_in(eqn, axis) if e.primitive.name in COLLECTIVES]


class Given(Flow[bool]):
    """Loops and branches, around bodies whose results `outputs` tells."""

    nothing = False

    def __init__(self, outputs: Callable[[ClosedJaxpr, Mask], Mask]):
        self._outputs = outputs

    def jaxpr(self, jaxpr: AnyJaxpr, ins: Sequence[bool], control: bool) -> list[bool]:
        return list(self._outputs(closed_over(jaxpr), tuple(ins)))


@dataclasses.dataclass(frozen=True)
class Variation(Flow[bool]):
    """The analysis for one member axis.

    Attributes:
        axis: The axis.
        pooled: Whether Equinox's `unvmap_*` give one value for all members, as they
            do under vmap. On lanes they give one for each member.
        unchecked: Whether to pass over each `error_if`, which changes no value.
    """

    axis: AxisName
    pooled: bool
    unchecked: bool = False
    nothing = False

    def __call__(self, closed: ClosedJaxpr, mapped: Mask) -> Mask:
        return _outputs(closed, tuple(mapped), self)

    def jaxpr(self, jaxpr: AnyJaxpr, ins: Sequence[bool], control: bool) -> list[bool]:
        return list(_outputs(jaxpr, tuple(ins), self))

    def equation(self, eqn: JaxprEqn, ins: list[bool], control: bool) -> list[bool]:
        if self.unchecked and is_guard(eqn):
            (passing, _), _, _, operands = view_cond(eqn.params, ins)
            return self.jaxpr(passing, operands, control)
        return super().equation(eqn, ins, control)

    def other(self, eqn: JaxprEqn, ins: list[bool], control: bool) -> list[bool]:
        name = eqn.primitive.name
        if self.axis in axes_of(eqn):
            grouped = eqn.params.get("axis_index_groups") is not None
            varies = grouped or name not in _AGREEING
        elif eqn.primitive is host_call_p:  # Each member may get another answer.
            varies = True
        elif self.pooled and (name in POOLS or name == DECLARATION):
            varies = False
        else:
            varies = any(ins) or bool(collectives_in(eqn, self.axis))
        return [varies] * len(eqn.outvars)

    def of_equation(self, eqn: JaxprEqn, mapped: Mask) -> Mask:
        return tuple(self.equation(eqn, list(mapped), False))

    def through(
        self, closed: ClosedJaxpr, mapped: Mask
    ) -> Iterator[tuple[JaxprEqn, Mask, Mask]]:
        """Each equation, with which of its operands and of its results vary."""
        facts: dict[Var, bool] = {}
        self.solve(closed, mapped, False, facts)
        varying = set(compress(facts, facts.values()))
        for eqn in closed.jaxpr.eqns:
            yield eqn, mask_of(eqn.invars, varying), mask_of(eqn.outvars, varying)

    def inside(self, eqn: JaxprEqn, mapped: Mask) -> list[tuple[ClosedJaxpr, Mask]]:
        """The bodies of a plain call, scan or cond, and which of their inputs vary.

        There are none under a varying predicate, where vmap copies every operand.
        """
        name = eqn.primitive.name
        if name == "scan":
            body = view_scan(eqn.params, mapped).body
            return [(body, tuple(self.scan_inputs(eqn, mapped, False)))]
        if name == "cond" and not mapped[0]:
            choice = view_cond(eqn.params, mapped)
            return [(branch, tuple(choice.operands)) for branch in choice.branches]
        body = callee(eqn, losing=Rules.NONE)
        return [] if body is None else [(body, mapped)]


# With no axis, a value varies just if it depends on the chosen inputs.
DEPENDENCE = Variation(None, pooled=False)


@weakref_lru_cache
def _outputs(jaxpr: AnyJaxpr, mapped: Mask, analysis: Variation) -> Mask:
    return tuple(analysis.solve(jaxpr, mapped, False))


# Each body with the inputs that vary, and whether the predicate does.
_Bodies = tuple[list[tuple[ClosedJaxpr, list[bool]]], bool]


def _scan(eqn: JaxprEqn, mapped: Mask, flow: Flow[bool]) -> _Bodies:
    body = view_scan(eqn.params, mapped).body
    return [(body, flow.scan_inputs(eqn, mapped, False))], False


def _while(eqn: JaxprEqn, mapped: Mask, flow: Flow[bool]) -> _Bodies:
    test, body, test_consts, body_consts, _ = view_while(eqn.params, mapped)
    carry, ragged = flow.while_carry(eqn, mapped, False)
    return [(test, test_consts + carry), (body, body_consts + carry)], ragged


def _cond(eqn: JaxprEqn, mapped: Mask, flow: Flow[bool]) -> _Bodies:
    branches, _, ragged, operands = view_cond(eqn.params, mapped)
    return [(branch, operands) for branch in branches], ragged


_BODIES = {"scan": _scan, "while": _while, "cond": _cond}


def bodies_of(eqn: JaxprEqn, mapped: Mask, flow: Flow[bool]) -> _Bodies:
    """What varies in a loop or a branch, whose `mapped` operands do."""
    return _BODIES[eqn.primitive.name](eqn, mapped, flow)
