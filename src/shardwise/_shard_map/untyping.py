"""Take JAX's varying-axis types off a trace, and keep what they made it compute.

Without types, each shard holds a part of every cotangent and the parts are summed at
the end. That is right whichever values vary, so it cures what `mistyping` finds.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn
from jax.ref import AbstractRef

from shardwise import _compat
from shardwise._compat import ClosedJaxpr
from shardwise._jaxpr.collectives import ASYNCHRONOUS
from shardwise._jaxpr.interpreter import Rule, bind, evaluate, restage, unsharded_params
from shardwise._jaxpr.nesting import map_children, primitives
from shardwise._jaxpr.types import with_mesh

from .backward_rules import StagedRule

# Primitives that mean nothing without types, or that hold types of their own.
_NEED_TYPES = ASYNCHRONOUS | {
    *("pallas_call", "shard_map", "preduced", "vary_unreduced_cast"),
    *("all_gather_reduced", "unreduced_psum", "unreduced_reduce_scatter"),
}


def can_untype(jaxpr: Jaxpr) -> bool:
    """Whether `map_untyped` can deal with this body."""
    return not jaxpr.is_high and primitives(jaxpr).isdisjoint(_NEED_TYPES)


def map_untyped(eqn: JaxprEqn, args: Sequence) -> list:
    """Apply a checked `shard_map` equation as an unchecked one."""
    params = eqn.params
    return jax.shard_map(
        lambda *blocks: evaluate(params["jaxpr"], blocks, _equation),
        mesh=params["mesh"],
        in_specs=params["in_specs"],
        out_specs=list(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=False,
    )(*args)


def _untyped_aval(aval: Any) -> Any:
    if isinstance(aval, AbstractRef):
        return aval.update(inner_aval=_untyped_aval(aval.inner_aval))
    return with_mesh(aval, jax.sharding.get_abstract_mesh(), frozenset())


def _untyped(jaxpr: Jaxpr | ClosedJaxpr) -> Any:
    return restaged(jaxpr, _equation)


def restaged(jaxpr: Jaxpr | ClosedJaxpr, rule: Rule) -> Any:
    """Trace a jaxpr again by `rule`, under the current mesh with nothing varying."""
    return restage(jaxpr, rule, _untyped_aval)


def _equation(eqn: JaxprEqn, args: list) -> Sequence:
    return _RULES.get(eqn.primitive.name, _other)(eqn, args)


def without_types_or_prints(eqn: JaxprEqn, args: list) -> Sequence:
    """Apply an equation for its value alone, with or without a mesh in view."""
    if eqn.primitive.name in ("debug_callback", "debug_print"):
        return []
    if eqn.primitive.name in ("all_gather_invariant", "psum_invariant", "pvary"):
        return _equation(eqn, args)
    eqn = eqn.replace(params=unsharded_params(eqn))
    params = map_children(eqn, lambda child: restaged(child, without_types_or_prints))
    return bind(eqn, args, **params)


def _other(eqn: JaxprEqn, args: list) -> list:
    def visit(param):
        if type(param) is tuple:
            return tuple(map(visit, param))
        return _untyped_aval(param) if isinstance(param, ShapedArray) else param

    params = map_children(eqn, _untyped)
    return bind(eqn, args, **{name: visit(param) for name, param in params.items()})


def _cast(eqn: JaxprEqn, args: list) -> list:
    for axis in eqn.params["axes"]:
        args = checkpoint_name(args, f"{_compat.CAST}{axis}")
    return args


def _sum(eqn: JaxprEqn, args: list) -> list:
    return lax.psum(args, eqn.params["axes"])


def _gather(eqn: JaxprEqn, args: list) -> list:
    dim, tiled = eqn.params["all_gather_dimension"], eqn.params["tiled"]
    return lax.all_gather(args, eqn.params["axis_name"], axis=dim, tiled=tiled)


def _custom_rule(eqn: JaxprEqn, args: list) -> list:
    """Rules are traced late: trace them with the types they were given, as JAX does."""
    operands, returned = [atom.aval for atom in eqn.invars], []

    def forward(trace: Callable, _: Sequence) -> ClosedJaxpr:
        with _compat.with_variance_types():
            typed = trace()
        returned[:] = typed.out_avals
        return _untyped(typed)

    def backward(rule: Callable, values: Sequence) -> tuple:
        avals = _compat.residuals_of(eqn, operands, returned)
        avals += [var.aval.to_tangent_aval() for var in eqn.outvars]
        with _compat.with_variance_types():
            staged = StagedRule.trace(eqn, rule, values, avals)
        return staged.apply(_untyped(staged.jaxpr), values)

    wrapped = _compat.with_forward_rule(eqn, forward)
    if eqn.primitive.name == "custom_vjp_call":
        wrapped = _compat.with_backward_rule(wrapped, backward)
    return _other(wrapped, args)


_RULES = {
    "all_gather_invariant": _gather,
    "custom_jvp_call": _custom_rule,
    "custom_vjp_call": _custom_rule,
    "psum_invariant": _sum,
    "pvary": _cast,
}
