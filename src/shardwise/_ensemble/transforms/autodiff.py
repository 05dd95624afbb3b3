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

from shardwise._jaxpr.editing import prune
from shardwise._jaxpr.masks import Mask, invert, merge
from shardwise._jaxpr.nesting import has_effects
from shardwise._regions import Variation

from ..keys import unused
from ..layout import Layout
from ..primitive import bind, bind_pruned, ensemble_p
from .custom_gradients import has_custom_vjp, jvp_of_member
from .repeats import without_repeats
from .transposition import split_linear, transposed
from .weights import better_left_to_jax, through_vmap


def _jvp(
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    jaxpr: ClosedJaxpr,
    layout: Layout,
) -> tuple[list[Any], list[Any]]:
    moving = tuple(type(t) is not ad.Zero for t in tangents)
    tangents = list(compress(tangents, moving))
    if better_left_to_jax(jaxpr, layout, moving):
        f = through_vmap(jaxpr, layout, moving)
        fixed = list(compress(primals, invert(moving)))
        g = lambda *xs: f(*merge(moving, fixed, xs))
        return jax.jvp(g, list(compress(primals, moving)), tangents)
    both, moved = jvp_of_member(jaxpr, layout, moving)
    rule = _with_residuals if has_effects(both) else _with_recomputation
    outs, out_tangents = rule(jaxpr, both, layout, primals, tangents, moving, moved)
    zeros = (
        ad.Zero(jax.typeof(x).to_tangent_aval()) for x in compress(outs, invert(moved))
    )
    return outs, merge(moved, zeros, out_tangents)


def _split(
    both: ClosedJaxpr, layout: Layout, moved: Mask
) -> tuple[ClosedJaxpr, ClosedJaxpr]:
    """The part of a `jvp` that gives results and residuals, and its linear part."""
    linear = tuple(i >= len(layout.mapped) for i in range(len(both.in_avals)))
    tangents = [False] * len(layout.out_mapped) + [True] * sum(moved)
    return split_linear(both, linear, layout.axis, layout.size, tangents)


def _with_recomputation(
    jaxpr: ClosedJaxpr,
    both: ClosedJaxpr,
    layout: Layout,
    primals: Sequence[Any],
    tangents: Sequence[Any],
    moving: Mask,
    moved: Mask,
) -> tuple[list[Any], list[Any]]:
    operands, first = primals, layout
    if has_custom_vjp(jaxpr):
        # The results come from its forward rule, which has a `jvp` of its own.
        known, _ = _split(both, layout, moved)
        count = len(layout.out_mapped)
        jaxpr, kept = prune(
            known, tuple(i < count for i in range(len(known.out_avals)))
        )
        operands = list(compress(primals, kept))
        first = layout.replace(mapped=tuple(compress(layout.mapped, kept)))
    outs = bind(jaxpr, first, operands)
    if not any(moved):
        return outs, []
    extended = layout.replace(
        mapped=(*layout.mapped, *compress(layout.mapped, moving)),
        out_mapped=(*layout.out_mapped, *compress(layout.out_mapped, moved)),
        record=False,
    )
    used = [False] * len(outs) + [True] * sum(moved)
    return outs, bind_pruned(both, extended, [*map(unused, primals), *tangents], used)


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
    known, rest = _split(both, layout, moved)
    rest = without_repeats(rest, known, layout.axis, layout.size)
    saved = Variation(layout.axis, pooled=False)(known, layout.mapped)[count:]
    first = layout.replace(out_mapped=layout.out_mapped + saved, record=False)
    outs = bind(known, first, primals)
    second = first.replace(
        mapped=(*saved, *compress(layout.mapped, moving)),
        out_mapped=tuple(compress(layout.out_mapped, moved)),
    )
    return outs[:count], bind(rest, second, [*map(unused, outs[count:]), *tangents])


def _transpose(
    cotangents: Sequence[Any], *args: Any, jaxpr: ClosedJaxpr, layout: Layout
) -> list[Any]:
    linear = tuple(map(ad.is_undefined_primal, args))
    given = tuple(type(x) is not ad.Zero for x in cotangents)
    with jax.debug_key_reuse(False):  # Shared draws may be repeated on the way.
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
