"""Inline the calls that hide what a plan must see."""

from collections.abc import Callable

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from shardwise._jaxpr.control import CONTROL_FLOW, callee, view_cond
from shardwise._jaxpr.editing import build, inline
from shardwise._jaxpr.nesting import constants_of, primitives_in, variables

from ..analysis.pools import POOLS, decided_by


def flattened(
    closed: ClosedJaxpr,
    wanted: Callable[[JaxprEqn], bool],
    body_of: Callable[[JaxprEqn], ClosedJaxpr | None] = callee,
) -> ClosedJaxpr:
    """Inline the `wanted` calls, and those in which a pool may only steer."""
    flat = inline(closed, wanted, body_of)
    # From outside a call, a value that steers looks like one that goes to the results.
    pooled = decided_by(flat.jaxpr, POOLS)
    steered = {
        id(eqn)
        for eqn in flat.eqns
        if callee(eqn) is not None and pooled.intersection(variables(eqn.invars))
        if not primitives_in(eqn).isdisjoint(CONTROL_FLOW)
    }
    return flattened(flat, lambda eqn: id(eqn) in steered) if steered else flat


def by_platform(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a `cond` that chooses its branch when it is lowered."""
    is_cond = eqn.primitive.name == "cond"
    return is_cond and view_cond(eqn.params, eqn.invars).platforms is not None


def taking_branch(eqn: JaxprEqn, case: int) -> ClosedJaxpr:
    """A body to inline for a `cond` that is known to take the branch `case`."""
    branches, _, which, _ = view_cond(eqn.params, eqn.invars)
    consts, body = constants_of(branches[case]), branches[case].jaxpr
    return build(body, consts, [Var(which.aval), *body.invars], body.eqns, body.outvars)
