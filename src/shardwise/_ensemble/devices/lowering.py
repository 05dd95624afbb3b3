"""Lower an `ensemble` equation: each device runs its own rows of the members."""

import functools
import math
from collections.abc import Sequence

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.extend.core.primitives import jit_p
from jax.interpreters import mlir

from shardwise import _compiler
from shardwise._compat import devices_of, is_for_export, manual_axes, no_mesh
from shardwise._jaxpr.editing import map_equations
from shardwise._jaxpr.nesting import has_effects
from shardwise._jaxpr.sources import is_known
from shardwise._regions import Shard, execute, plan_for

from ..layout import Layout

# The identity, with a result whose type has no mesh, like those of a member's jaxpr.
_bare_p = Primitive("without_mesh")
_bare_p.def_abstract_eval(lambda a: ShapedArray(a.shape, a.dtype, a.weak_type))
mlir.register_lowering(_bare_p, lambda _, x: [x])


def _run(
    ctx: mlir.LoweringRuleContext, jaxpr: ClosedJaxpr, layout: Layout, *args: Array
) -> list[Array]:
    job = layout.job(jaxpr)
    placement, size = layout.placement, layout.size
    platform = "/".join(ctx.platforms or ctx.module_context.platforms)
    partitioned = devices_of(ctx) > math.prod(manual_axes(ctx).values())
    with _compiler.settings(layout.settings):
        plan, settings = plan_for(job, platform), layout.settings
        if plan.lanes:
            where = placement and placement.mesh
            settings = _compiler.settings_for(platform, where, is_for_export(ctx))

    def on_device(shard: Shard, whole: bool, *args: Array) -> list[Array]:
        """`whole` says that operands and results hold all members, on each device."""
        with no_mesh(), _compiler.settings(settings):
            bare = map(_bare_p.bind, args)
            own = [
                shard.own_rows(x) if m and whole else x
                for x, m in zip(bare, layout.mapped)
            ]
            outs = zip(execute(job, plan, shard, own), layout.out_mapped)
            return [shard.all_members(x) if m and whole else x for x, m in outs]

    if placement is None:
        return on_device(Shard(size, partitioned=partitioned), False, *args)
    shard = Shard(size, placement.devices if size else 1, placement.axes)
    mesh, whole = placement.mesh.abstract_mesh, not placement.shards(size)

    def without_replicas(*args: Array) -> list[Array]:
        """Devices that hold the same members would each make their callbacks."""
        split = [m and not whole for m in (*layout.mapped, *layout.out_mapped)]
        with no_mesh():
            bare = zip(map(_bare_p.bind, args), split)
            rows = [shard.all_members(x) if m else x for x, m in bare]
            outs = on_device(Shard(size, mesh.size, mesh.axis_names), True, *rows)
            pairs = zip(outs, split[len(args) :])
            return [shard.own_rows(x) if m else x for x, m in pairs]

    repeats = size and shard.devices < mesh.size and has_effects(jaxpr)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            without_replicas if repeats else functools.partial(on_device, shard, whole),
            mesh=mesh,
            in_specs=tuple(placement.spec(size, m) for m in layout.mapped),
            out_specs=[placement.spec(size, m) for m in layout.out_mapped],
            check_vma=False,  # Our sums are replicated in ways that types cannot show.
        )(*args)


def _as_jaxs_own(eqn: JaxprEqn) -> JaxprEqn:
    """A call that `sw.jit` made would otherwise get kernels when it is lowered."""
    is_call = eqn.primitive.name == "jit" and is_known(eqn.primitive)
    return eqn.replace(primitive=jit_p) if is_call and eqn.primitive != jit_p else eqn


def lower(
    ctx: mlir.LoweringRuleContext,
    *args: mlir.ir.Value,
    jaxpr: ClosedJaxpr,
    layout: Layout,
) -> Sequence[mlir.ir.Value]:
    if layout.backend == "xla":
        jaxpr = map_equations(jaxpr, _as_jaxs_own)
    run = functools.partial(_run, ctx, jaxpr, layout)
    with jax.debug_key_reuse(False):  # The member was checked before it was cut up.
        return mlir.lower_fun(run)(ctx, *args)
