"""Make `equinox.error_if` report its member when the member runs through XLA.

A kernel does this by itself. Under vmap the check is a `cond` on whether any member
fails, around a callback that raises. We take the member's own predicate from before
that reduction, and hand it to a `fault` equation that the executor records.
"""

from collections.abc import Callable

from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, Var

from shardwise._compat import callback_function
from shardwise._jaxpr.control import view_cond
from shardwise._jaxpr.editing import build, inline
from shardwise._jaxpr.nesting import constants_of
from shardwise._jaxpr.types import Atom

from ..analysis.guards import is_guard, raising_callback
from .calls import taking_branch

# Its operands are a predicate and the index of a message. It is never bound.
fault_p = Primitive("fault")
fault_p.multiple_results = True

_REDUCING = ("unvmap_any", "unvmap_max")  # Of the predicate, and of the index.


def expose_guards(
    closed: ClosedJaxpr, wanted: Callable[[JaxprEqn], bool]
) -> ClosedJaxpr:
    """Replace each `wanted` `error_if` among the equations of `closed` by a `fault`."""
    exposed = {id(eqn) for eqn in closed.eqns if is_guard(eqn) and wanted(eqn)}
    if not exposed:
        return closed
    jaxpr = closed.jaxpr
    made_by = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}

    def unreduced(atom: Atom) -> Atom:
        eqn = made_by.get(atom) if isinstance(atom, Var) else None
        if eqn and eqn.primitive.name == "convert_element_type":  # `cond` takes int32.
            return unreduced(eqn.invars[0])
        return eqn.invars[0] if eqn and eqn.primitive.name in _REDUCING else atom

    def fault(eqn: JaxprEqn, callback: JaxprEqn) -> JaxprEqn:
        (_, failing), _, which, operands = view_cond(eqn.params, eqn.invars)
        detail = callback.invars[0]
        if isinstance(detail, Var):
            detail = operands[failing.jaxpr.invars.index(detail)]
        return eqn.replace(
            primitive=fault_p,
            invars=[unreduced(which), unreduced(detail)],
            outvars=[],
            params={"callback": callback_function(callback)},
        )

    eqns = []
    for eqn in jaxpr.eqns:
        callback = id(eqn) in exposed and raising_callback(eqn)
        eqns += [fault(eqn, callback), eqn] if callback else [eqn]
    checked = build(jaxpr, constants_of(closed), jaxpr.invars, eqns, jaxpr.outvars)
    return inline(checked, lambda e: id(e) in exposed, lambda e: taking_branch(e, 0))
