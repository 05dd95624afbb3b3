"""Keep members apart where Equinox's `unvmap_*` would pool them under vmap.

A kernel takes each pool over one member. For XLA we put that meaning in the jaxpr,
so a branch that a pool steers is taken by the members that would take it alone. A
pool still covers all members where:

- its value goes to the member's results, or to callbacks and nowhere else;
- it steers a collective, which needs every member;
- it is a library's, and keeps one of Equinox's loops in step. That spares a select on
  the loop's buffers at each trip, but finished members make false steps, so nothing
  may notice those.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain

import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from shardwise._compat import lowering_function, weakref_lru_cache
from shardwise._jaxpr.control import CONTROL_FLOW, callee, view_cond
from shardwise._jaxpr.editing import build, inline
from shardwise._jaxpr.nesting import (
    children,
    constants_of,
    equations,
    map_children,
    primitives_in,
    variables,
)
from shardwise._jaxpr.tracing import retrace
from shardwise._jaxpr.types import AxisName, PyTree, avals_of

from ..analysis.callbacks import callbacks_for_all, seen_by_host_alone
from ..analysis.hazards import may_hang, may_keep_step, skips_a_loop
from ..analysis.pools import DECLARATION, POOLS, is_counter, only_saves_work
from ..analysis.variation import meetings_in
from .calls import by_platform, flattened, taking_branch

_ALONE: dict[str, Callable[[Array], Array]] = {
    "unvmap_any": jnp.any,
    "unvmap_all": jnp.all,
    "unvmap_max": jnp.max,
    DECLARATION: lambda x: x,
}
# These hold their `error_if`s and loops where only the function that lowers them runs.
_SOLVES = frozenset({"linear_solve", "custom_linear_solve"})


def _is_sealed(eqn: JaxprEqn) -> bool:
    """Whether `eqn` has an inside that a plan cannot open as it stands."""
    return eqn.primitive.name in _SOLVES or by_platform(eqn)


def _concerned(eqn: JaxprEqn) -> bool:
    """Whether `eqn` may hold a pool, or seals in a loop that some members skip."""
    if not primitives_in(eqn).isdisjoint({*_ALONE, "linear_solve"}):  # Lineax's.
        return True
    nested = equations(*children(eqn)) if may_hang(eqn) else ()
    return any(_is_sealed(e) and skips_a_loop(e) for e in chain([eqn], nested))


def _body(eqn: JaxprEqn, axis: AxisName, platform: str) -> ClosedJaxpr | None:
    """What `eqn` runs on `platform`, if it is a call or can be unsealed."""
    if eqn.primitive.name in _SOLVES and (solve := lowering_function(eqn.primitive)):
        return _traced(eqn, partial(solve, **eqn.params), axis)
    # An export for several platforms has to keep the choice.
    if by_platform(eqn) and "/" not in platform:
        choices = view_cond(eqn.params, eqn.invars).platforms or ()
        cases = (i for i, names in enumerate(choices) if not names or platform in names)
        return next((taking_branch(eqn, case) for case in cases), None)
    return callee(eqn)


def _pooled(jaxpr: Jaxpr, axis: AxisName, in_step: bool, results: bool) -> set[Var]:
    """The variables in which a pool must cover all members."""
    values = set(variables(jaxpr.outvars) if results else ())
    counters: set[Var] = set()  # What Equinox's loops count and decide by.
    for eqn in reversed(jaxpr.eqns):
        name, inputs = eqn.primitive.name, variables(eqn.invars)
        if name == "cond":
            values.update(variables(eqn.invars[:1]) if meetings_in(eqn, axis) else ())
            continue
        if name not in CONTROL_FLOW and values.intersection(eqn.outvars):
            values.update(inputs)
        if (in_step and DECLARATION in primitives_in(eqn)) or (
            name not in CONTROL_FLOW and counters.intersection(eqn.outvars)
        ):
            counters.update(filter(is_counter, inputs))
    # A user's pool can have the very form of a library's, and yet change a value.
    counters -= {
        var
        for eqn in jaxpr.eqns
        if eqn.primitive.name in POOLS and not only_saves_work(eqn)
        for var in eqn.outvars
    }
    return values | counters | seen_by_host_alone(jaxpr)


def _traced(eqn: JaxprEqn, f: Callable[..., PyTree], axis: AxisName) -> ClosedJaxpr:
    return retrace(f, avals_of(eqn.invars), axis, 1)


@weakref_lru_cache
def _separated(
    closed: ClosedJaxpr, axis: AxisName, platform: str, in_step: bool, results: bool
) -> ClosedJaxpr:
    def nested(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.name not in CONTROL_FLOW or not _concerned(eqn):
            return eqn
        # The result of this test decides whether the loop's collectives happen.
        shared = eqn.params.get("cond_jaxpr") if meetings_in(eqn, axis) else None
        rewrite = lambda j: _separated(j, axis, platform, in_step, j is shared)
        return eqn.replace(params=map_children(eqn, rewrite))

    flat = flattened(closed, _concerned, lambda eqn: _body(eqn, axis, platform))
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


def separated(
    closed: ClosedJaxpr, axis: AxisName, platform: str, results: bool
) -> ClosedJaxpr:
    """The member `closed`, with each pool made its own unless it must cover them all.

    `results` says whether it must where its value goes to the member's results.
    """
    if not any(map(_concerned, closed.eqns)):
        return closed
    # One choice for the whole member: a loop's way back must match its way forward.
    return _separated(closed, axis, platform, may_keep_step(closed.jaxpr), results)
