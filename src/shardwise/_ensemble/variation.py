"""Which values differ between members, and which all members share."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxprs_in_params

from .._compat import scan_counts, weakref_lru_cache
from .guards import is_guard
from .jaxprs import Mask, callee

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
    if eqn.primitive.name == "ensemble" and eqn.params["layout"].axis == axis:
        return ()  # The inner ensemble's axis hides ours.
    inner = jaxprs_in_params(eqn.params)
    return tuple(found for jaxpr in inner for found in collectives_of(jaxpr, axis))


@weakref_lru_cache
def collectives_of(jaxpr, axis: Hashable) -> tuple[JaxprEqn, ...]:
    return tuple(found for eqn in jaxpr.eqns for found in collectives_in(eqn, axis))


Analysis = Callable[[ClosedJaxpr, Mask], Mask]


def _either(*masks: Sequence[bool]) -> Mask:
    return tuple(map(any, zip(*masks)))


def scan_inputs(eqn: JaxprEqn, mapped: Mask, outputs: Analysis) -> Mask:
    """Which inputs of a scan's body differ between members, on any iteration."""
    start, count = scan_counts(eqn.params)
    while True:
        carry = mapped[start : start + count]
        grown = _either(carry, outputs(eqn.params["jaxpr"], mapped))
        if grown == carry:
            return mapped
        mapped = (*mapped[:start], *grown, *mapped[start + count :])


def while_carry(eqn: JaxprEqn, mapped: Mask, outputs: Analysis) -> Mask:
    """Which carried values of a while loop differ between members."""
    test_end = eqn.params["cond_nconsts"]
    body_end = test_end + eqn.params["body_nconsts"]
    carry = mapped[body_end:]
    while True:
        (ragged,) = outputs(eqn.params["cond_jaxpr"], mapped[:test_end] + carry)
        after = outputs(eqn.params["body_jaxpr"], mapped[test_end:body_end] + carry)
        grown = _either(carry, after, [ragged] * len(carry))
        if grown == carry:
            return carry
        carry = grown


def scan_outputs(eqn: JaxprEqn, mapped: Mask, outputs: Analysis) -> Mask:
    start, count = scan_counts(eqn.params)
    inputs = scan_inputs(eqn, mapped, outputs)
    return inputs[start : start + count] + outputs(eqn.params["jaxpr"], inputs)[count:]


def cond_outputs(eqn: JaxprEqn, mapped: Mask, outputs: Analysis) -> Mask:
    branches = (outputs(branch, mapped[1:]) for branch in eqn.params["branches"])
    return _either([mapped[0]] * len(eqn.outvars), *branches)


CONTROL_FLOW = {"scan": scan_outputs, "while": while_carry, "cond": cond_outputs}


class Variation(NamedTuple):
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

    def __call__(self, closed: ClosedJaxpr, mapped: Mask) -> Mask:
        return _outputs(closed, tuple(mapped), self)

    def of_equation(self, eqn: JaxprEqn, mapped: Mask) -> Mask:
        name = eqn.primitive.name
        if self.unchecked and is_guard(eqn):
            return self(eqn.params["branches"][0], mapped[1:])
        if name in CONTROL_FLOW:
            return CONTROL_FLOW[name](eqn, mapped, self)
        if (inner := callee(eqn)) is not None:
            return self(inner, mapped)
        if name == "optimization_barrier":
            return mapped
        if self.axis in axes_of(eqn):
            grouped = eqn.params.get("axis_index_groups") is not None
            varies = grouped or not COLLECTIVES[name][1]
        elif self.pooled and (name in POOLS or name == "nonbatchable"):
            varies = False
        else:
            varies = any(mapped) or bool(collectives_in(eqn, self.axis))
        return (varies,) * len(eqn.outvars)

    def through(
        self, closed: ClosedJaxpr, mapped: Mask
    ) -> Iterator[tuple[JaxprEqn, Mask, Mask]]:
        """Each equation, with which of its operands and of its results vary."""
        varying = set(compress(closed.jaxpr.invars, mapped))
        for eqn in closed.jaxpr.eqns:
            operands = mask_of(eqn.invars, varying)
            results = self.of_equation(eqn, operands)
            varying.update(compress(eqn.outvars, results))
            yield eqn, operands, results

    def inside(self, eqn: JaxprEqn, mapped: Mask) -> list[tuple[ClosedJaxpr, Mask]]:
        """The bodies of a plain call, scan or cond, and which of their inputs vary.

        There are none under a varying predicate, where vmap copies every operand.
        """
        name = eqn.primitive.name
        if name == "scan":
            return [(eqn.params["jaxpr"], scan_inputs(eqn, mapped, self))]
        if name == "cond" and not mapped[0]:
            return [(branch, mapped[1:]) for branch in eqn.params["branches"]]
        body = None if name.startswith("custom_") else callee(eqn)
        return [] if body is None else [(body, mapped)]


# With no axis, a value varies just if it depends on the chosen inputs.
DEPENDENCE = Variation(None, pooled=False)


@weakref_lru_cache
def _outputs(closed: ClosedJaxpr, mapped: Mask, analysis: Variation) -> Mask:
    varying = set(compress(closed.jaxpr.invars, mapped))
    for eqn, _, results in analysis.through(closed, mapped):
        varying.update(compress(eqn.outvars, results))
    return mask_of(closed.jaxpr.outvars, varying)


def mask_of(atoms: Sequence, chosen: set) -> Mask:
    return tuple(not isinstance(a, Literal) and a in chosen for a in atoms)
