"""Differentiate an ensemble by differentiating its member.

The tangents come from an ensemble of their own, which repeats the member's work. So
reverse mode saves nothing but the inputs, and the values that a member needs on its
way back live in one thread's scratch memory rather than in arrays of all members.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr
from jax.interpreters import ad

from .._compat_ens import (
    backward_pass,
    extend_axis_env_nd,
    jvp_jaxpr,
    no_mesh,
    partial_eval_jaxpr_nounits,
    weakref_lru_cache,
)
from .jaxprs import Mask, evaluate, invert, merge, trace
from .layout import Layout
from .planning import has_effects
from .primitive import bind, bind_pruned, ensemble_p
from .variation import Variation


def _split(
    jaxpr: ClosedJaxpr, linear: Mask, layout: Layout, instantiate: Any
) -> tuple[ClosedJaxpr, ClosedJaxpr]:
    """The part of `jaxpr` that ends with residuals, and the part linear in the rest."""
    with no_mesh(), extend_axis_env_nd([(layout.axis, layout.size)]):
        return partial_eval_jaxpr_nounits(jaxpr, linear, instantiate)[:2]


def _jvp(
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    jaxpr: ClosedJaxpr,
    layout: Layout,
) -> tuple[list[Any], list[Any]]:
    moving = tuple(type(t) is not ad.Zero for t in tangents)
    tangents = list(compress(tangents, moving))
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
    known, rest = _split(both, linear, layout, [False] * count + [True] * sum(moved))
    saved = Variation(layout.axis, pooled=False)(known, layout.mapped)[count:]
    first = layout.replace(out_mapped=layout.out_mapped + saved, record=False)
    outs = bind(known, first, primals)
    second = first.replace(
        mapped=(*saved, *compress(layout.mapped, moving)),
        out_mapped=tuple(compress(layout.out_mapped, moved)),
    )
    return outs[:count], bind(rest, second, [*outs[count:], *tangents])


@weakref_lru_cache
def _transposed(
    jaxpr: ClosedJaxpr, layout: Layout, linear: Mask, given: Mask
) -> tuple[ClosedJaxpr, Mask]:
    """A member from the known inputs and `given` cotangents to the inputs' cotangents.

    Every member treats a shared value as its own copy. So the cotangent of a shared
    result goes to one member, and that of a shared input is the sum over all.
    """
    known, rest = _split(jaxpr, linear, layout, True)
    in_avals: Any = jaxpr.in_avals
    out_avals: Any = jaxpr.out_avals
    count = linear.count(False)
    nonzero: list[bool] = []

    def for_first_member(x: Any) -> Any:
        return lax.select(lax.axis_index(layout.axis) == 0, x, jnp.zeros_like(x))

    def member(*args: Any) -> list[Any]:
        residuals = evaluate(known, *args[:count])
        seeds = zip(args[count:], compress(layout.out_mapped, given))
        cotangents = merge(
            given,
            map(ad.Zero, compress(out_avals, invert(given))),
            (x if mapped else for_first_member(x) for x, mapped in seeds),
        )
        inputs = [*residuals, *map(ad.UndefinedPrimal, compress(in_avals, linear))]
        results = backward_pass(rest.jaxpr, False, rest.consts, inputs, cotangents)
        results = results[len(residuals) :]
        nonzero.extend(type(x) is not ad.Zero for x in results)
        pairs = compress(zip(results, compress(layout.mapped, linear)), nonzero)
        return [x if mapped else lax.psum(x, layout.axis) for x, mapped in pairs]

    avals = [*compress(in_avals, invert(linear)), *compress(out_avals, given)]
    return trace(member, avals, layout.axis, layout.size), tuple(nonzero)


def _transpose(
    cotangents: Sequence[Any], *args: Any, jaxpr: ClosedJaxpr, layout: Layout
) -> list[Any]:
    linear = tuple(map(ad.is_undefined_primal, args))
    given = tuple(type(x) is not ad.Zero for x in cotangents)
    member, nonzero = _transposed(jaxpr, layout, linear, given)
    backward = layout.replace(
        mapped=(
            *compress(layout.mapped, invert(linear)),
            *compress(layout.out_mapped, given),
        ),
        out_mapped=tuple(compress(compress(layout.mapped, linear), nonzero)),
    )
    operands = [*compress(args, invert(linear)), *compress(cotangents, given)]
    results = bind_pruned(member, backward, operands, [True] * sum(nonzero))
    nothing = [None] * len(args)
    return merge(linear, nothing, merge(nonzero, nothing, results))


ad.primitive_jvps[ensemble_p] = _jvp
ad.primitive_transposes[ensemble_p] = _transpose
