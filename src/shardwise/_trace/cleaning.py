"""Remove the meshes that find their way into a trace: a pmap's and a closure's."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from shardwise import _compat_spmd as compat
from shardwise._trace.jaxprs import (
    children,
    equations,
    interpret,
    is_jaxpr,
    opened,
    rebind,
)
from shardwise._trace.types import constrains_layout, has_mesh, is_key, plain_type


def is_pmap(eqn: JaxprEqn) -> bool:
    """Whether an equation is the unchecked 1-D `shard_map` that `jax.pmap` makes."""
    if eqn.primitive.name != "shard_map" or eqn.params["check_vma"]:
        return False
    return len(eqn.params["mesh"].axis_names) == 1


def needs_cleaning(jaxpr: Jaxpr) -> bool:
    """Whether a jaxpr has a pmap, or types that would constrain a layout."""
    return any(
        is_pmap(eqn) or any(constrains_layout(atom.aval) for atom in eqn.invars)
        for eqn in equations(jaxpr)
    )


def cleaned(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """`jaxpr`, cleaned if it needs to be."""
    return clean(jaxpr) if needs_cleaning(jaxpr.jaxpr) else jaxpr


def clean(jaxpr: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
    """Trace a jaxpr again with plain types, and with each pmap as a vmap."""
    body = opened(jaxpr)
    avals = [plain_type(var.aval) for var in body.invars]
    return compat.stage(lambda *args: _evaluate(jaxpr, args), avals, body.debug_info)


def _evaluate(jaxpr: Jaxpr | ClosedJaxpr, args: Sequence) -> list:
    return [_off_mesh(out) for out in interpret(jaxpr, args, _clean_equation)]


def _off_mesh(value: Any) -> Any:
    """Fetch a constant that an inner `jit` holds, as lowering would do anyway."""
    aval = jax.typeof(value)
    if isinstance(value, jax.core.Tracer) or not has_mesh(aval):
        return value
    if not is_key(aval):
        return np.asarray(value)
    with jax.ensure_compile_time_eval():
        words = np.asarray(jax.random.key_data(value))
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(value))


def _clean_equation(eqn: JaxprEqn, args: list) -> Sequence:
    args = [_off_mesh(arg) for arg in args]
    if is_pmap(eqn):
        return _pmap_as_vmap(eqn, args)
    if not any(map(_mentions_mesh, children(eqn))):
        return rebind(eqn, args)
    return rebind(eqn, args, **{k: _clean_param(v) for k, v in eqn.params.items()})


def _mentions_mesh(jaxpr: Jaxpr) -> bool:
    return any(has_mesh(var.aval) for var in jaxpr.invars + jaxpr.outvars) or any(
        is_pmap(eqn) or any(has_mesh(atom.aval) for atom in eqn.invars)
        for eqn in equations(jaxpr)
    )


def _clean_param(param: Any) -> Any:
    if isinstance(param, ClosedJaxpr):
        return clean(param)
    if isinstance(param, Jaxpr):
        return clean(param).jaxpr
    if isinstance(param, tuple) and any(map(is_jaxpr, param)):
        return getattr(param, "_make", tuple)(map(_clean_param, param))
    return param


def _pmap_as_vmap(eqn: JaxprEqn, args: list) -> list:
    ((name, size),) = eqn.params["mesh"].shape.items()

    def split_dims(specs):
        return [next((d for d, s in enumerate(spec) if s), None) for spec in specs]

    def to_blocks(x, dim):
        return x.reshape(*x.shape[:dim], size, -1, *x.shape[dim + 1 :])

    def from_blocks(x, dim):
        if dim is None:
            return x[0]
        return jax.lax.collapse(jnp.moveaxis(x, 0, dim), dim, dim + 2)

    in_dims = split_dims(eqn.params["in_specs"])
    blocks = [x if d is None else to_blocks(x, d) for x, d in zip(args, in_dims)]
    results = jax.vmap(
        lambda blocks: _evaluate(eqn.params["jaxpr"], blocks),
        in_axes=(in_dims,),
        axis_name=name,
        axis_size=size,
    )(blocks)
    return list(map(from_blocks, results, split_dims(eqn.params["out_specs"])))
