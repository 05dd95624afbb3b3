"""Change or remove the callbacks of a jaxpr, with the effects of all around them."""

from collections.abc import Callable, Set

from jax.extend.core import JaxprEqn

from shardwise._compat import ClosedJaxpr, as_unordered, is_ordered, weakref_lru_cache

from .control import CALLBACKS, CONTROL_FLOW, Rules, callee
from .editing import build, with_children
from .nesting import children, constants_of, primitives_in


def with_callbacks(
    closed: ClosedJaxpr,
    change: Callable[[JaxprEqn], list[JaxprEqn]],
    enters: Callable[[JaxprEqn], bool],
    names: Set[str] = CALLBACKS,
) -> ClosedJaxpr:
    """`closed`, with `change` applied to each callback in the equations it `enters`."""

    def visit(eqn: JaxprEqn) -> list[JaxprEqn]:
        if eqn.primitive.name in names:
            return change(eqn)
        if names.isdisjoint(primitives_in(eqn)) or not enters(eqn):
            return [eqn]
        new = with_children(
            eqn, lambda body: with_callbacks(body, change, enters, names)
        )
        before, after = (
            frozenset().union(*(body.effects for body in children(x)))
            for x in (eqn, new)
        )
        return [
            new.replace(
                effects=frozenset(eqn.effects) - (before - after) | (after - before)
            )
        ]

    jaxpr = closed.jaxpr
    eqns = [new for eqn in jaxpr.eqns for new in visit(eqn)]
    return build(jaxpr, constants_of(closed), jaxpr.invars, eqns, jaxpr.outvars)


def muted(closed: ClosedJaxpr) -> ClosedJaxpr:
    """`closed` without the callbacks that return nothing, but for those under rules."""

    def has_no_rule(eqn: JaxprEqn) -> bool:
        return eqn.primitive.name in CONTROL_FLOW or callee(eqn, Rules.NONE) is not None

    return with_callbacks(closed, lambda eqn: [eqn] if eqn.outvars else [], has_no_rule)


def without_sinks(closed: ClosedJaxpr) -> ClosedJaxpr:
    """`closed` without `lax.dce_sink`, whose effect would pass for a callback's."""
    return with_callbacks(closed, lambda eqn: [], lambda eqn: True, {"dce_sink"})


def unordered(closed: ClosedJaxpr) -> ClosedJaxpr:
    """`closed`, with no callback that takes a turn among those of its program."""
    return _unordered(closed) if any(map(is_ordered, closed.effects)) else closed


@weakref_lru_cache
def _unordered(closed: ClosedJaxpr) -> ClosedJaxpr:
    return with_callbacks(closed, lambda eqn: [as_unordered(eqn)], lambda eqn: True)
