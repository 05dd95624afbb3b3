"""Take JAX's varying-axis types off a trace, and keep what they made it compute.

Without types, each shard holds a part of every cotangent and the parts are summed at
the end. That is right whichever values vary, so it cures what `mistyping` finds.
"""

from collections.abc import Callable, Sequence
from typing import cast

import jax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn
from jax.ref import AbstractRef

from shardwise import _compat
from shardwise._compat import ClosedJaxpr
from shardwise._jaxpr.collectives import ASYNCHRONOUS
from shardwise._jaxpr.interpreter import (
    Rule,
    bind,
    by_primitive,
    evaluate,
    restage,
    unsharded_params,
)
from shardwise._jaxpr.nesting import map_children, primitives
from shardwise._jaxpr.types import Aval, avals_of, with_mesh

from .staged_rule import BackwardRule, Cotangent, Pulled, StagedRule

# Primitives that mean nothing without types, or that hold types of their own.
_NEED_TYPES = ASYNCHRONOUS | {
    *("pallas_call", "shard_map", "preduced", "vary_unreduced_cast"),
    *("all_gather_reduced", "unreduced_psum", "unreduced_reduce_scatter"),
}


def can_untype(jaxpr: Jaxpr) -> bool:
    """Whether `map_untyped` can deal with this body."""
    return not jaxpr.is_high and primitives(jaxpr).isdisjoint(_NEED_TYPES)


def map_untyped(eqn: JaxprEqn, args: Sequence[Array]) -> list[Array]:
    """Apply a checked `shard_map` equation as an unchecked one."""
    params = eqn.params
    return jax.shard_map(
        lambda *blocks: evaluate(params["jaxpr"], blocks, _without_types),
        mesh=params["mesh"],
        in_specs=params["in_specs"],
        out_specs=list(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=False,
    )(*args)


def restaged(jaxpr: ClosedJaxpr, rule: Rule[Array]) -> ClosedJaxpr:
    """Trace a jaxpr again by `rule`, under the current mesh with nothing varying."""
    return restage(jaxpr, rule, _untyped_aval)


def _untyped_aval(aval: Aval) -> Aval:
    if isinstance(aval, AbstractRef):
        return aval.update(inner_aval=_untyped_aval(cast(Aval, aval.inner_aval)))
    return with_mesh(aval, jax.sharding.get_abstract_mesh(), frozenset())


def _other(eqn: JaxprEqn, args: list[Array]) -> list[Array]:
    # Callbacks and foreign calls keep their results' types among their parameters.
    def visit(param: object) -> object:
        if type(param) is tuple:
            return tuple(map(visit, param))
        return _untyped_aval(param) if isinstance(param, ShapedArray) else param

    params = map_children(eqn, lambda child: restaged(child, _without_types))
    return bind(eqn, args, **{name: visit(param) for name, param in params.items()})


def _cast(eqn: JaxprEqn, args: list[Array]) -> list[Array]:
    # The mark tells `backward_rules` which values JAX had made each shard's own.
    for axis in eqn.params["axes"]:
        args = checkpoint_name(args, f"{_compat.CAST}{axis}")
    return args


def _sum(eqn: JaxprEqn, args: list[Array]) -> list[Array]:
    return lax.psum(args, eqn.params["axes"])


def _gather(eqn: JaxprEqn, args: list[Array]) -> list[Array]:
    dim, tiled = eqn.params["all_gather_dimension"], eqn.params["tiled"]
    return lax.all_gather(args, eqn.params["axis_name"], axis=dim, tiled=tiled)


def _custom_rule(eqn: JaxprEqn, args: list[Array]) -> list[Array]:
    """Rules are traced late: trace them with the types they were given, as JAX does."""
    returned = []

    def forward(trace: Callable[[], ClosedJaxpr], _: Sequence[bool]) -> ClosedJaxpr:
        with _compat.with_variance_types():
            typed = trace()
        returned[:] = typed.out_avals
        return restaged(typed, _without_types)

    def backward(rule: BackwardRule, values: Sequence[Cotangent]) -> Pulled:
        avals = _compat.residuals_of(eqn, avals_of(eqn.invars), returned)
        avals += [var.aval.to_tangent_aval() for var in eqn.outvars]
        with _compat.with_variance_types():
            staged = StagedRule.trace(eqn, rule, values, avals)
        return staged.apply(restaged(staged.jaxpr, _without_types), values)

    wrapped = _compat.with_forward_rule(eqn, forward)
    if eqn.primitive.name == "custom_vjp_call":
        wrapped = _compat.with_backward_rule(wrapped, backward)
    return _other(wrapped, args)


def _for_its_value(eqn: JaxprEqn, args: list[Array]) -> list[Array]:
    eqn = eqn.replace(params=unsharded_params(eqn))
    params = map_children(eqn, lambda child: restaged(child, without_types_or_prints))
    return bind(eqn, args, **params)


_TYPED = {"all_gather_invariant": _gather, "psum_invariant": _sum, "pvary": _cast}
_without_types = by_primitive(
    _TYPED | dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), _custom_rule), _other
)
# Applies an equation for its value alone, with or without a mesh in view.
without_types_or_prints = by_primitive(
    _TYPED | dict.fromkeys(("debug_callback", "debug_print"), lambda eqn, args: []),
    _for_its_value,
)
