"""The transpose of `per_shard`, where cotangents are summed over shards.

Outside the primitive, as in JAX, every shard holds the whole cotangent of a shared
value. Inside it, each shard holds a part, and the parts add up. That is what code
written for one device computes, and what JAX's untyped collectives transpose to.
"""

import math

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters.ad import Zero

from shardwise import _compat
from shardwise._compat import ClosedJaxpr, ad
from shardwise._jaxpr.collectives import SUMS, communicates, is_collective, named_axes
from shardwise._jaxpr.nesting import primitives
from shardwise._jaxpr.tracing.cleaning import cleaned
from shardwise._jaxpr.types import plain_type, varying_axes

from .flow import Tags, join
from .gradients import transposes_across_shards
from .linearity import is_linear
from .per_shard import Site, per_shard, per_shard_p
from .variance import Typing

UNCLEAR_RULE = (
    "Cannot differentiate this shard_map: a custom_vjp rule meets a collective, and "
    "it is unclear whether the rule expects the cotangent of a shared value to be "
    "summed over shards already.\nMove the collective out of the custom_vjp, or cast "
    "the shared values with lax.pcast(x, axis, to='varying') so that jax.shard_map "
    "accepts the function, or pass check_vma=False."
)


def check_cast_is_harmless(rule: Jaxpr, count: int) -> None:
    """Raise if it matters whether a rule's last `count` inputs are summed before it."""
    if not is_linear(rule, count):
        raise ValueError(
            "Cannot differentiate this shard_map: a custom_vjp rule that is not linear "
            "is applied to a replicated value, which a lax.pcast may have made each "
            "shard's own. Only JAX's types could tell, and they refuse the function.\n"
            "Remove every pcast to apply the rule to the sum over shards. To apply it "
            "on each shard, add `0 * lax.axis_index(axis)` to its operand."
        )


class _WholeCotangents(Typing):
    """Refuses a rule that sums a cotangent which is already whole."""

    def first_order(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> Tags:
        is_sum = eqn.primitive.name in SUMS and is_collective(eqn, self.axes)
        if is_sum and not named_axes(eqn) & self.axes <= join(ins):
            raise ValueError(UNCLEAR_RULE)
        return super().first_order(eqn, ins, control)


def _backward(jaxpr, args, cotangents, divisors, site) -> tuple[ClosedJaxpr, list]:
    """The transposed jaxpr, and which of `args` it returns a cotangent for."""
    reached = []

    def backward(*values):
        given = iter(values)
        primals = [
            ad.UndefinedPrimal(var.aval) if ad.is_undefined_primal(arg) else next(given)
            for arg, var in zip(args, jaxpr.jaxpr.invars)
        ]
        seeds = [
            Zero(plain_type(ct.aval)) if type(ct) is Zero else part(next(given), n)
            for ct, n in zip(cotangents, divisors)
        ]
        results = ad.backward_pass(jaxpr.jaxpr, False, jaxpr.consts, primals, seeds)
        reached.extend(type(result) is not Zero for result in results)
        return [result for result in results if type(result) is not Zero]

    def part(value, count):
        return value if count == 1 else value / count

    avals = [plain_type(jax.typeof(value)) for value in _operands(args, cotangents)]
    with site.hide():
        return cleaned(_compat.stage(backward, avals, jaxpr.jaxpr.debug_info)), reached


def _operands(args, cotangents) -> list:
    known = [arg for arg in args if not ad.is_undefined_primal(arg)]
    return known + [ct for ct in cotangents if type(ct) is not Zero]


def _rule_sums_for_itself(forward: Jaxpr, backward: Jaxpr, site: Site) -> bool:
    """Whether a backward rule was written with JAX's whole cotangents in mind."""
    if "custom_lin" not in primitives(forward):
        return False
    if not (site.spans_shards or communicates(backward, site.axes)):
        return False
    if transposes_across_shards(backward, site.axes):
        return False  # The rule calls `jax.vjp`, which transposed them into parts.
    if not site.is_custom_vjp:
        raise ValueError(UNCLEAR_RULE)
    return True


def _transpose(cotangents, *args, jaxpr, types, site):
    cotangents = [
        Zero(aval) if aval.dtype == jax.dtypes.float0 else ct
        for ct, aval in zip(cotangents, types)
    ]
    avals = [a.aval if ad.is_undefined_primal(a) else jax.typeof(a) for a in args]
    sizes = site.mesh.shape

    def divisors(axes):
        return [math.prod(sizes[a] for a in axes - varying_axes(t)) for t in types]

    reach = site.reach(jaxpr.jaxpr, [*avals, *types])
    backward, reached = _backward(jaxpr, args, cotangents, divisors(reach), site)
    if not (named := site.reach(backward.jaxpr, [])) <= reach:
        reach |= named  # A backward rule names an axis that the forward pass does not.
        backward, _ = _backward(jaxpr, args, cotangents, divisors(reach), site)
    targets = [aval for aval, hit in zip(avals, reached) if hit]
    operands = _operands(args, cotangents)

    varying = [reach] * len(targets)
    live = [t for t, ct in zip(types, cotangents) if type(ct) is not Zero]
    if "custom_lin" in primitives(jaxpr.jaxpr) and any(
        site.casts - varying_axes(aval) for aval in live
    ):
        check_cast_is_harmless(backward.jaxpr, len(live))
    is_mixed = any(varying_axes(aval) != reach for aval in targets + live)
    if is_mixed and _rule_sums_for_itself(jaxpr.jaxpr, backward.jaxpr, site):
        backward, _ = _backward(jaxpr, args, cotangents, [1] * len(types), site)
        ins = [varying_axes(jax.typeof(operand)) for operand in operands]
        typing = _WholeCotangents if site.spans_shards else Typing
        varying = typing(site.axes).run(backward.jaxpr, ins)

    extra = [axes - varying_axes(aval) for aval, axes in zip(targets, varying)]
    part_types = [
        site.typed(aval.to_tangent_aval(), varying_axes(aval) | axes)
        for aval, axes in zip(targets, extra)
    ]
    parts = per_shard(
        backward, operands, part_types, site._replace(is_custom_vjp=False)
    )
    sums = (
        lax.psum(part, tuple(a for a in sizes if a in axes))
        for part, axes in zip(parts, extra)
    )
    return [next(sums) if hit else None for hit in reached]


ad.primitive_transposes[per_shard_p] = _transpose
