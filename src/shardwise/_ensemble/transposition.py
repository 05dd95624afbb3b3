"""The member that carries cotangents backward.

Every member treats a shared value as its own copy. So the cotangent of a shared result
goes to one member, and that of a shared input is a `psum` over all of them.
"""

from collections.abc import Hashable, Sequence
from itertools import compress
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import ad

from .._compat import (
    backward_pass,
    extend_axis_env_nd,
    no_mesh,
    partial_eval_jaxpr_nounits,
    scan_counts,
    weakref_lru_cache,
)
from .._trace.jaxprs import interpret, rebind
from .jaxprs import Mask, evaluate, inline, invert, merge, trace
from .layout import Layout
from .planning import Policy, is_barrier
from .variation import Variation, mask_of

# Members may each carry a cotangent of up to this many numbers from step to step.
_LARGE = 256


def split_linear(
    jaxpr: ClosedJaxpr, linear: Mask, layout: Layout, instantiate: Any
) -> tuple[ClosedJaxpr, ClosedJaxpr]:
    """The part of `jaxpr` that ends with residuals, and the part linear in the rest."""
    with no_mesh(), extend_axis_env_nd([(layout.axis, layout.size)]):
        return partial_eval_jaxpr_nounits(jaxpr, linear, instantiate)[:2]


def for_first_member(x: Any, axis: Hashable) -> Any:
    return lax.select(lax.axis_index(axis) == 0, x, jnp.zeros_like(x))


def _summing_each_step(
    closed: ClosedJaxpr, mapped: Mask, linear: Mask, layout: Layout
) -> ClosedJaxpr:
    """Make the scans that XLA drives sum large shared cotangents at every step.

    Otherwise their carry would hold one for each member. A shared tangent is given to
    the first member before the scan, and spread by a `psum` inside it: that changes
    nothing going forward, and its transpose is what we want.
    """
    axis, policy = layout.axis, Policy(layout.axis, layout.backend == "lanes")
    flat = inline(
        closed, lambda eqn: eqn.primitive.name == "jit" and is_barrier(eqn, policy)
    )
    varying = set(compress(flat.jaxpr.invars, mapped))
    tangents = set(compress(flat.jaxpr.invars, linear))
    chosen: dict[int, Mask] = {}
    for eqn in flat.jaxpr.eqns:
        own, moving = mask_of(eqn.invars, varying), mask_of(eqn.invars, tangents)
        varying.update(
            compress(eqn.outvars, Variation(axis, False).of_equation(eqn, own))
        )
        tangents.update(eqn.outvars if any(moving) else ())
        if eqn.primitive.name == "scan" and is_barrier(eqn, policy):
            avals: Any = [atom.aval for atom in eqn.invars]
            mask = tuple(
                i < scan_counts(eqn.params)[0]
                and moving[i]
                and not own[i]
                and a.size > _LARGE
                for i, a in enumerate(avals)
            )
            chosen.update({id(eqn): mask} if any(mask) else {})
    if not chosen:
        return closed

    def rule(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        if (mask := chosen.get(id(eqn))) is None:
            return rebind(eqn, args)
        old = eqn.params["jaxpr"]

        def body(*xs: Any) -> list[Any]:
            return evaluate(
                old, *(lax.psum(x, axis) if m else x for x, m in zip(xs, mask))
            )

        args = [for_first_member(x, axis) if m else x for x, m in zip(args, mask)]
        return rebind(eqn, args, jaxpr=trace(body, old.in_avals, axis, layout.size))

    return trace(
        lambda *xs: interpret(flat, xs, rule), closed.in_avals, axis, layout.size
    )


@weakref_lru_cache
def transposed(
    jaxpr: ClosedJaxpr, layout: Layout, linear: Mask, given: Mask
) -> tuple[ClosedJaxpr, Mask]:
    """A member from the known inputs and the `given` cotangents to those of the others.

    The mask says which `linear` inputs get a cotangent that is not plainly zero.
    """
    axis, fixed = layout.axis, invert(linear)
    known, rest = split_linear(jaxpr, linear, layout, True)
    saved = Variation(axis, pooled=False)(known, tuple(compress(layout.mapped, fixed)))
    linear_mapped = tuple(compress(layout.mapped, linear))
    moving = (False,) * len(saved) + (True,) * len(linear_mapped)
    rest = _summing_each_step(rest, saved + linear_mapped, moving, layout)
    in_avals: Any = jaxpr.in_avals
    out_avals: Any = jaxpr.out_avals
    nonzero: list[bool] = []

    def member(*args: Any) -> list[Any]:
        residuals = evaluate(known, *args[: sum(fixed)])
        seeds = zip(args[sum(fixed) :], compress(layout.out_mapped, given))
        cotangents = merge(
            given,
            map(ad.Zero, compress(out_avals, invert(given))),
            (x if mapped else for_first_member(x, axis) for x, mapped in seeds),
        )
        inputs = [*residuals, *map(ad.UndefinedPrimal, compress(in_avals, linear))]
        results = backward_pass(rest.jaxpr, False, rest.consts, inputs, cotangents)
        results = results[len(residuals) :]
        nonzero.extend(type(x) is not ad.Zero for x in results)
        pairs = compress(zip(results, linear_mapped), nonzero)
        return [x if mapped else lax.psum(x, axis) for x, mapped in pairs]

    avals = [*compress(in_avals, fixed), *compress(out_avals, given)]
    return trace(member, avals, axis, layout.size), tuple(nonzero)
