"""A primitive that runs a mesh-free jaxpr on each shard, inside `jax.shard_map`.

Outside it, values have JAX's varying-axis types. Inside it they have none, and each
transformation of the jaxpr hides the mesh again. So the derivative rules of other
libraries never meet a Manual mesh, and every residual leaves with a true type.
"""

from collections.abc import Callable, Sequence, Set
from contextlib import AbstractContextManager
from itertools import compress
from typing import NamedTuple, TypeVar, cast

import jax
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import (
    Jaxpr,
    JaxprEqn,
    Primitive,
    Var,
    check_jaxpr,
    jaxpr_as_fun,
    unmapped_aval,
)
from jax.interpreters import mlir
from jax.interpreters.ad import Zero
from jax.sharding import AbstractMesh

from shardwise import _compat
from shardwise._compat import ClosedJaxpr, ad, batching, pe
from shardwise._jaxpr.collectives import NAMED, named_axes
from shardwise._jaxpr.editing import map_equations
from shardwise._jaxpr.masks import invert, merge
from shardwise._jaxpr.nesting import equations, primitives
from shardwise._jaxpr.tracing.cleaning import cleaned
from shardwise._jaxpr.types import Atom, Aval, plain_type, varying_axes, with_mesh

from ..analysis.flow import join
from ..analysis.variance import is_impure
from ..call.specs import Axes

_T = TypeVar("_T")

per_shard_p = Primitive("per_shard")
per_shard_p.multiple_results = True


class Site(NamedTuple):
    """Where a `per_shard` equation stands."""

    mesh: AbstractMesh
    # The manual axes that types track: none with `check_vma=False`.
    axes: frozenset
    # Whether the jaxpr is one call of a function with a hand-written backward rule.
    is_custom_vjp: bool = False
    # Whether the jaxpr held a collective or a cast before it was differentiated.
    spans_shards: bool = False
    # The axes of each `lax.pcast` in the function. The trace does not show of what.
    casts: Axes = frozenset()

    @classmethod
    def on(cls, mesh: AbstractMesh, axes: Axes) -> "Site":
        # JAX can be set to leave axes of one device out of types.
        scalar = with_mesh(jax.typeof(True), mesh, axes)
        return cls(mesh, varying_axes(scalar))

    def hide(self) -> AbstractContextManager[None]:
        return _compat.without_mesh(self.mesh.manual_axes)

    def reveal(self, context: _compat.JaxprEqnContext) -> _compat.JaxprEqnContext:
        """The settings of a mesh-free equation, with the mesh back in view."""
        with context.manager, jax.sharding.use_abstract_mesh(self.mesh):
            return _compat.JaxprEqnContext()

    def typed(self, aval: object, varying: Axes) -> Aval:
        return with_mesh(cast(Aval, aval), self.mesh, varying & self.axes)

    def reach(self, jaxpr: Jaxpr, avals: Sequence[object]) -> Axes:
        """Every axis along which any value inside `jaxpr` might vary."""
        axes = join(map(varying_axes, avals))
        for eqn in equations(jaxpr) if not axes >= self.axes else ():
            if is_impure(eqn):
                return self.axes
            if eqn.primitive.name in NAMED:
                axes |= named_axes(eqn)
        return axes & self.axes


def per_shard(
    jaxpr: ClosedJaxpr, args: Sequence[object], types: Sequence[Aval], site: Site
) -> list[Array]:
    """Run a mesh-free jaxpr on typed values, giving its results the `types`."""
    return per_shard_p.bind(*args, jaxpr=jaxpr, types=tuple(types), site=site)


@per_shard_p.def_effectful_abstract_eval
def _abstract_eval(
    *_: Aval, jaxpr: ClosedJaxpr, types: Sequence[Aval], site: Site
) -> tuple[list[Aval], Set[object]]:
    return list(types), jaxpr.effects


def _type_check(
    *_: object, jaxpr: ClosedJaxpr, types: Sequence[Aval], site: Site
) -> tuple[list[Aval], Set[object]]:
    with site.hide():
        check_jaxpr(jaxpr.jaxpr)
    return list(types), jaxpr.effects


