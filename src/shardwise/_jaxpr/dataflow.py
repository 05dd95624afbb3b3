"""Carry facts forwards through a jaxpr, to a fixed point in each loop.

A fact is a flag or a set of tags. Facts are joined by `|`, so they only grow.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from jax.extend.core import JaxprEqn, Var

from .control import callee, view_cond, view_scan, view_while
from .interpreter import interpret
from .types import AnyJaxpr

Fact = TypeVar("Fact", bool, frozenset)


class Flow(Generic[Fact]):
    """A forward analysis. A subclass overrides `other`, or `equation` to come first.

    A result takes the facts of its operands, and of any predicate that decides which
    value it is. `control` holds the facts of the predicates that decide whether an
    equation runs at all.

    Attributes:
        nothing: The fact of a constant.
    """

    nothing: Fact

    def join(self, facts: Iterable[Fact]) -> Fact:
        return functools.reduce(operator.or_, facts, self.nothing)

    def jaxpr(self, jaxpr: AnyJaxpr, ins: Sequence[Fact], control: Fact) -> list[Fact]:
        """The facts of a jaxpr's results. This is the method to cache."""
        return self.solve(jaxpr, ins, control)

    def solve(
        self,
        jaxpr: AnyJaxpr,
        ins: Sequence[Fact],
        control: Fact,
        facts: dict[Var, Fact] | None = None,
    ) -> list[Fact]:
        """As `jaxpr`, but always anew, and leaving each variable's fact in `facts`."""
        rule = lambda eqn, ins: self.equation(eqn, ins, control)
        return interpret(jaxpr, ins, rule, lambda *_: self.nothing, facts)

    def equation(self, eqn: JaxprEqn, ins: list[Fact], control: Fact) -> list[Fact]:
        """The facts of an equation's results."""
        if rule := _RULES.get(eqn.primitive.name):
            return rule(self, eqn, ins, control)
        if (body := callee(eqn)) is not None:
            return self.jaxpr(body, ins, control)
        return self.other(eqn, ins, control)

    def other(self, eqn: JaxprEqn, ins: list[Fact], control: Fact) -> list[Fact]:
        """As `equation`, for one that is no call, loop or branch."""
        return [self.join(ins)] * len(eqn.outvars)

    def scan_inputs(
        self, eqn: JaxprEqn, ins: Sequence[Fact], control: Fact
    ) -> list[Fact]:
        """The facts that the inputs of a scan's body have on any trip."""
        body, _, _, consts, carry, xs = view_scan(eqn.params, ins)
        while True:
            outs = self.jaxpr(body, consts + carry + xs, control)
            grown = list(map(operator.or_, carry, outs))
            if grown == carry:
                return consts + carry + xs
            carry = grown

    def while_carry(
        self, eqn: JaxprEqn, ins: Sequence[Fact], control: Fact
    ) -> tuple[list[Fact], Fact]:
        """The facts of a while loop's carry, and of its predicate."""
        test, body, test_consts, body_consts, carry = view_while(eqn.params, ins)
        predicate = self.nothing
        while True:
            (tested,) = self.jaxpr(test, test_consts + carry, control | predicate)
            outs = self.jaxpr(body, body_consts + carry, control | tested)
            grown = [a | b | tested for a, b in zip(carry, outs)]
            if (grown, predicate | tested) == (carry, predicate):
                return carry, predicate
            carry, predicate = grown, predicate | tested


def _scan(
    flow: Flow[Fact], eqn: JaxprEqn, ins: list[Fact], control: Fact
) -> list[Fact]:
    ins = flow.scan_inputs(eqn, ins, control)
    loop = view_scan(eqn.params, ins)
    return loop.carry + flow.jaxpr(loop.body, ins, control)[len(loop.carry) :]


def _cond(
    flow: Flow[Fact], eqn: JaxprEqn, ins: list[Fact], control: Fact
) -> list[Fact]:
    branches, _, which, operands = view_cond(eqn.params, ins)
    each = [flow.jaxpr(branch, operands, control | which) for branch in branches]
    return [which | flow.join(outs) for outs in zip(*each)]


_RULES: dict[str, Callable[..., list]] = {
    "cond": _cond,
    "optimization_barrier": lambda flow, eqn, ins, control: ins,
    "scan": _scan,
    "while": lambda flow, eqn, ins, control: flow.while_carry(eqn, ins, control)[0],
}
