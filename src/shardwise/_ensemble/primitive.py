"""The `ensemble` primitive: one member's jaxpr, mapped as a `Layout` says.

Operands and results carry their members on axis 0. JAX's transformations rewrite the
member and bind the primitive again; it is only cut into regions when it is lowered.
"""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, check_jaxpr
from jax.interpreters import mlir
from jax.interpreters import partial_eval as pe
from jax.sharding import PartitionSpec

from shardwise import _compiler
from shardwise._compat import (
    NamedAxisEffect,
    apply_primitive,
    auto_insert_reshard,
    custom_typechecks,
    extend_axis_env_nd,
    no_mesh,
)
from shardwise._jaxpr.editing import prune
from shardwise._jaxpr.nesting import has_effects
from shardwise._regions import MapPrimitive, Shard, execute, plan_for

from .devices.placement import constrain
from .layout import Layout

ensemble_p = MapPrimitive("ensemble", lambda jaxpr, layout: layout.job(jaxpr))
ensemble_p.def_impl(functools.partial(apply_primitive, ensemble_p))


def bind(jaxpr: ClosedJaxpr, layout: Layout, args: Sequence[Any]) -> list[Any]:
    """Run `jaxpr` for every member, after moving `args` to the layout's devices."""
    placement, size = layout.placement, layout.size
    if placement is None:
        return ensemble_p.bind(*auto_insert_reshard(*args), jaxpr=jaxpr, layout=layout)
    args = [constrain(x, placement, size, m) for x, m in zip(args, layout.mapped)]
    outs = ensemble_p.bind(*args, jaxpr=jaxpr, layout=layout)
    return [constrain(x, placement, size, m) for x, m in zip(outs, layout.out_mapped)]


def bind_pruned(
    jaxpr: ClosedJaxpr, layout: Layout, args: Sequence[Any], used: Sequence[bool]
) -> list[Any]:
    """As `bind`, for the `used` results only."""
    jaxpr, layout, kept = pruned(jaxpr, layout, used)
    return bind(jaxpr, layout, list(compress(args, kept)))


def pruned(
    jaxpr: ClosedJaxpr, layout: Layout, used: Sequence[bool]
) -> tuple[ClosedJaxpr, Layout, Sequence[bool]]:
    jaxpr, kept = prune(jaxpr, tuple(used))
    mapped = tuple(compress(layout.mapped, kept))
    out_mapped = tuple(compress(layout.out_mapped, used))
    return jaxpr, layout.replace(mapped=mapped, out_mapped=out_mapped), kept


@ensemble_p.def_effectful_abstract_eval
def _abstract_eval(*operands: Any, jaxpr: ClosedJaxpr, layout: Layout) -> Any:
    def result(aval: Any, mapped: bool) -> ShapedArray:
        shape = (layout.size, *aval.shape) if mapped else aval.shape
        fields = {"shape": shape, "dtype": aval.dtype, "weak_type": aval.weak_type}
        if layout.placement is not None:
            sharding = layout.placement.typed(layout.size, mapped)
            spec = (*sharding.spec, *[None] * (len(shape) - len(sharding.spec)))
            return ShapedArray(
                **fields, sharding=sharding.update(spec=PartitionSpec(*spec))
            )
        # Inside a shard_map, results vary over the same mesh axes as the operands.
        for like in operands:
            if not like.sharding.mesh.empty:
                spec = PartitionSpec(*[None] * len(shape))
                return like.update(**fields, sharding=like.sharding.update(spec=spec))
        return ShapedArray(**fields)

    avals = [result(a, m) for a, m in zip(jaxpr.out_avals, layout.out_mapped)]
    return avals, jaxpr.effects - {NamedAxisEffect(layout.axis)}


def _typecheck(_: Any, *atoms: Any, jaxpr: ClosedJaxpr, layout: Layout) -> Any:
    with extend_axis_env_nd([(layout.axis, layout.size)]):
        check_jaxpr(jaxpr.jaxpr)
    avals = (atom.aval for atom in atoms)
    return ensemble_p.abstract_eval(*avals, jaxpr=jaxpr, layout=layout)


def _dce(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = rest[-1]  # Newer JAX passes the liveness of references before it.
    jaxpr, layout = eqn.params["jaxpr"], eqn.params["layout"]
    if not any(used) and not has_effects(jaxpr):
        return [False] * len(eqn.invars), None
    if layout.record:  # Whether a member fails depends on all of its work.
        return [True] * len(eqn.invars), eqn
    jaxpr, layout, kept = pruned(jaxpr, layout, used)
    return list(kept), eqn.replace(
        invars=list(compress(eqn.invars, kept)),
        outvars=list(compress(eqn.outvars, used)),
        params={"jaxpr": jaxpr, "layout": layout},
        effects=jaxpr.effects - {NamedAxisEffect(layout.axis)},
    )


custom_typechecks[ensemble_p] = _typecheck
pe.dce_rules[ensemble_p] = _dce

# The identity, with a result whose type has no mesh, like those of a member's jaxpr.
_bare_p = Primitive("without_mesh")
_bare_p.def_abstract_eval(lambda a: ShapedArray(a.shape, a.dtype, a.weak_type))
mlir.register_lowering(_bare_p, lambda _, x: [x])


def _run(*args: Any, jaxpr: ClosedJaxpr, layout: Layout, platform: str) -> list[Any]:
    job = layout.job(jaxpr)
    plan = plan_for(job, platform)
    placement, size = layout.placement, layout.size

    def on_device(shard: Shard, whole: bool, *args: Any) -> list[Any]:
        """`whole` says that operands and results hold all members, on each device."""
        with no_mesh(), _compiler.settings(layout.settings):
            bare = map(_bare_p.bind, args)
            own = [
                shard.own_rows(x) if m and whole else x
                for x, m in zip(bare, layout.mapped)
            ]
            outs = zip(execute(job, plan, shard, own), layout.out_mapped)
            return [shard.all_members(x) if m and whole else x for x, m in outs]

    if placement is None:
        return on_device(Shard(size), False, *args)
    shard = Shard(size, placement.devices if size else 1, placement.axes)
    mesh = placement.mesh.abstract_mesh
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            functools.partial(on_device, shard, not placement.shards(size)),
            mesh=mesh,
            in_specs=tuple(placement.spec(size, m) for m in layout.mapped),
            out_specs=[placement.spec(size, m) for m in layout.out_mapped],
            check_vma=False,
        )(*args)


def _lower(ctx: Any, *args: Any, **params: Any) -> Any:
    platforms = ctx.platforms or ctx.module_context.platforms
    run = functools.partial(_run, platform="/".join(platforms), **params)
    with jax.debug_key_reuse(False):  # The member was checked before it was cut up.
        return mlir.lower_fun(run)(ctx, *args)


mlir.register_lowering(ensemble_p, _lower)
