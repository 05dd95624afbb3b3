"""A primitive that runs a mesh-free jaxpr on each shard, inside `jax.shard_map`.

Outside it, values have JAX's varying-axis types. Inside it they have none, and each
transformation of the jaxpr hides the mesh again. So the derivative rules of other
libraries never meet a Manual mesh, and every residual leaves with a true type.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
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
from shardwise._jaxpr.nesting import equations, like, map_children, opened, primitives
from shardwise._jaxpr.tracing.cleaning import cleaned
from shardwise._jaxpr.types import plain_type, varying_axes, with_mesh

from .flow import join
from .variance import is_impure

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
    casts: frozenset = frozenset()

    @classmethod
    def on(cls, mesh: AbstractMesh, axes: frozenset) -> "Site":
        # JAX can be set to leave axes of one device out of types.
        scalar = with_mesh(jax.typeof(True), mesh, axes)
        return cls(mesh, varying_axes(scalar))

    def hide(self):
        return _compat.without_mesh(self.mesh.manual_axes)

    def reveal(self, context: Any) -> Any:
        """The settings of a mesh-free equation, with the mesh back in view."""
        with context.manager, jax.sharding.use_abstract_mesh(self.mesh):
            return _compat.JaxprEqnContext()

    def typed(self, aval: Any, varying: frozenset) -> Any:
        return with_mesh(aval, self.mesh, varying & self.axes)

    def reach(self, jaxpr: Jaxpr, avals: Sequence) -> frozenset:
        """Every axis along which any value inside `jaxpr` might vary."""
        axes = join([varying_axes(aval) for aval in avals])
        for eqn in equations(jaxpr) if not axes >= self.axes else ():
            if is_impure(eqn):
                return self.axes
            if eqn.primitive.name in NAMED:
                axes |= named_axes(eqn)
        return axes & self.axes


def per_shard(jaxpr: ClosedJaxpr, args: Sequence, types: Sequence, site: Site) -> list:
    """Run a mesh-free jaxpr on typed values, giving its results the `types`."""
    return per_shard_p.bind(*args, jaxpr=jaxpr, types=tuple(types), site=site)


def _keep(items: Sequence, mask: Sequence[bool]) -> list:
    return list(itertools.compress(items, mask))


def _drop(items: Sequence, mask: Sequence[bool]) -> list:
    return [item for item, dropped in zip(items, mask) if not dropped]


@per_shard_p.def_effectful_abstract_eval
def _abstract_eval(*_, jaxpr, types, site):
    return list(types), jaxpr.effects


def _type_check(_, *atoms, jaxpr, types, site):
    with site.hide():
        check_jaxpr(jaxpr.jaxpr)
    return list(types), jaxpr.effects


def _reveal_to_axis_index(jaxpr: Any, site: Site) -> Any:
    """On a partly manual mesh, `axis_index` is lowered by way of the ambient mesh."""

    def visit(eqn):
        if eqn.primitive.name == "axis_index" and named_axes(eqn) <= manual:
            return eqn.replace(ctx=site.reveal(eqn.ctx))
        return eqn.replace(
            params=map_children(eqn, lambda child: _reveal_to_axis_index(child, site))
        )

    body, manual = opened(jaxpr), set(site.mesh.manual_axes)
    if "axis_index" not in primitives(body):
        return jaxpr
    return like(jaxpr, body.replace(eqns=list(map(visit, body.eqns))))


def _lower(ctx, *args, jaxpr, types, site):
    if not site.mesh.are_all_axes_manual:
        jaxpr = _reveal_to_axis_index(jaxpr, site)
    plain = ctx.replace(
        avals_in=[plain_type(aval) for aval in ctx.avals_in],
        avals_out=[plain_type(aval) for aval in types],
    )
    with site.hide():
        results = mlir.lower_fun(jaxpr_as_fun(jaxpr))(plain, *args)
    ctx.set_tokens_out(plain.tokens_out)
    return results


def _jvp(primals, tangents, *, jaxpr, types, site):
    moving = [type(tangent) is not Zero for tangent in tangents]
    with site.hide():
        jvp, moved = ad.jvp_jaxpr(jaxpr, moving, False)
        jvp = cleaned(jvp)  # Custom rules are traced only now.
    tangent_types = [aval.to_tangent_aval() for aval in types]
    args = [*primals, *_keep(tangents, moving)]
    results = per_shard(jvp, args, [*types, *_keep(tangent_types, moved)], site)
    found = iter(results[len(types) :])
    return results[: len(types)], [
        next(found) if nonzero else Zero(aval)
        for aval, nonzero in zip(tangent_types, moved)
    ]


def _batch(axis, args, dims, *, jaxpr, types, site):
    with site.hide():
        batched, out_dims = batching.batch_jaxpr2(
            jaxpr, _compat.without_mesh_axis(axis), tuple(dims)
        )
    split = frozenset(axis.spmd_name or ()) & set(site.mesh.manual_axes)

    def batched_type(aval, dim):
        if dim is None:
            return aval
        if split:
            aval = site.typed(aval, varying_axes(aval) | split)
        return unmapped_aval(axis.size, dim, aval, axis.explicit_mesh_axis)

    types = list(map(batched_type, types, out_dims))
    return per_shard(batched, args, types, site), out_dims


def _without_forwarding(known: Jaxpr, count: int) -> tuple[Jaxpr, list[int | None]]:
    """Stop `known` from returning inputs as residuals, which follow `count` outputs.

    A copy would be saved on each step of an enclosing loop. Also returns the
    position of the input that each residual is, if it is one.
    """
    positions = {id(var): index for index, var in enumerate(known.invars)}
    sources = [positions.get(id(var)) for var in known.outvars[count:]]
    computed = _keep(known.outvars[count:], [source is None for source in sources])
    return known.replace(outvars=known.outvars[:count] + computed), sources


def _residuals(sources: list[int | None], inputs: list, computed: Sequence) -> list:
    rest = iter(computed)
    return [next(rest) if source is None else inputs[source] for source in sources]


def _partial_eval(trace, *tracers, jaxpr, types, site):
    unknown = [not tracer.pval.is_known() for tracer in tracers]
    with site.hide():
        first, second, late, _ = pe.partial_eval_jaxpr_nounits(jaxpr, unknown, False)
    early_types, late_types = _drop(types, late), _keep(types, late)
    count = len(early_types)
    body, sources = _without_forwarding(first.jaxpr, count)
    inputs = [tracer.pval.get_known() for tracer in _drop(tracers, unknown)]
    reach = site.reach(body, [jax.typeof(value) for value in inputs])
    saved_types = [site.typed(var.aval, reach) for var in body.outvars[count:]]
    first = ClosedJaxpr(body, first.consts)
    results = per_shard(first, inputs, early_types + saved_types, site)

    saved = _residuals(sources, inputs, results[count:])
    operands = [*map(trace.new_instantiated_const, saved), *_keep(tracers, unknown)]
    outs = [pe.JaxprTracer(trace, pe.PartialVal.unknown(t), None) for t in late_types]
    params = {"jaxpr": second, "types": tuple(late_types), "site": site}
    source = source_info_util.current()
    recipe = pe.new_eqn_recipe(
        trace, operands, outs, per_shard_p, params, second.effects, source
    )
    for out in outs:
        out.recipe = recipe
    early, outs = iter(results), iter(outs)
    return [next(outs if is_late else early) for is_late in late]


def _rewired(eqn: JaxprEqn, jaxpr: Jaxpr, invars: list, outvars: list) -> JaxprEqn:
    closed = ClosedJaxpr(jaxpr, eqn.params["jaxpr"].consts)
    types = tuple(var.aval for var in outvars)
    params = {**eqn.params, "jaxpr": closed, "types": types}
    return eqn.replace(
        invars=invars, outvars=outvars, params=params, effects=jaxpr.effects
    )


def _partial_eval_for_checkpoint(policy, unknown, available, eqn):
    site = eqn.params["site"]
    with site.hide():
        first, second, late, recomputed, _ = pe.partial_eval_jaxpr_custom(
            eqn.params["jaxpr"].jaxpr, unknown, available, False, False, policy
        )
    inputs, early = _drop(eqn.invars, unknown), _drop(eqn.outvars, late)
    first, sources = _without_forwarding(first, len(early))
    reach = site.reach(first, [atom.aval for atom in inputs])
    computed = [Var(site.typed(v.aval, reach)) for v in first.outvars[len(early) :]]
    operands = _residuals(sources, inputs, computed) + _keep(eqn.invars, available)
    needed = [*_drop(eqn.invars, available), *operands[: len(sources)]]
    return (
        _rewired(eqn, first, inputs, early + computed),
        _rewired(eqn, second, operands, _keep(eqn.outvars, recomputed)),
        late,
        recomputed,
        [atom for atom in needed if isinstance(atom, Var)],
    )


def _drop_dead_code(used, *context):
    eqn = context[-1]
    if not any(used) and not pe.has_effects(eqn):
        return [False] * len(eqn.invars), None
    with eqn.params["site"].hide():
        jaxpr, needed = pe.dce_jaxpr(eqn.params["jaxpr"].jaxpr, used)
    invars, outvars = _keep(eqn.invars, needed), _keep(eqn.outvars, used)
    return needed, _rewired(eqn, jaxpr, invars, outvars)


_compat.custom_typechecks[per_shard_p] = _type_check
mlir.register_lowering(per_shard_p, _lower)
ad.primitive_jvps[per_shard_p] = _jvp
batching.fancy_primitive_batchers[per_shard_p] = _batch
pe.custom_partial_eval_rules[per_shard_p] = _partial_eval
pe.partial_eval_jaxpr_custom_rules[per_shard_p] = _partial_eval_for_checkpoint
pe.dce_rules[per_shard_p] = _drop_dead_code
