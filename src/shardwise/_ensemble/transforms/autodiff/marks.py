"""Identities that only matter to a derivative."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from shardwise._jaxpr.control import callee
from shardwise._jaxpr.editing import build, inline
from shardwise._jaxpr.nesting import constants_of, map_children, primitives
from shardwise._jaxpr.types import AxisName, avals_of, is_inexact

# Its result is each member's own, and so is that result's tangent. The tangent of
# `x + w` with respect to a shared `w` would otherwise look shared, where vmap's is not.
own_p = Primitive("own")
own_p.def_abstract_eval(lambda aval: aval)
ad.primitive_jvps[own_p] = lambda primals, tangents: (*primals, own_p.bind(*tangents))
ad.primitive_transposes[own_p] = lambda cotangent, _: [cotangent]
batching.defvectorized(own_p)
mlir.register_lowering(own_p, mlir.lower_fun(lambda x: x, multiple_results=False))

# It applies `f` to its tangent. It is never lowered: see `unmarked`.
_once_p = Primitive("on_tangent")
_once_p.def_abstract_eval(lambda aval, f: aval)
ad.primitive_jvps[_once_p] = lambda primals, tangents, f: (*primals, f(*tangents))


def for_first_member(x: Array, axis: AxisName) -> Array:
    """Zero for the other members. The transpose makes shares of a total."""
    return lax.select(lax.axis_index(axis) == 0, x, jnp.zeros_like(x))


def on_tangent(f: Callable[..., Array], x: Array, *args: AxisName) -> Array:
    """`x`, whose tangent the next `jvp` replaces by `f(tangent, *args)`."""
    if not is_inexact(jax.typeof(x)):
        return x
    return _once_p.bind(x, f=lambda tangent: f(tangent, *args))


def with_own_tangent(x: Array) -> Array:
    """`x`, which may be shared, with a tangent that counts as each member's own."""
    return on_tangent(own_p.bind, x)


def mark_this_rule() -> None:
    """Say, first thing in a `custom_vjp`'s body, that only the next `jvp` needs it."""
    _once_p.bind(False, f=None)


def _marked_body(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """What a mark or a marked `custom_vjp` computes."""
    if eqn.primitive is _once_p:
        return jax.make_jaxpr(lambda x: x)(*avals_of(eqn.invars))
    body = callee(eqn) if eqn.primitive.name == "custom_vjp_call" else None
    return body if body and body.eqns and body.eqns[0].primitive is _once_p else None


def unmarked(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Drop the marks that a `jvp` did not use, or a second would find them twice."""
    if _once_p.name not in primitives(closed.jaxpr):
        return closed
    flat = inline(closed, lambda _: True, _marked_body)
    eqns = [eqn.replace(params=map_children(eqn, unmarked)) for eqn in flat.eqns]
    body = flat.jaxpr
    return build(body, constants_of(flat), body.invars, eqns, body.outvars)