def _lower(
    ctx: mlir.LoweringRuleContext,
    *args: object,
    jaxpr: ClosedJaxpr,
    types: Sequence[Aval],
    site: Site,
) -> Sequence[mlir.ir.Value | Sequence[mlir.ir.Value]]:
    # On a partly manual mesh, `axis_index` is lowered by way of the ambient mesh.
    def reveal(eqn: JaxprEqn) -> JaxprEqn:
        is_index = eqn.primitive.name == "axis_index"
        is_ours = is_index and named_axes(eqn) <= set(site.mesh.manual_axes)
        return eqn.replace(ctx=site.reveal(eqn.ctx)) if is_ours else eqn

    if not site.mesh.are_all_axes_manual and "axis_index" in primitives(jaxpr.jaxpr):
        jaxpr = map_equations(jaxpr, reveal)
    plain = ctx.replace(
        avals_in=[plain_type(aval) for aval in ctx.avals_in],
        avals_out=[plain_type(aval) for aval in types],
    )
    with site.hide():
        results = mlir.lower_fun(jaxpr_as_fun(jaxpr))(plain, *args)
    ctx.set_tokens_out(cast(mlir.TokenSet, plain.tokens_out))
    return results


def _jvp(
    primals: Sequence[Array],
    tangents: Sequence[Array | Zero],
    *,
    jaxpr: ClosedJaxpr,
    types: Sequence[Aval],
    site: Site,
) -> tuple[list[Array], list[Array | Zero]]:
    moving = [type(tangent) is not Zero for tangent in tangents]
    with site.hide():
        jvp, moved = ad.jvp_jaxpr(jaxpr, moving, False)
        jvp = cleaned(jvp)  # Custom rules are traced only now.
    tangent_types = [aval.to_tangent_aval() for aval in types]
    args = [*primals, *compress(tangents, moving)]
    results = per_shard(jvp, args, [*types, *compress(tangent_types, moved)], site)
    zeros = map(Zero, compress(tangent_types, invert(moved)))
    return results[: len(types)], merge(moved, zeros, results[len(types) :])


def _batch(
    axis: batching.AxisData,
    args: Sequence[Array],
    dims: Sequence[int | None],
    *,
    jaxpr: ClosedJaxpr,
    types: Sequence[Aval],
    site: Site,
) -> tuple[list[Array], Sequence[int | None]]:
    with site.hide():
        batched, out_dims = batching.batch_jaxpr2(
            jaxpr, _compat.without_mesh_axis(axis), tuple(dims)
        )
    split = frozenset(axis.spmd_name or ()) & set(site.mesh.manual_axes)

    def batched_type(aval: Aval, dim: int | None) -> Aval:
        if dim is None:
            return aval
        if split:
            aval = site.typed(aval, varying_axes(aval) | split)
        return cast(Aval, unmapped_aval(axis.size, dim, aval, axis.explicit_mesh_axis))

    types = list(map(batched_type, types, out_dims))
    return per_shard(batched, args, types, site), out_dims


def _without_forwarding(known: Jaxpr, count: int) -> tuple[Jaxpr, list[int | None]]:
    """Stop `known` from returning inputs as residuals, which follow `count` outputs.

    A copy would be saved on each step of an enclosing loop. Also returns the
    position of the input that each residual is, if it is one.
    """
    positions = {id(var): index for index, var in enumerate(known.invars)}
    sources = [positions.get(id(var)) for var in known.outvars[count:]]
    computed = compress(known.outvars[count:], [source is None for source in sources])
    return known.replace(outvars=[*known.outvars[:count], *computed]), sources


def _residuals(
    sources: list[int | None], inputs: Sequence[_T], computed: Sequence[_T]
) -> list[_T]:
    rest = iter(computed)
    return [next(rest) if source is None else inputs[source] for source in sources]


