"""Give a `custom_vjp` of shared values the sum of all members' cotangents.

vmap calls such a function once, so its backward rule sees that sum. The rule need not
be linear: it may clip or normalise. Applied for each member, it would give another
gradient.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from .._compat import weakref_lru_cache
from .._trace.jaxprs import interpret, map_children, rebind
from .jaxprs import CALLS, Mask, evaluate, inline, primitives_in, trace
from .layout import Layout
from .regions import as_vmap
from .transposition import for_first_member
from .variation import Variation, mask_of, scan_inputs


def _has_custom(eqn: JaxprEqn) -> bool:
    return "custom_vjp_call" in primitives_in(eqn)


def has_custom_vjp(closed: ClosedJaxpr) -> bool:
    return any(map(_has_custom, closed.eqns))


def _with_tangent(f: Callable[[Any], Any], x: Any) -> Any:
    """`x`, with `f` applied to its tangent."""
    if not jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact):
        return x
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], f(tangents[0])))
    return identity(x)


def _once_for_all(eqn: JaxprEqn, args: Sequence[Any], axis: Hashable) -> list[Any]:
    """Going backward: sum the cotangents, apply the rule, and keep one member's."""
    args = [_with_tangent(lambda t: for_first_member(t, axis), x) for x in args]
    return [_with_tangent(lambda t: lax.psum(t, axis), x) for x in rebind(eqn, args)]


def _is_plain_call(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return name in CALLS and not name.startswith("custom_")


def _rule_for(
    eqn: JaxprEqn, own: Mask, axis: Hashable, size: int
) -> Callable[[Sequence[Any]], Sequence[Any]] | None:
    """What to run in place of `eqn`, which holds a `custom_vjp`, if anything."""
    name, analysis = eqn.primitive.name, Variation(axis, pooled=True)
    if not any(own + analysis.of_equation(eqn, own)):
        return lambda args: _once_for_all(eqn, args, axis)
    if name == "ensemble":  # Its shared values may be shared by our members too.
        avals = [atom.aval for atom in eqn.invars]
        plain = trace(as_vmap(**eqn.params), avals, axis, size)
        new = with_shared_rules(plain, own, axis, size)
        return None if new is plain else lambda args: evaluate(new, *args)
    if name == "scan":
        inner = scan_inputs(eqn, own, analysis)
    elif name == "cond" and not own[0]:  # Otherwise vmap copies its operands.
        inner = own[1:]
    else:
        return None
    params = map_children(eqn, lambda j: with_shared_rules(j, inner, axis, size))
    return None if params == eqn.params else lambda args: rebind(eqn, args, **params)


@weakref_lru_cache
def _rewritten(
    closed: ClosedJaxpr, mapped: Mask, axis: Hashable, size: int
) -> ClosedJaxpr | None:
    flat = inline(closed, lambda eqn: _is_plain_call(eqn) and _has_custom(eqn))
    varying, rules = set(compress(flat.jaxpr.invars, mapped)), {}
    for eqn in flat.eqns:
        own = mask_of(eqn.invars, varying)
        results = Variation(axis, pooled=True).of_equation(eqn, own)
        varying.update(compress(eqn.outvars, results))
        if _has_custom(eqn) and (rule := _rule_for(eqn, own, axis, size)):
            rules[id(eqn)] = rule
    if not rules:
        return None

    def run(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        return rules[id(eqn)](args) if id(eqn) in rules else rebind(eqn, args)

    return trace(lambda *xs: interpret(flat, xs, run), closed.in_avals, axis, size)


def with_shared_rules(
    closed: ClosedJaxpr, mapped: Mask, axis: Hashable, size: int
) -> ClosedJaxpr:
    """`closed`, to be differentiated as it is under vmap. Its results are the same.

    It is the same object if it has no `custom_vjp` of shared values.
    """
    if size < 2 or not has_custom_vjp(closed):
        return closed
    return _rewritten(closed, mapped, axis, size) or closed


def has_shared_rules(closed: ClosedJaxpr, layout: Layout) -> bool:
    """Whether a `custom_vjp` must see the sum of several members' cotangents."""
    rewritten = with_shared_rules(closed, layout.mapped, layout.axis, layout.size)
    return rewritten is not closed
