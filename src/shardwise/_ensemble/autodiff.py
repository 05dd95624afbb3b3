"""Differentiate an ensemble by differentiating its member.

The tangents come from an ensemble of their own, which repeats the member's work. So
reverse mode saves nothing but the inputs, and the values that a member needs on its
way back live in one thread's scratch memory rather than in arrays of all members.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr
from jax.interpreters import ad

from .._compat import (
    extend_axis_env_nd,
    jvp_jaxpr,
    no_mesh,
)
from .backends import plan_for
from .jaxprs import Mask, has_effects, invert, merge
from .layout import Layout
from .primitive import bind, bind_pruned, ensemble_p
from .regions import vmapped
from .report import describe
from .transposition import split_linear, transposed
from .variation import Variation

# With more shared parameters than this, a gradient for each member is too dear.
_MANY = 1024


def _better_left_to_jax(jaxpr: ClosedJaxpr, layout: Layout, moving: Mask) -> bool:
    """Whether to differentiate plain vmap, which sums over members as it goes.

    That is one matrix product for a shared weight, where we would make an outer product
    for each member. It is an option when XLA's regions forfeit equal bits anyway.
    """
    avals: Any = jaxpr.in_avals
    shared = [a for a, t, m in zip(avals, moving, layout.mapped) if t and not m]
    typed = layout.placement and layout.placement.is_typed
    if sum(a.size for a in shared) <= _MANY or typed or layout.record:
        return False
    plan = plan_for(jaxpr, layout, layout.platform)
    return not has_effects(jaxpr) and not describe([(plan, layout)]).reproducible


def _jvp(
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    jaxpr: ClosedJaxpr,
    layout: Layout,
) -> tuple[list[Any], list[Any]]:
    moving = tuple(type(t) is not ad.Zero for t in tangents)
    tangents = list(compress(tangents, moving))
    if _better_left_to_jax(jaxpr, layout, moving):
        f = vmapped(jaxpr, layout.mapped, layout.out_mapped, layout.size, layout.axis)
        fixed = list(compress(primals, invert(moving)))
        g = lambda *xs: f(*merge(moving, fixed, xs))
        return jax.jvp(g, list(compress(primals, moving)), tangents)
    with no_mesh(), extend_axis_env_nd([(layout.axis, layout.size)]):
        both, moved = jvp_jaxpr(jaxpr, moving, False)
    rule = _with_residuals if has_effects(both) else _with_recomputation
    outs, out_tangents = rule(
        jaxpr, both, layout, primals, tangents, moving, tuple(moved)
    )
    zeros = (
        ad.Zero(jax.typeof(x).to_tangent_aval()) for x in compress(outs, invert(moved))
    )
    return outs, merge(moved, zeros, out_tangents)


def _with_recomputation(
    jaxpr: ClosedJaxpr,
    both: ClosedJaxpr,
    layout: Layout,
    primals: Sequence[Any],
    tangents: Sequence[Any],
    moving: Mask,
    moved: Mask,
) -> tuple[list[Any], list[Any]]:
    outs = bind(jaxpr, layout, primals)
    if not any(moved):
        return outs, []
    extended = layout.replace(
        mapped=(*layout.mapped, *compress(layout.mapped, moving)),
        out_mapped=(*layout.out_mapped, *compress(layout.out_mapped, moved)),
        record=False,
    )
    used = [False] * len(outs) + [True] * sum(moved)
    return outs, bind_pruned(both, extended, [*primals, *tangents], used)


def _with_residuals(
    jaxpr: ClosedJaxpr,
    both: ClosedJaxpr,
    layout: Layout,
    primals: Sequence[Any],
    tangents: Sequence[Any],
    moving: Mask,
    moved: Mask,
) -> tuple[list[Any], list[Any]]:
    """For a member that prints or calls the host, which must not happen twice."""
    count = len(layout.out_mapped)
    linear = (False,) * len(primals) + (True,) * len(tangents)
    known, rest = split_linear(
        both, linear, layout, [False] * count + [True] * sum(moved)
    )
    saved = Variation(layout.axis, pooled=False)(known, layout.mapped)[count:]
    first = layout.replace(out_mapped=layout.out_mapped + saved, record=False)
    outs = bind(known, first, primals)
    second = first.replace(
        mapped=(*saved, *compress(layout.mapped, moving)),
        out_mapped=tuple(compress(layout.out_mapped, moved)),
    )
    return outs[:count], bind(rest, second, [*outs[count:], *tangents])


def _transpose(
    cotangents: Sequence[Any], *args: Any, jaxpr: ClosedJaxpr, layout: Layout
) -> list[Any]:
    linear = tuple(map(ad.is_undefined_primal, args))
    given = tuple(type(x) is not ad.Zero for x in cotangents)
    member, nonzero = transposed(jaxpr, layout, linear, given)
    backward = layout.replace(
        mapped=(
            *compress(layout.mapped, invert(linear)),
            *compress(layout.out_mapped, given),
        ),
        out_mapped=tuple(compress(compress(layout.mapped, linear), nonzero)),
        backward=True,
    )
    operands = [*compress(args, invert(linear)), *compress(cotangents, given)]
    results = bind_pruned(member, backward, operands, [True] * sum(nonzero))
    nothing = [None] * len(args)
    return merge(linear, nothing, merge(nonzero, nothing, results))


ad.primitive_jvps[ensemble_p] = _jvp
ad.primitive_transposes[ensemble_p] = _transpose
