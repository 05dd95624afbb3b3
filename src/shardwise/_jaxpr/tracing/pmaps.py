"""Run a `jax.pmap` as a `vmap`, with the meaning that it has on several devices."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.api_util import debug_info
from jax.extend.core import JaxprEqn, Primitive

from shardwise import _compat
from shardwise._compat import ClosedJaxpr

from ..collectives import named_axes
from ..control import view_cond
from ..interpreter import evaluate, rebind, restage
from ..nesting import children, equations, map_children
from ..types import AnyJaxpr, AxisName, Params, Spec, avals_of, is_rbg


class _Axis(NamedTuple):
    name: AxisName
    size: int


def is_pmap(eqn: JaxprEqn) -> bool:
    """Whether an equation is the unchecked 1-D `shard_map` that `jax.pmap` makes."""
    if eqn.primitive.name != "shard_map" or eqn.params["check_vma"]:
        return False
    return len(eqn.params["mesh"].axis_names) == 1


def as_vmap(
    eqn: JaxprEqn, args: list[Array], clean: Callable[[AnyJaxpr], ClosedJaxpr]
) -> list[Array]:
    """Apply a pmap's equation. `clean` takes the mesh out of its body."""
    (axis,) = map(_Axis._make, eqn.params["mesh"].shape.items())
    with _compat.extend_axis_env_nd([axis]):
        body = clean(eqn.params["jaxpr"])

    def split_dims(specs: Sequence[Spec]) -> list[int | None]:
        return [next((d for d, s in enumerate(spec) if s), None) for spec in specs]

    def to_blocks(x: Array, dim: int) -> Array:
        block = x.shape[dim] // axis.size
        return x.reshape(*x.shape[:dim], axis.size, block, *x.shape[dim + 1 :])

    def from_blocks(x: Array, dim: int | None) -> Array:
        if dim is None:
            return x[0]
        return lax.collapse(jnp.moveaxis(x, 0, dim), dim, dim + 2)

    in_dims = split_dims(eqn.params["in_specs"])
    blocks = [x if d is None else to_blocks(x, d) for x, d in zip(args, in_dims)]
    results = jax.vmap(
        lambda blocks: evaluate(body, blocks, functools.partial(_equation, axis)),
        in_axes=(in_dims,),
        axis_name=axis.name,
        axis_size=axis.size,
    )(blocks)
    return list(map(from_blocks, results, split_dims(eqn.params["out_specs"])))


def _equation(axis: _Axis, eqn: JaxprEqn, args: list[Array]) -> Sequence[Array]:
    if _lacks_rule(axis, eqn):
        return [_BY_GATHERING[eqn.primitive.name](axis, x, eqn.params) for x in args]
    inner = [eqn, *equations(*children(eqn))]
    if not any(_lacks_rule(axis, e) or _is_changed_by_vmap(e) for e in inner):
        return rebind(eqn, args)
    if _needs_no_other_row(axis, eqn):
        return _in_turn(axis, eqn, args)
    rule = functools.partial(_equation, axis)
    return rebind(eqn, args, **map_children(eqn, lambda child: restage(child, rule)))


def _is_changed_by_vmap(eqn: JaxprEqn) -> bool:
    """Callbacks, and draws from `rbg` keys, which would depend on the first key."""
    name = eqn.primitive.name
    if name.endswith("_callback") or name in ("debug_print", "rng_bit_generator"):
        return True
    return name.startswith("random_") and any(
        is_rbg(aval.dtype) for aval in avals_of(eqn.invars)
    )


def _in_turn(axis: _Axis, eqn: JaxprEqn, args: list[Array]) -> list[Array]:
    """Run an equation for one device after another. Gathered values are unbatched."""
    everyone = [lax.all_gather(x, axis.name) for x in args]

    def loop(*everyone: Array) -> Sequence[Array]:
        step = lambda _, own: (None, _as_row(axis, own[0], eqn, own[1]))
        rows = jnp.arange(axis.size, dtype=jnp.int32)
        return lax.scan(step, None, (rows, list(everyone)))[1]

    avals = list(map(jax.typeof, everyone))
    origin = debug_info("pmap", loop, everyone, {})
    results = _unbatched_p.bind(*everyone, jaxpr=_compat.stage(loop, avals, origin))
    return [x[lax.axis_index(axis.name)] for x in results]


