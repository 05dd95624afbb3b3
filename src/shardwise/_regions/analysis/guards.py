"""Find each `equinox.error_if`: a `cond` on whether any of a batch fails."""

from jax.extend.core import Jaxpr, JaxprEqn

from shardwise._jaxpr.control import view_cond
from shardwise._jaxpr.guards import error_callback
from shardwise._jaxpr.nesting import (
    cached_per_jaxpr,
    children,
    primitives_in,
    variables,
)

_CHECK = "branched_error_if_impl"  # The name of the `jit` around an `error_if`.


def raising_callback(eqn: JaxprEqn) -> JaxprEqn | None:
    """The callback of `eqn`, if it is an `error_if` whose branches do no other work."""
    if eqn.primitive.name != "cond":
        return None
    passing, *others = view_cond(eqn.params, eqn.invars).branches
    if len(others) != 1 or passing.eqns or not (callback := error_callback(others[0])):
        return None
    direct = set(others[0].jaxpr.invars).issuperset(variables(callback.invars))
    return callback if direct else None


def is_guard(eqn: JaxprEqn) -> bool:
    return raising_callback(eqn) is not None


def holds_guard(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is an `error_if`, or has one inside."""
    return is_guard(eqn) or any(map(_has_guard, children(eqn)))


@cached_per_jaxpr
def _has_guard(jaxpr: Jaxpr) -> bool:
    return any(map(holds_guard, jaxpr.eqns))


def gives_nan(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is an `error_if` that spoils its value, rather than raise."""
    checks = eqn.params.get("name") == _CHECK and "cond" in primitives_in(eqn)
    return checks and not holds_guard(eqn)
