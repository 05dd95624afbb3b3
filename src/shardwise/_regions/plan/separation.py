"""Keep members apart where Equinox's `unvmap_*` would pool them under vmap.

A kernel takes each pool over one member. For XLA we put that meaning in the jaxpr,
so a branch that a pool steers is taken by the members that would take it alone. A
pool still covers all members where:

- its value goes to the member's results, or to callbacks and nowhere else;
- it steers a collective, which needs every member;
- it keeps one of Equinox's loops in step. That spares a select on the loop's buffers
  at each trip, but finished members make false steps, so nothing may notice those.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from shardwise._compat import lowering_function, weakref_lru_cache
from shardwise._jaxpr.control import CONTROL_FLOW, callee
from shardwise._jaxpr.editing import build, inline
from shardwise._jaxpr.nesting import (
    constants_of,
    map_children,
    primitives_in,
    variables,
)
from shardwise._jaxpr.tracing import retrace
from shardwise._jaxpr.types import AxisName, PyTree, avals_of

from ..analysis.callbacks import callbacks_for_all, seen_by_host_alone
from ..analysis.hazards import may_keep_step
from ..analysis.pools import DECLARATION, POOLS, is_counter
from ..analysis.variation import meetings_in
from .calls import flattened

_ALONE: dict[str, Callable[[Array], Array]] = {
    "unvmap_any": jnp.any,
    "unvmap_all": jnp.all,
    "unvmap_max": jnp.max,
    DECLARATION: lambda x: x,
}
# Lineax's solve has its `error_if` and its loops in the function that lowers it.
_HIDING = "linear_solve"
_NESTING = frozenset({*CONTROL_FLOW, "custom_linear_solve"})


def _concerned(eqn: JaxprEqn) -> bool:
    return not primitives_in(eqn).isdisjoint({*_ALONE, _HIDING})


def _pooled(jaxpr: Jaxpr, axis: AxisName, in_step: bool, results: bool) -> set[Var]:
    """The variables in which a pool must cover all members."""
    values = set(variables(jaxpr.outvars) if results else ())
    counters: set[Var] = set()  # What Equinox's loops count and decide by.
    for eqn in reversed(jaxpr.eqns):
        name, inputs = eqn.primitive.name, variables(eqn.invars)
        if name == "cond":
            values.update(variables(eqn.invars[:1]) if meetings_in(eqn, axis) else ())
            continue
        if name not in _NESTING and values.intersection(eqn.outvars):
            values.update(inputs)
        if (in_step and DECLARATION in primitives_in(eqn)) or (
            name not in _NESTING and counters.intersection(eqn.outvars)
        ):
            counters.update(filter(is_counter, inputs))
    return values | counters | seen_by_host_alone(jaxpr)


def _traced(eqn: JaxprEqn, f: Callable[..., PyTree], axis: AxisName) -> ClosedJaxpr:
    return retrace(f, avals_of(eqn.invars), axis, 1)


@weakref_lru_cache
def _separated(
    closed: ClosedJaxpr, axis: AxisName, in_step: bool, results: bool
) -> ClosedJaxpr:
    def body(eqn: JaxprEqn) -> ClosedJaxpr | None:
        solve = eqn.primitive.name == _HIDING and lowering_function(eqn.primitive)
        if not solve:
            return callee(eqn)
        return _traced(eqn, lambda *args: solve(*args, **eqn.params), axis)

    def nested(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.name not in _NESTING or not _concerned(eqn):
            return eqn
        shared = eqn.params.get("cond_jaxpr") if meetings_in(eqn, axis) else None
        rewrite = lambda inner: _separated(inner, axis, in_step, inner is shared)
        return eqn.replace(params=map_children(eqn, rewrite))

    flat = flattened(closed, _concerned, body)
    jaxpr = flat.jaxpr
    kept = _pooled(jaxpr, axis, in_step, results)
    served = {var for eqn in callbacks_for_all(jaxpr) for var in eqn.outvars}

    def alone(eqn: JaxprEqn) -> bool:
        if eqn.primitive.name == DECLARATION:  # It marks a callback for all.
            return served.isdisjoint(variables(eqn.invars))
        return eqn.primitive.name in POOLS and kept.isdisjoint(eqn.outvars)

    eqns = list(map(nested, jaxpr.eqns))
    return inline(
        build(jaxpr, constants_of(flat), jaxpr.invars, eqns, jaxpr.outvars),
        alone,
        lambda eqn: _traced(eqn, _ALONE[eqn.primitive.name], axis),
    )


def separated(closed: ClosedJaxpr, axis: AxisName, results: bool) -> ClosedJaxpr:
    """The member `closed`, with each pool made its own unless it must cover them all.

    `results` says whether it must where its value goes to the member's results.
    """
    if not any(map(_concerned, closed.eqns)):
        return closed
    # One choice for the whole member: a loop's way back must match its way forward.
    return _separated(closed, axis, may_keep_step(closed.jaxpr), results)
