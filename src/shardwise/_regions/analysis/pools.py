"""Keep members apart where Equinox's `unvmap_*` would pool them under vmap.

A kernel takes each pool over one member. For XLA we put that meaning in the jaxpr,
so a branch that a pool steers is taken by the members that would take it alone. A
pool still covers all members where:

- its value goes to the member's results, or to callbacks and nowhere else;
- it steers a collective, which needs every member;
- it keeps one of Equinox's loops in step. That spares a select on the loop's buffers
  at each trip, but finished members make false steps, so nothing may notice those.
"""

from collections.abc import Callable, Hashable, Set

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params

from shardwise._compat import lowering_function, weakref_lru_cache
from shardwise._jaxpr.control import CONTROL_FLOW, callee
from shardwise._jaxpr.editing import build, inline
from shardwise._jaxpr.nesting import (
    constants_of,
    has_effects,
    map_children,
    primitives_in,
    variables,
)
from shardwise._jaxpr.tracing import retrace

from .guards import holds_guard, is_guard
from .hazards import callbacks_for_all, is_callback, is_pooled_loop, seen_by_host_alone
from .variation import POOLS, collectives_in

_ALONE: dict[str, Callable[[Array], Array]] = {
    "unvmap_any": jnp.any,
    "unvmap_all": jnp.all,
    "unvmap_max": jnp.max,
    "nonbatchable": lambda x: x,
}
# Lineax's solve has its `error_if` and its loops in the function that lowers it.
_HIDING = "linear_solve"
_CHECK = "branched_error_if_impl"  # The name of the `jit` around an `error_if`.
_NESTING = frozenset({*CONTROL_FLOW, "custom_linear_solve"})


def _concerned(eqn: JaxprEqn) -> bool:
    return not primitives_in(eqn).isdisjoint({*_ALONE, _HIDING})