# Carries a jaxpr of unbatched values past `vmap`, which would refuse a callback in a
# `cond` even so. The `vmap` of `as_vmap` removes it, so it needs no other rules.
_unbatched_p = Primitive("unbatched")
_unbatched_p.multiple_results = True
_unbatched_p.def_effectful_abstract_eval(
    lambda *_, jaxpr: (jaxpr.out_avals, jaxpr.effects)
)
_compat.batching.fancy_primitive_batchers[_unbatched_p] = lambda _, args, __, jaxpr: (
    evaluate(jaxpr, args, rebind),
    [None] * len(jaxpr.out_avals),
)


def _uses(axis: _Axis, eqn: JaxprEqn) -> bool:
    return any(axis.name in named_axes(e) for e in (eqn, *equations(*children(eqn))))


def _needs_no_other_row(axis: _Axis, eqn: JaxprEqn) -> bool:
    """Whether `_as_row` can run an equation."""
    name = eqn.primitive.name
    if name in ("cond", "jit") and not eqn.params.get("branches_platforms"):
        inner = (e for child in children(eqn) for e in child.eqns)
        return all(_needs_no_other_row(axis, e) for e in inner)
    is_index = name == "axis_index" and named_axes(eqn) == {axis.name}
    return is_index or not _uses(axis, eqn)


def _as_row(
    axis: _Axis, row: Array, eqn: JaxprEqn, args: list[Array]
) -> Sequence[Array]:
    """Run an equation for one device, with `row` as its `axis_index`."""
    if not _uses(axis, eqn):
        return rebind(eqn, args)
    rule = functools.partial(_as_row, axis, row)
    if eqn.primitive.name == "cond":
        branches, _, which, operands = view_cond(eqn.params, args)
        runs = [functools.partial(evaluate, branch, rule=rule) for branch in branches]
        return lax.switch(which, runs, operands)
    if eqn.primitive.name == "jit":
        return evaluate(eqn.params["jaxpr"], args, rule)
    return [row]


def _lacks_rule(axis: _Axis, eqn: JaxprEqn) -> bool:
    """Whether this is a collective over `axis` that `vmap` does not implement."""
    params = eqn.params
    if eqn.primitive.name not in _BY_GATHERING or named_axes(eqn) != {axis.name}:
        return False
    is_partial = "perm" in params and len(params["perm"]) < axis.size
    return is_partial or bool(params.get("axis_index_groups"))


def _own_group(axis: _Axis, x: Array, params: Params) -> Array:
    """The values of the devices in this one's group, along a new first axis."""
    groups = {k: group for group in params["axis_index_groups"] for k in group}
    table = jnp.array([groups[k] for k in range(axis.size)])
    return lax.all_gather(x, axis.name)[table[lax.axis_index(axis.name)]]


def _reduced(
    reduce: Callable[..., Array], axis: _Axis, x: Array, params: Params
) -> Array:
    return reduce(_own_group(axis, x, params), 0).astype(x.dtype)


def _all_gather(axis: _Axis, x: Array, params: Params) -> Array:
    dim = params["all_gather_dimension"]
    stacked = jnp.moveaxis(_own_group(axis, x, params), 0, dim)
    return lax.collapse(stacked, dim, dim + 2) if params["tiled"] else stacked


def _ppermute(axis: _Axis, x: Array, params: Params) -> Array:
    # A device that nobody sends to gets zeros, from a row past the last.
    sources = np.full(axis.size, axis.size, np.int32)
    for source, target in params["perm"]:
        sources[target] = source
    everyone = lax.all_gather(x, axis.name)
    padded = jnp.concatenate([everyone, jnp.zeros_like(everyone[:1])])
    return padded[jnp.asarray(sources)[lax.axis_index(axis.name)]]


_BY_GATHERING = {
    "all_gather": _all_gather,
    "pmax": functools.partial(_reduced, jnp.max),
    "pmin": functools.partial(_reduced, jnp.min),
    "ppermute": _ppermute,
    "psum": functools.partial(_reduced, jnp.sum),
}
