"""Which values differ between members, and which all members share."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import compress

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxprs_in_params

from shardwise._compat import weakref_lru_cache
from shardwise._jaxpr.control import Rules, callee
from shardwise._jaxpr.dataflow import Flow
from shardwise._jaxpr.masks import Mask, mask_of
from shardwise._jaxpr.nesting import closed_over
from shardwise._jaxpr.types import AnyJaxpr

from ..job import job_of
from .guards import is_guard

# Each collective: the parameter that names its axes, and whether its result is shared.
COLLECTIVES = {
    "psum": ("axes", True),
    "pmax": ("axes", True),
    "pmin": ("axes", True),
    "all_gather": ("axis_name", True),
    "axis_index": ("axis_name", False),
    "ppermute": ("axis_name", False),
    "reduce_scatter": ("axis_name", False),
    "all_to_all": ("axis_name", False),
    "pbroadcast": ("axis_name", False),
}

# Equinox's reductions over whatever batch they find themselves in.
POOLS = frozenset({"unvmap_any", "unvmap_all", "unvmap_max"})


def axes_of(eqn: JaxprEqn) -> tuple[Hashable, ...]:
    """The axes that `eqn` itself communicates over."""
    if eqn.primitive.name not in COLLECTIVES:
        return ()
    axes = eqn.params[COLLECTIVES[eqn.primitive.name][0]]
    return tuple(axes) if isinstance(axes, tuple | list) else (axes,)


def collectives_in(eqn: JaxprEqn, axis: Hashable) -> tuple[JaxprEqn, ...]:
    """The collectives over `axis` among `eqn` and the equations nested in it."""
    if axis in axes_of(eqn):
        return (eqn,)
    if (job := job_of(eqn)) and job.axis == axis:
        return ()  # The inner job's axis hides ours.
    inner = jaxprs_in_params(eqn.params)
    return tuple(found for jaxpr in inner for found in collectives_of(jaxpr, axis))


@weakref_lru_cache
def collectives_of(jaxpr, axis: Hashable) -> tuple[JaxprEqn, ...]:
    return tuple(found for eqn in jaxpr.eqns for found in collectives_in(eqn, axis))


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

    axis: Hashable
    pooled: bool
    unchecked: bool = False
    nothing = False

    def __call__(self, closed: ClosedJaxpr, mapped: Mask) -> Mask:
        return _outputs(closed, tuple(mapped), self)

    def jaxpr(self, jaxpr: AnyJaxpr, ins: Sequence[bool], control: bool) -> list[bool]:
        return list(_outputs(jaxpr, tuple(ins), self))

    def equation(self, eqn: JaxprEqn, ins: list[bool], control: bool) -> list[bool]:
        if self.unchecked and is_guard(eqn):
            return self.jaxpr(eqn.params["branches"][0], ins[1:], control)
        return super().equation(eqn, ins, control)

    def other(self, eqn: JaxprEqn, ins: list[bool], control: bool) -> list[bool]:
        name = eqn.primitive.name
        if self.axis in axes_of(eqn):
            grouped = eqn.params.get("axis_index_groups") is not None
            varies = grouped or not COLLECTIVES[name][1]
        elif self.pooled and (name in POOLS or name == "nonbatchable"):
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
            return [(eqn.params["jaxpr"], tuple(self.scan_inputs(eqn, mapped, False)))]
        if name == "cond" and not mapped[0]:
            return [(branch, mapped[1:]) for branch in eqn.params["branches"]]
        body = callee(eqn, losing=Rules.NONE)
        return [] if body is None else [(body, mapped)]


# With no axis, a value varies just if it depends on the chosen inputs.
DEPENDENCE = Variation(None, pooled=False)


@weakref_lru_cache
def _outputs(jaxpr: AnyJaxpr, mapped: Mask, analysis: Variation) -> Mask:
    return tuple(analysis.solve(jaxpr, mapped, False))
