"""The `ensemble` primitive: one member's jaxpr, mapped as a `Layout` says.

Operands and results carry their members on axis 0. JAX's transformations rewrite the
member and bind the primitive again; it is only cut into regions when it is lowered.
"""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import cast

from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Effect, JaxprEqn, check_jaxpr
from jax.interpreters import mlir
from jax.interpreters import partial_eval as pe
from jax.sharding import PartitionSpec

from shardwise._compat import (
    NamedAxisEffect,
    apply_primitive,
    auto_insert_reshard,
    custom_typechecks,
    extend_axis_env_nd,
)
from shardwise._jaxpr.callbacks import unordered
from shardwise._jaxpr.editing import prune
from shardwise._jaxpr.masks import Mask
from shardwise._jaxpr.nesting import has_effects
from shardwise._jaxpr.types import Atom, Aval, avals_of
from shardwise._regions import MapJob, MapPrimitive

from .devices.lowering import lower
from .devices.placement import constrain
from .layout import Layout


def _restate(job: MapJob, *, layout: Layout, **_: object) -> dict[str, object]:
    changes = {"out_mapped": job.out_mapped, "record": job.record, "sites": job.sites}
    return {"jaxpr": job.jaxpr, "layout": layout.replace(**changes, meter=job.meter)}


ensemble_p = MapPrimitive("ensemble", lambda jaxpr, layout: layout.job(jaxpr), _restate)
ensemble_p.def_impl(functools.partial(apply_primitive, ensemble_p))


def bind(jaxpr: ClosedJaxpr, layout: Layout, args: Sequence[Array]) -> list[Array]:
    """Run `jaxpr` for every member, after moving `args` to the layout's devices."""
    placement, size = layout.placement, layout.size
    if placement is None:
        # Inside a shard_map, operands must agree on the mesh axes that they vary over.
        return ensemble_p.bind(*auto_insert_reshard(*args), jaxpr=jaxpr, layout=layout)
    if placement.mesh.size > 1:  # JAX has no order among devices. Each member has one.
        jaxpr = unordered(jaxpr)
    args = [constrain(x, placement, size, m) for x, m in zip(args, layout.mapped)]
    outs = ensemble_p.bind(*args, jaxpr=jaxpr, layout=layout)
    return [constrain(x, placement, size, m) for x, m in zip(outs, layout.out_mapped)]


def bind_pruned(
    jaxpr: ClosedJaxpr, layout: Layout, args: Sequence[Array], used: Mask | None = None
) -> list[Array]:
    """As `bind`, with only what the `used` results need. By default, all are used."""
    jaxpr, layout, kept = pruned(jaxpr, layout, used)
    return bind(jaxpr, layout, list(compress(args, kept)))


def pruned(
    jaxpr: ClosedJaxpr, layout: Layout, used: Mask | None = None
) -> tuple[ClosedJaxpr, Layout, Mask]:
    used = (True,) * len(layout.out_mapped) if used is None else used
    jaxpr, kept = prune(jaxpr, used)
    layout = layout.replace(
        mapped=tuple(compress(layout.mapped, kept)),
        out_mapped=tuple(compress(layout.out_mapped, used)),
        tangents=tuple(compress(layout.tangents, kept)),
    )
    return jaxpr, layout, kept


def _effects(jaxpr: ClosedJaxpr, layout: Layout) -> set[Effect]:
    return set(jaxpr.effects) - {NamedAxisEffect(layout.axis)}


@ensemble_p.def_effectful_abstract_eval
def _abstract_eval(
    *operands: Aval, jaxpr: ClosedJaxpr, layout: Layout
) -> tuple[list[Aval], set[Effect]]:
    def result(aval: Aval, mapped: bool) -> ShapedArray:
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

    avals = map(result, avals_of(jaxpr.jaxpr.outvars), layout.out_mapped)
    return list(avals), _effects(jaxpr, layout)


def _typecheck(_: object, *atoms: Atom, jaxpr: ClosedJaxpr, layout: Layout) -> object:
    # JAX's own check would not bind the members' axis around the member.
    with extend_axis_env_nd([(layout.axis, layout.size)]):
        check_jaxpr(jaxpr.jaxpr)
    return ensemble_p.abstract_eval(*avals_of(atoms), jaxpr=jaxpr, layout=layout)


def _dce(used: list[bool], *rest: object) -> tuple[list[bool], JaxprEqn | None]:
    # Newer JAX passes the liveness of references before the equation.
    eqn = cast(JaxprEqn, rest[-1])
    jaxpr, layout = eqn.params["jaxpr"], eqn.params["layout"]
    if not any(used) and not has_effects(jaxpr):
        return [False] * len(eqn.invars), None
    if layout.record:  # Whether a member fails depends on all of its work.
        return [True] * len(eqn.invars), eqn
    jaxpr, layout, kept = pruned(jaxpr, layout, tuple(used))
    return list(kept), eqn.replace(
        invars=list(compress(eqn.invars, kept)),
        outvars=list(compress(eqn.outvars, used)),
        params={"jaxpr": jaxpr, "layout": layout},
        effects=_effects(jaxpr, layout),
    )


custom_typechecks[ensemble_p] = _typecheck
pe.dce_rules[ensemble_p] = _dce
mlir.register_lowering(ensemble_p, lower)
