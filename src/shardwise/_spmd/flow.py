"""Propagate sets of tags forwards through a jaxpr, to a fixed point."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.ref import AbstractRef

from shardwise._compat import ClosedJaxpr, scan_counts
from shardwise._spmd.collectives import bound_axes
from shardwise._trace.jaxprs import children, opened

Tags = frozenset
NONE: Tags = frozenset()


def join(tags: Sequence[Tags]) -> Tags:
    """Every tag that any of the values has."""
    return NONE.union(*tags)


class Flow:
    """A forward analysis. Subclasses say what first-order equations do.

    A result takes the tags of its operands, and of any predicate that decides
    which value it is. `control` holds the tags of the predicates that decide
    whether an equation runs at all.
    """

    def __init__(self, axes: frozenset):
        self.axes = axes
        # All mutable references count as one cell: coarse, but sound.
        self._stored = NONE
        self._results: dict[tuple, tuple[Jaxpr, list[Tags]]] = {}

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

    def visit(self, eqn: JaxprEqn, tags: dict[Any, Tags]) -> None:
        """Called before each equation with the tags of all variables so far."""

    def jaxpr(
        self, jaxpr: Jaxpr | ClosedJaxpr, ins: Sequence[Tags], control: Tags
    ) -> list[Tags]:
        body = opened(jaxpr)
        key = id(body), tuple(ins), control, self.axes
        if key in self._results:
            return self._results[key][1]
        tags: dict[Any, Tags] = dict.fromkeys(body.constvars, NONE)
        tags.update(zip(body.invars, ins, strict=True))

        def read(atoms):
            return [NONE if type(a) is Literal else tags[a] for a in atoms]

        for eqn in body.eqns:
            self.visit(eqn, tags)
            tags.update(zip(eqn.outvars, self.equation(eqn, read(eqn.invars), control)))
        outs = read(body.outvars)
        self._results[key] = body, outs  # Holding the body keeps its id taken.
        return outs

    def equation(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> list[Tags]:
        """The tags of each result of an equation."""
        if rule := _RULES.get(eqn.primitive.name):
            return rule(self, eqn, ins, control)
        result = self.first_order(eqn, ins, control)
        if eqn.effects and any(isinstance(a.aval, AbstractRef) for a in eqn.invars):
            if eqn.primitive.name not in ("get", "freeze"):
                self._stored |= result | control
            result |= self._stored
        for child in children(eqn):
            result = self._unknown_call(eqn, child, result, control)
        return [result] * len(eqn.outvars)

    def inside(
        self, eqn: JaxprEqn, jaxpr: Any, ins: Sequence[Tags], control: Tags
    ) -> list[Tags]:
        """Analyse the jaxpr of an equation that may bind an axis of its own."""
        outer, self.axes = self.axes, self.axes - bound_axes(eqn)
        try:
            return self.jaxpr(jaxpr, ins, control)
        finally:
            self.axes = outer

    def _unknown_call(self, eqn: JaxprEqn, child: Jaxpr, tags: Tags, control: Tags):
        # Any operand may reach any input, and any output may be fed back.
        while True:
            outs = self.inside(eqn, child, [tags] * len(child.invars), control)
            if join(outs) <= tags:
                return tags
            tags |= join(outs)

    def scan_inputs(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> list[Tags]:
        """The tags that the inputs of a scan's body have in any iteration."""
        start, count = scan_counts(eqn.params)
        while True:
            outs = self.jaxpr(eqn.params["jaxpr"], ins, control)
            carry = [a | b for a, b in zip(ins[start : start + count], outs)]
            if carry == ins[start : start + count]:
                return ins
            ins = [*ins[:start], *carry, *ins[start + count :]]

    def while_carry(
        self, eqn: JaxprEqn, ins: list[Tags], control: Tags
    ) -> tuple[list[Tags], Tags]:
        """The tags of a while loop's carry and of its predicate."""
        test_consts, body_consts, carry = split_while(eqn, ins)
        test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        predicate = NONE
        while True:
            (tested,) = self.jaxpr(test, test_consts + carry, control | predicate)
            outs = self.jaxpr(body, body_consts + carry, control | tested)
            grown = [a | b | tested for a, b in zip(carry, outs)]
            if (grown, predicate | tested) == (carry, predicate):
                return carry, predicate
            carry, predicate = grown, predicate | tested


def split_while(eqn: JaxprEqn, items: Sequence) -> tuple[list, list, list]:
    """Split a while loop's operands: its test's constants, its body's, its carry."""
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]
    return list(items[:first]), list(items[first:second]), list(items[second:])


def _call(flow: Flow, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> list[Tags]:
    (body,) = children(eqn)
    return flow.inside(eqn, body, ins, control)


def _scan(flow: Flow, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> list[Tags]:
    start, count = scan_counts(eqn.params)
    ins = flow.scan_inputs(eqn, ins, control)
    stacked = flow.jaxpr(eqn.params["jaxpr"], ins, control)[count:]
    return ins[start : start + count] + stacked


def _while(flow: Flow, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> list[Tags]:
    return flow.while_carry(eqn, ins, control)[0]


def _cond(flow: Flow, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> list[Tags]:
    index, *operands = ins
    branches = [flow.jaxpr(b, operands, control | index) for b in children(eqn)]
    return [index | join(outs) for outs in zip(*branches)]


def _linear_solve(flow: Flow, eqn: JaxprEqn, ins: list[Tags], control: Tags):
    # Only `solve` runs. Each of the four jaxprs has its constants, and then comes `b`.
    counts = eqn.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    own = ins[first : first + counts.solve] + ins[sum(counts) :]
    return flow.jaxpr(eqn.params["jaxprs"].solve, own, control)


def _one_to_one(flow: Flow, eqn: JaxprEqn, ins: list[Tags], control: Tags):
    return ins


_RULES = {
    "closed_call": _call,
    "cond": _cond,
    "custom_jvp_call": _call,
    "custom_linear_solve": _linear_solve,
    "custom_vjp_call": _call,
    "ensemble": _call,
    "jit": _call,
    "optimization_barrier": _one_to_one,
    "per_shard": _call,
    "remat2": _call,
    "scan": _scan,
    "shard_map": _call,
    "while": _while,
}
