"""Calls to the host, and whether each is for one member or for all."""

from jax.extend.core import Jaxpr, JaxprEqn, Var

from shardwise._compat import callback_function
from shardwise._jaxpr.control import CALLBACKS, CONTROL_FLOW
from shardwise._jaxpr.nesting import cached_per_jaxpr, children, has_effects, variables
from shardwise._jaxpr.types import avals_of, is_inexact

from .guards import is_guard
from .pools import DECLARATION, POOLS

# The `vmap_method`s of a callback that takes a whole batch.
_BATCHING = "expand_dims", "broadcast_all", "legacy_vectorized"
_METERS = "diffrax._progress_meter", "equinox.internal._progress_meter"


def calls_host(eqn: JaxprEqn) -> bool:
    """Whether `eqn` holds an effect or a callback, other than an `error_if`'s."""
    if has_effects(eqn) or eqn.primitive.name in CALLBACKS:
        return True
    return not is_guard(eqn) and any(map(_calls_host, children(eqn)))


@cached_per_jaxpr
def _calls_host(jaxpr: Jaxpr) -> bool:
    return any(map(calls_host, jaxpr.eqns))


def is_callback(eqn: JaxprEqn) -> bool:
    """Whether `eqn` itself calls the host."""
    return calls_host(eqn) and not children(eqn)


def takes_batches(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is meant to get many members in one call."""
    has_rule = eqn.primitive.name == "custom_vmap_call"
    batching = has_rule or eqn.params.get("vmap_method") in _BATCHING
    return batching and not has_effects(eqn)


def is_meters_step(eqn: JaxprEqn) -> bool:
    """Whether `eqn` shows a fraction on a library's meter, and returns the meter."""
    if eqn.primitive.name != "pure_callback":
        return False
    operands = [(aval.shape, aval.dtype) for aval in avals_of(eqn.invars)]
    results = [(aval.shape, aval.dtype) for aval in avals_of(eqn.outvars)]
    fits = len(operands) == 2 and not operands[0][0] and results == operands[1:]
    return fits and getattr(callback_function(eqn), "__module__", None) in _METERS


def _only_reports(eqn: JaxprEqn, jaxpr: Jaxpr, read: set[Var]) -> bool:
    """Whether a callback gives the member nothing to compute with.

    A progress meter's step hands on the number of its bar, to keep the calls in order.
    """
    handles = [v.aval for v in variables(eqn.invars) if v in jaxpr.invars]
    return all(
        var not in read and not is_inexact(var.aval) and var.aval in handles
        for var in eqn.outvars
    )


def seen_by_host_alone(jaxpr: Jaxpr) -> set[Var]:
    """The variables that go to callbacks, and bear on none of the member's values."""
    seen: set[Var] = set()
    felt = set(variables(jaxpr.outvars))
    read: set[Var] = set()
    for eqn in reversed(jaxpr.eqns):
        inputs = variables(eqn.invars)
        if is_callback(eqn):
            (seen if _only_reports(eqn, jaxpr, read) else felt).update(inputs)
        elif eqn.primitive.name in CONTROL_FLOW or not felt.isdisjoint(eqn.outvars):
            felt.update(inputs)
        elif not seen.isdisjoint(eqn.outvars):
            seen.update(inputs)
        read.update(inputs)
    return seen - felt


def callbacks_for_all(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The callbacks that are written to serve a whole batch, as a progress meter's are.

    They report a result of `unvmap_*`, or their own is declared `nonbatchable`.
    """
    reported = seen_by_host_alone(jaxpr)
    pooled: set[Var] = set()
    declared: set[Var] = set()
    for eqn in jaxpr.eqns:
        inputs = variables(eqn.invars)
        if eqn.primitive.name in POOLS or (inputs and pooled.issuperset(inputs)):
            pooled.update(reported.intersection(eqn.outvars))
        if eqn.primitive.name == DECLARATION:
            declared.update(inputs)
    return [
        eqn
        for eqn in filter(is_callback, jaxpr.eqns)
        if pooled.intersection(variables(eqn.invars))
        or declared.intersection(eqn.outvars)
    ]
