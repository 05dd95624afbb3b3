"""Keep the linear part of a member's derivative from repeating its effects."""

from collections.abc import Hashable, Sequence

from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from shardwise._jaxpr.control import callee
from shardwise._jaxpr.interpreter import evaluate, rebind
from shardwise._jaxpr.nesting import equations, has_effects, map_children
from shardwise._jaxpr.tracing import retrace
from shardwise._regions import is_callback, may_hang


def without_repeats(
    linear: ClosedJaxpr, known: ClosedJaxpr, axis: Hashable, size: int
) -> ClosedJaxpr:
    """`linear`, less the callbacks in its `while` loops that `known` has made already.

    Such a loop can save no residuals, so JAX puts all of it in both parts.
    """
    made = [e.params for e in equations(known.jaxpr) if is_callback(e)]

    def quiet(closed: ClosedJaxpr, looping: bool) -> ClosedJaxpr:
        def rule(eqn: JaxprEqn, args: list[Array]) -> Sequence[Array]:
            if not (has_effects(eqn) and (looping or may_hang(eqn))):
                return rebind(eqn, args)
            if is_callback(eqn):
                repeated = not eqn.outvars and eqn.params in made
                return [] if repeated else rebind(eqn, args)
            if eqn.primitive.name not in ("while", "scan", "cond"):
                body = callee(eqn) if eqn.primitive.name == "jit" else None
                return rebind(eqn, args) if body is None else evaluate(body, args, rule)
            inside = looping or eqn.primitive.name == "while"
            return rebind(eqn, args, **map_children(eqn, lambda j: quiet(j, inside)))

        return retrace(
            lambda *xs: evaluate(closed, xs, rule), closed.in_avals, axis, size
        )

    repeats = any(has_effects(eqn) and may_hang(eqn) for eqn in linear.eqns)
    return quiet(linear, False) if repeats else linear
