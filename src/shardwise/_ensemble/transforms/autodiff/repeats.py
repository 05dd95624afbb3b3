"""Keep the linear part of a member's derivative from repeating its effects.

A `while` loop can save no residuals, so JAX puts all of it in both parts.
"""

from collections.abc import Sequence

from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from shardwise._jaxpr.control import CONTROL_FLOW, callee
from shardwise._jaxpr.interpreter import evaluate, rebind
from shardwise._jaxpr.nesting import equations, has_effects, map_children
from shardwise._regions import is_callback, may_hang

from .sharing import Roles


def without_repeats(
    linear: ClosedJaxpr, known: ClosedJaxpr, roles: Roles
) -> ClosedJaxpr | None:
    """`linear`, less the callbacks in its `while` loops that `known` has made already.

    None if it needs the result of one.
    """
    made = [eqn.params for eqn in equations(known.jaxpr) if is_callback(eqn)]
    needed: list[JaxprEqn] = []

    def quiet(closed: ClosedJaxpr, looping: bool) -> ClosedJaxpr:
        def rule(eqn: JaxprEqn, args: list[Array]) -> Sequence[Array]:
            name = eqn.primitive.name
            if not (has_effects(eqn) and (looping or may_hang(eqn))):
                return rebind(eqn, args)
            if is_callback(eqn) and eqn.params in made:
                if not eqn.outvars:
                    return []
                needed.append(eqn)
            if name in CONTROL_FLOW:
                inside = looping or name == "while"
                return rebind(
                    eqn, args, **map_children(eqn, lambda j: quiet(j, inside))
                )
            # A checkpoint repeats its effects under plain JAX too.
            body = callee(eqn) if name == "jit" else None
            return rebind(eqn, args) if body is None else evaluate(body, args, rule)

        return roles.trace(lambda *xs: evaluate(closed, xs, rule), closed.in_avals)

    if any(has_effects(eqn) and may_hang(eqn) for eqn in linear.eqns):
        linear = quiet(linear, False)
    return None if needed else linear