@weakref_lru_cache
def _notices_false_steps(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` may call the host, fail or hang for a finished member."""
    for_all = set(map(id, callbacks_for_all(jaxpr)))
    return any(
        is_guard(eqn)
        or (is_callback(eqn) and id(eqn) not in for_all)
        or (eqn.primitive.name == "while" and not is_pooled_loop(eqn))
        or any(map(_notices_false_steps, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _decided_by(jaxpr: Jaxpr, names: Set[str]) -> set[Var]:
    """The flags and counts that are computed from results of the primitives `names`."""
    found: set[Var] = set()
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        reads = name not in CONTROL_FLOW and found.intersection(variables(eqn.invars))
        if reads or name in names:
            found.update(filter(_is_counter, eqn.outvars))
    return found


@weakref_lru_cache
def may_keep_step(jaxpr: Jaxpr) -> bool:
    """Whether finished members can go along unnoticed in all of Equinox's loops."""
    # The "bounded" kind is a scan of branches on such a predicate.
    declared = _decided_by(jaxpr, POOLS) & _decided_by(jaxpr, {"nonbatchable"})
    for eqn in jaxpr.eqns:
        inner = list(jaxprs_in_params(eqn.params))
        index = variables(eqn.invars[:1]) if eqn.primitive.name == "cond" else ()
        pooled = is_pooled_loop(eqn) or declared.intersection(index)
        if pooled and any(map(_notices_false_steps, inner)):
            return False
        if not all(map(may_keep_step, inner)):
            return False
    return True


def _talks(eqn: JaxprEqn, axis: Hashable) -> bool:
    return any(e.primitive.name != "axis_index" for e in collectives_in(eqn, axis))


def _pooled(jaxpr: Jaxpr, axis: Hashable, in_step: bool, results: bool) -> set[Var]:
    """The variables in which a pool must cover all members."""
    values = set(variables(jaxpr.outvars) if results else ())
    counters: set[Var] = set()  # What Equinox's loops count and decide by.
    for eqn in reversed(jaxpr.eqns):
        name, inputs = eqn.primitive.name, variables(eqn.invars)
        if name == "cond":
            values.update(variables(eqn.invars[:1]) if _talks(eqn, axis) else ())
            continue
        if name not in _NESTING and values.intersection(eqn.outvars):
            values.update(inputs)
        if (in_step and "nonbatchable" in primitives_in(eqn)) or (
            name not in _NESTING and counters.intersection(eqn.outvars)
        ):
            counters.update(filter(_is_counter, inputs))
    return values | counters | seen_by_host_alone(jaxpr)


def _is_counter(var: Var) -> bool:
    aval = var.aval
    if not isinstance(aval, ShapedArray) or aval.shape:
        return False
    return jnp.issubdtype(aval.dtype, jnp.integer) or aval.dtype == jnp.bool_


def flattened(
    closed: ClosedJaxpr,
    wanted: Callable[[JaxprEqn], bool],
    body_of: Callable[[JaxprEqn], ClosedJaxpr | None] = callee,
) -> ClosedJaxpr:
    """Inline the `wanted` calls, and those in which a pool may only steer."""
    flat = inline(closed, wanted, body_of)
    pooled = _decided_by(flat.jaxpr, POOLS)
    steered = {
        id(eqn)
        for eqn in flat.eqns
        if callee(eqn) is not None and pooled.intersection(variables(eqn.invars))
        if not primitives_in(eqn).isdisjoint(CONTROL_FLOW)
    }
    return flattened(flat, lambda eqn: id(eqn) in steered) if steered else flat


def _traced(eqn: JaxprEqn, f: Callable[..., object], axis: Hashable) -> ClosedJaxpr:
    return retrace(f, [atom.aval for atom in eqn.invars], axis, 1)


@weakref_lru_cache
def _separated(
    closed: ClosedJaxpr, axis: Hashable, in_step: bool, results: bool
) -> ClosedJaxpr:
    def body(eqn: JaxprEqn) -> ClosedJaxpr | None:
        solve = eqn.primitive.name == _HIDING and lowering_function(eqn.primitive)
        if not solve:
            return callee(eqn)
        return _traced(eqn, lambda *args: solve(*args, **eqn.params), axis)

    def nested(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.name not in _NESTING or not _concerned(eqn):
            return eqn
        shared = eqn.params.get("cond_jaxpr") if _talks(eqn, axis) else None
        rewrite = lambda inner: _separated(inner, axis, in_step, inner is shared)
        return eqn.replace(params=map_children(eqn, rewrite))

    flat = flattened(closed, _concerned, body)
    jaxpr = flat.jaxpr
    kept = _pooled(jaxpr, axis, in_step, results)
    served = {var for eqn in callbacks_for_all(jaxpr) for var in eqn.outvars}

    def alone(eqn: JaxprEqn) -> bool:
        if eqn.primitive.name == "nonbatchable":  # It marks a callback for all.
            return served.isdisjoint(variables(eqn.invars))
        return eqn.primitive.name in POOLS and kept.isdisjoint(eqn.outvars)

    eqns = list(map(nested, jaxpr.eqns))
    return inline(
        build(jaxpr, constants_of(flat), jaxpr.invars, eqns, jaxpr.outvars),
        alone,
        lambda eqn: _traced(eqn, _ALONE[eqn.primitive.name], axis),
    )


def separated(closed: ClosedJaxpr, axis: Hashable, results: bool) -> ClosedJaxpr:
    """The member `closed`, with each pool made its own unless it must cover them all.

    `results` says whether it must where its value goes to the member's results.
    """
    if not any(map(_concerned, closed.eqns)):
        return closed
    # One choice for the whole member: a loop's way back must match its way forward.
    return _separated(closed, axis, may_keep_step(closed.jaxpr), results)


@weakref_lru_cache
def disturbed_by_vmap(jaxpr: Jaxpr, everyone: bool = True) -> bool:
    """Whether plain vmap could give a member an effect or an error that is not its own.

    `everyone` says that all members reach `jaxpr`.
    """
    for_all = set(map(id, callbacks_for_all(jaxpr)))

    def disturbed(eqn: JaxprEqn) -> bool:
        if is_guard(eqn) or is_callback(eqn):
            matters = is_guard(eqn) or has_effects(eqn)
            return matters and not everyone and id(eqn) not in for_all
        if eqn.params.get("name") == _CHECK and not holds_guard(eqn):
            return "cond" in primitives_in(eqn)  # It gives NaN, rather than raise.
        inside = everyone and eqn.primitive.name not in ("cond", "while")
        return any(disturbed_by_vmap(j, inside) for j in jaxprs_in_params(eqn.params))

    return any(map(disturbed, jaxpr.eqns))
