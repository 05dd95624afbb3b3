"""Rewrite what would not run on a shard as it was traced.

A pmap and a sharded closure each bring a mesh into the trace, and JAX cannot lower
a collective on typed keys.
"""

from typing import cast

import jax
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from shardwise import _compat
from shardwise._compat import ClosedJaxpr

from ..interpreter import evaluate, rebind
from ..nesting import cached_per_jaxpr, children, equations, map_children, opened
from ..types import AnyJaxpr, constrains_layout, has_mesh, is_key, plain_type
from .pmaps import as_vmap, is_pmap

_MOVES = frozenset({"all_gather", "all_to_all", "pbroadcast", "ppermute"})


def _moves_keys(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _MOVES and is_key(eqn.invars[0].aval)


def _only_names_a_mesh(eqn: JaxprEqn) -> bool:
    """Whether this is the cast by which a derivative gets the mesh of a pmap."""
    if eqn.primitive.name != "reshard":
        return False
    target = eqn.params["dst_sharding"]
    mesh = target.mesh
    return (mesh.are_all_axes_auto or mesh.are_all_axes_manual) and not any(target.spec)


def _is_rewritten(eqn: JaxprEqn) -> bool:
    return is_pmap(eqn) or _moves_keys(eqn) or _only_names_a_mesh(eqn)


@cached_per_jaxpr
def needs_cleaning(jaxpr: Jaxpr) -> bool:
    """Whether a jaxpr has anything to rewrite, or types that constrain a layout."""
    constants = [a for eqn in jaxpr.eqns for a in eqn.invars if type(a) is Literal]
    return any(
        constrains_layout(atom.aval)
        for atom in (*jaxpr.constvars, *jaxpr.invars, *constants)
    ) or any(
        _is_rewritten(eqn) or any(map(needs_cleaning, children(eqn)))
        for eqn in jaxpr.eqns
    )


def cleaned(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """`jaxpr`, cleaned if it needs to be."""
    return clean(jaxpr) if needs_cleaning(jaxpr.jaxpr) else jaxpr


def clean(jaxpr: AnyJaxpr) -> ClosedJaxpr:
    """Trace a jaxpr again with plain types, pmaps as vmaps, and keys moved as words."""
    body = opened(jaxpr)

    def run(*args: Array) -> list[Array]:
        return list(map(_off_mesh, evaluate(jaxpr, args, _clean_equation)))

    return _compat.stage(
        run, [plain_type(v.aval) for v in body.invars], body.debug_info
    )


def _off_mesh(value: Array) -> Array:
    """Fetch a constant that an inner `jit` holds, as lowering would do anyway."""
    aval = jax.typeof(value)
    if isinstance(value, Tracer) or not has_mesh(aval):
        return value
    if not is_key(aval):
        return cast(Array, np.asarray(value))
    with jax.ensure_compile_time_eval():
        words = cast(Array, np.asarray(jax.random.key_data(value)))
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(value))


def _clean_equation(eqn: JaxprEqn, args: list[Array]) -> list[Array]:
    args = [_off_mesh(arg) for arg in args]
    if is_pmap(eqn):
        return as_vmap(eqn, args, clean)
    if _only_names_a_mesh(eqn):
        return args
    if _moves_keys(eqn):
        (words,) = rebind(eqn, [jax.random.key_data(args[0])])
        return [jax.random.wrap_key_data(words, impl=jax.random.key_impl(args[0]))]
    if not any(map(_is_affected, children(eqn))):  # JAX's caches then still know them.
        return rebind(eqn, args)
    return rebind(eqn, args, **map_children(eqn, clean))


def _is_affected(jaxpr: Jaxpr) -> bool:
    return any(has_mesh(var.aval) for var in jaxpr.invars + jaxpr.outvars) or any(
        _is_rewritten(eqn) or any(has_mesh(atom.aval) for atom in eqn.invars)
        for eqn in equations(jaxpr)
    )
