"""The transpose of `per_shard`, where cotangents are summed over shards.

Outside the primitive, as in JAX, every shard holds the whole cotangent of a shared
value. Inside it, each shard holds a part, and the parts add up. That is what code
written for one device computes, and what JAX's untyped collectives transpose to.
"""

import math
from collections.abc import Sequence
from itertools import compress

import jax
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters.ad import UndefinedPrimal, Zero

from shardwise import _compat
from shardwise._compat import ClosedJaxpr, ad
from shardwise._jaxpr.collectives import SUMS, communicates, is_collective, named_axes
from shardwise._jaxpr.masks import invert, merge
from shardwise._jaxpr.nesting import primitives
from shardwise._jaxpr.tracing.cleaning import cleaned
from shardwise._jaxpr.types import Aval, plain_type, varying_axes

from ..analysis.flow import NONE, Tags, join
from ..analysis.gradients import transposes_across_shards
from ..analysis.linearity import is_linear
from ..analysis.variance import Typing
from ..call.specs import Axes
from .per_shard import Site, per_shard, per_shard_p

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


def _rule_sums_for_itself(backward: Jaxpr, site: Site) -> bool:
    """Whether a backward rule was written with JAX's whole cotangents in mind."""
    if not (site.spans_shards or communicates(backward, site.axes)):
        return False
    if transposes_across_shards(backward, site.axes):
        return False  # The rule calls `jax.vjp`, which transposed them into parts.
    if not site.is_custom_vjp:
        raise ValueError(UNCLEAR_RULE)
    return True


def _transpose(
    cotangents: Sequence[Array | Zero],
    *args: Array | UndefinedPrimal,
    jaxpr: ClosedJaxpr,
    types: Sequence[Aval],
    site: Site,
) -> list[Array | None]:
    is_known = [not isinstance(arg, UndefinedPrimal) for arg in args]
    is_live = [
        type(ct) is not Zero and aval.dtype != jax.dtypes.float0
        for ct, aval in zip(cotangents, types)
    ]
    operands = [*compress(args, is_known), *compress(cotangents, is_live)]
    given, live = list(map(jax.typeof, operands)), list(compress(types, is_live))
    avals = [a.aval if isinstance(a, UndefinedPrimal) else jax.typeof(a) for a in args]
    sizes, is_reached = site.mesh.shape, []

    def transposed(parted: Axes) -> ClosedJaxpr:
        """The backward pass, given parts of the cotangents shared along `parted`."""

        def part(whole: Array, aval: Aval) -> Array:
            count = math.prod(sizes[axis] for axis in parted - varying_axes(aval))
            return whole if count == 1 else whole / count

        def backward(*values: Array) -> list[object]:
            unknown = map(UndefinedPrimal, compress(jaxpr.in_avals, invert(is_known)))
            dead = compress(types, invert(is_live))
            zeros = (Zero(plain_type(aval).to_tangent_aval()) for aval in dead)
            seeds = merge(is_live, zeros, map(part, values[sum(is_known) :], live))
            primals = merge(is_known, unknown, values)
            results = ad.backward_pass(jaxpr.jaxpr, False, jaxpr.consts, primals, seeds)
            is_reached[:] = [type(result) is not Zero for result in results]
            return list(compress(results, is_reached))

        with site.hide():
            plain = list(map(plain_type, given))
            return cleaned(_compat.stage(backward, plain, jaxpr.jaxpr.debug_info))

    reach = site.reach(jaxpr.jaxpr, [*avals, *types])
    backward = transposed(reach)
    if not (named := site.reach(backward.jaxpr, [])) <= reach:
        reach |= named  # A backward rule names an axis that the forward pass does not.
        backward = transposed(reach)
    targets = list(compress(avals, is_reached))

    varying = [reach] * len(targets)
    if "custom_lin" in primitives(jaxpr.jaxpr):  # What a `custom_vjp` linearises to.
        if any(site.casts - varying_axes(aval) for aval in live):
            check_cast_is_harmless(backward.jaxpr, len(live))
        is_mixed = any(varying_axes(aval) != reach for aval in targets + live)
        if is_mixed and _rule_sums_for_itself(backward.jaxpr, site):
            backward = transposed(NONE)
            typing = (_WholeCotangents if site.spans_shards else Typing)(site.axes)
            varying = typing.run(backward.jaxpr, list(map(varying_axes, given)))

    extra = [axes - varying_axes(aval) for aval, axes in zip(targets, varying)]
    part_types = [
        site.typed(aval.to_tangent_aval(), varying_axes(aval) | axes)
        for aval, axes in zip(targets, extra)
    ]
    site = site._replace(is_custom_vjp=False)
    sums = (
        lax.psum(part, tuple(axis for axis in sizes if axis in axes))
        for part, axes in zip(per_shard(backward, operands, part_types, site), extra)
    )
    return [next(sums) if flag else None for flag in is_reached]


ad.primitive_transposes[per_shard_p] = _transpose
