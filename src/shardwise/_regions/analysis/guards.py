"""Make `equinox.error_if` report its member when the member runs through XLA.

A kernel does this by itself. Under vmap the check is a `cond` on whether any member
fails, around a callback that raises. We take the member's own predicate from before
that reduction, and hand it to a `fault` equation that the executor records.
"""

from collections.abc import Callable
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, jaxprs_in_params

from shardwise import _compat, _compiler
from shardwise._compat import weakref_lru_cache
from shardwise._jaxpr.editing import build
from shardwise._jaxpr.nesting import constants_of, variables

# Its operands are a predicate and the index of a message. It is never bound.
fault_p = Primitive("fault")
fault_p.multiple_results = True

_REDUCING = frozenset({"convert_element_type", "unvmap_any", "unvmap_max"})


def _raising(eqn: JaxprEqn) -> JaxprEqn | None:
    """The callback of an `error_if`, whose branches do no other work."""
    if eqn.primitive.name != "cond" or len(eqn.params["branches"]) != 2:
        return None
    passing, failing = eqn.params["branches"]
    callback = None if passing.eqns else _compiler.error_callback(failing)
    if callback is None:
        return None
    direct = set(failing.jaxpr.invars).issuperset(variables(callback.invars))
    return callback if direct else None


def is_guard(eqn: JaxprEqn) -> bool:
    return _raising(eqn) is not None


def holds_guard(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is an `error_if`, or has one inside."""
    return is_guard(eqn) or any(map(_has_guard, jaxprs_in_params(eqn.params)))


@weakref_lru_cache
def _has_guard(jaxpr: Any) -> bool:
    return any(map(holds_guard, jaxpr.eqns))


def expose_guards(
    closed: ClosedJaxpr, wanted: Callable[[JaxprEqn], bool]
) -> ClosedJaxpr:
    """Replace each `wanted` `error_if` among the equations of `closed` by a `fault`."""
    made_by = {var: eqn for eqn in closed.eqns for var in eqn.outvars}
    renamed: dict[Any, Any] = {}

    def read(atom: Any) -> Any:
        return atom if isinstance(atom, Literal) else renamed.get(atom, atom)

    def unreduced(atom: Any) -> Any:
        eqn = None if isinstance(atom, Literal) else made_by.get(atom)
        if eqn is None or eqn.primitive.name not in _REDUCING:
            return read(atom)
        (operand,) = eqn.invars
        is_cast = eqn.primitive.name == "convert_element_type"
        return unreduced(operand) if is_cast else read(operand)

    def outside(atom: Any, branch: ClosedJaxpr, eqn: JaxprEqn) -> Any:
        if isinstance(atom, Literal):
            return atom
        return eqn.invars[1 + branch.jaxpr.invars.index(atom)]

    eqns = []
    for eqn in closed.eqns:
        callback = _raising(eqn)
        if callback is None or not wanted(eqn):
            eqns.append(eqn.replace(invars=list(map(read, eqn.invars))))
            continue
        passing, failing = eqn.params["branches"]
        detail = outside(callback.invars[0], failing, eqn)
        eqns.append(
            eqn.replace(
                primitive=fault_p,
                invars=[unreduced(eqn.invars[0]), unreduced(detail)],
                outvars=[],
                params={"callback": _compat.callback_function(callback)},
            )
        )
        passed = (read(outside(atom, passing, eqn)) for atom in passing.jaxpr.outvars)
        renamed.update(zip(eqn.outvars, passed))
    jaxpr = closed.jaxpr
    outvars = list(map(read, jaxpr.outvars))
    return build(jaxpr, constants_of(closed), jaxpr.invars, eqns, outvars)