def _partial_eval(
    trace: pe.JaxprTrace,
    *tracers: pe.JaxprTracer,
    jaxpr: ClosedJaxpr,
    types: Sequence[Aval],
    site: Site,
) -> list[object]:
    unknown = [not tracer.pval.is_known() for tracer in tracers]
    with site.hide():
        first, second, late, _ = pe.partial_eval_jaxpr_nounits(jaxpr, unknown, False)
    early_types = list(compress(types, invert(late)))
    late_types = tuple(compress(types, late))
    count = len(early_types)
    body, sources = _without_forwarding(first.jaxpr, count)
    inputs = [tracer.pval.get_known() for tracer in compress(tracers, invert(unknown))]
    # A residual comes from anywhere inside, so its type allows for every axis there.
    reach = site.reach(body, [jax.typeof(value) for value in inputs])
    saved_types = [site.typed(var.aval, reach) for var in body.outvars[count:]]
    first = ClosedJaxpr(body, first.consts)
    results = per_shard(first, inputs, early_types + saved_types, site)

    saved = _residuals(sources, inputs, results[count:])
    operands = [*map(trace.new_instantiated_const, saved), *compress(tracers, unknown)]
    outs = [pe.JaxprTracer(trace, pe.PartialVal.unknown(t), None) for t in late_types]
    params = {"jaxpr": second, "types": late_types, "site": site}
    source = source_info_util.current()
    recipe = pe.new_eqn_recipe(
        trace, operands, outs, per_shard_p, params, second.effects, source
    )
    for out in outs:
        out.recipe = recipe
    return merge(late, results, outs)


def _rewired(
    eqn: JaxprEqn, jaxpr: Jaxpr, invars: list[Atom], outvars: list[Var]
) -> JaxprEqn:
    closed = ClosedJaxpr(jaxpr, eqn.params["jaxpr"].consts)
    types = tuple(var.aval for var in outvars)
    params = {**eqn.params, "jaxpr": closed, "types": types}
    return eqn.replace(
        invars=invars, outvars=outvars, params=params, effects=jaxpr.effects
    )


def _partial_eval_for_checkpoint(
    policy: Callable[..., pe.RematCases_],
    unknown: Sequence[bool],
    available: Sequence[bool],
    eqn: JaxprEqn,
) -> tuple[JaxprEqn, JaxprEqn, list[bool], list[bool], list[Var]]:
    site = eqn.params["site"]
    with site.hide():
        first, second, late, recomputed, _ = pe.partial_eval_jaxpr_custom(
            eqn.params["jaxpr"].jaxpr, unknown, available, False, False, policy
        )
    inputs = list(compress(eqn.invars, invert(unknown)))
    early = list(compress(eqn.outvars, invert(late)))
    first, sources = _without_forwarding(first, len(early))
    reach = site.reach(first, [atom.aval for atom in inputs])
    computed = [Var(site.typed(v.aval, reach)) for v in first.outvars[len(early) :]]
    saved = _residuals(sources, inputs, computed)
    operands = [*saved, *compress(eqn.invars, available)]
    needed = [*compress(eqn.invars, invert(available)), *saved]
    return (
        _rewired(eqn, first, inputs, early + computed),
        _rewired(eqn, second, operands, [*compress(eqn.outvars, recomputed)]),
        late,
        recomputed,
        [atom for atom in needed if isinstance(atom, Var)],
    )


def _drop_dead_code(
    used: list[bool], *context: object
) -> tuple[list[bool], JaxprEqn | None]:
    eqn = cast(JaxprEqn, context[-1])  # JAX's releases differ in what comes before it.
    if not any(used) and not pe.has_effects(eqn):
        return [False] * len(eqn.invars), None
    with eqn.params["site"].hide():
        jaxpr, needed = pe.dce_jaxpr(eqn.params["jaxpr"].jaxpr, used)
    invars, outvars = [*compress(eqn.invars, needed)], [*compress(eqn.outvars, used)]
    return needed, _rewired(eqn, jaxpr, invars, outvars)


_compat.custom_typechecks[per_shard_p] = _type_check
mlir.register_lowering(per_shard_p, _lower)
ad.primitive_jvps[per_shard_p] = _jvp
batching.fancy_primitive_batchers[per_shard_p] = _batch
pe.custom_partial_eval_rules[per_shard_p] = _partial_eval
pe.partial_eval_jaxpr_custom_rules[per_shard_p] = _partial_eval_for_checkpoint
pe.dce_rules[per_shard_p] = _drop_dead_code
