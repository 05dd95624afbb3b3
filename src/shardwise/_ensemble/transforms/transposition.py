"""The member that carries cotangents backward.

Every member treats a shared value as its own copy. So the cotangent of a shared result
goes to one member, and that of a shared input is a `psum` over all of them. Work on
shared values alone is the exception: see `totals`.
"""

import functools
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress, zip_longest
from typing import Any

from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import ad

from shardwise._compat import (
    backward_pass,
    extend_axis_env_nd,
    no_mesh,
    partial_eval_jaxpr_nounits,
    scan_counts,
    weakref_lru_cache,
)
from shardwise._jaxpr.editing import inline
from shardwise._jaxpr.interpreter import evaluate, rebind, run_jaxpr
from shardwise._jaxpr.masks import Mask, invert, mask_of, merge
from shardwise._jaxpr.tracing import retrace
from shardwise._regions import Variation, cuts

from ..layout import Layout
from .hoisting import hoisted
from .totals import for_first_member, with_totals

# Members may each carry a cotangent of up to this many numbers from step to step.
_LARGE = 256


def split_linear(
    jaxpr: ClosedJaxpr, linear: Mask, axis: Hashable, size: int, instantiate: Any
) -> tuple[ClosedJaxpr, ClosedJaxpr]:
    """The part of `jaxpr` that ends with residuals, and the part linear in the rest."""
    with no_mesh(), extend_axis_env_nd([(axis, size)]):
        return partial_eval_jaxpr_nounits(jaxpr, linear, instantiate)[:2]


def _summing_each_step(
    closed: ClosedJaxpr, mapped: Mask, linear: Mask, layout: Layout
) -> ClosedJaxpr:
    """Make the scans that XLA drives sum large shared cotangents at every step.

    Otherwise their carry would hold one for each member. A shared tangent is given to
    the first member before the scan, and spread by a `psum` inside it: that changes
    nothing going forward, and its transpose is what we want.
    """
    axis, backend = layout.axis, layout.backend
    flat = inline(
        closed, lambda eqn: eqn.primitive.name == "jit" and cuts(eqn, axis, backend)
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
        if eqn.primitive.name == "scan" and cuts(eqn, axis, backend):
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
            return run_jaxpr(
                old, *(lax.psum(x, axis) if m else x for x, m in zip(xs, mask))
            )

        args = [for_first_member(x, axis) if m else x for x, m in zip(args, mask)]
        return rebind(eqn, args, jaxpr=retrace(body, old.in_avals, axis, layout.size))

    return retrace(
        lambda *xs: evaluate(flat, xs, rule), closed.in_avals, axis, layout.size
    )


def pull_back(
    closed: ClosedJaxpr, residuals: Sequence[Any], given: Mask, seeds: Iterable[Any]
) -> list[Any]:
    """The cotangents of the inputs after `residuals`, or None for those that are zero.

    `seeds` are the cotangents of the `given` results.
    """
    in_avals: Any = closed.in_avals[len(residuals) :]
    out_avals: Any = closed.out_avals
    cotangents = merge(given, map(ad.Zero, compress(out_avals, invert(given))), seeds)
    inputs = [*residuals, *map(ad.UndefinedPrimal, in_avals)]
    results = backward_pass(closed.jaxpr, False, closed.consts, inputs, cotangents)
    return [None if type(x) is ad.Zero else x for x in results[len(residuals) :]]


@weakref_lru_cache
def transposed(
    jaxpr: ClosedJaxpr, layout: Layout, linear: Mask, given: Mask
) -> tuple[ClosedJaxpr, Mask]:
    """A member from the known inputs and the `given` cotangents to those of the others.

    The mask says which `linear` inputs get a cotangent that is not plainly zero.
    """
    axis, size, fixed = layout.axis, layout.size, invert(linear)
    alone = size == 1 and not any(layout.mapped + layout.out_mapped)
    if not alone:
        jaxpr = hoisted(jaxpr, layout.mapped, linear, axis, size)
    known, rest = split_linear(jaxpr, linear, axis, size, True)
    variation = Variation(axis, pooled=False, unchecked=True)
    saved = variation(known, tuple(compress(layout.mapped, fixed)))
    own = tuple(compress(layout.mapped, linear))
    mapped, moving = saved + own, (False,) * len(saved) + (True,) * len(own)
    if not alone:
        rest = with_totals(rest, mapped, moving, axis, size)
    more = len(rest.in_avals) - len(mapped)
    rest = _summing_each_step(
        rest, mapped + (False,) * more, moving + (True,) * more, layout
    )
    nonzero: list[bool] = []

    def member(*args: Any) -> list[Any]:
        residuals = run_jaxpr(known, *args[: sum(fixed)])
        pairs = zip(args[sum(fixed) :], compress(layout.out_mapped, given))
        seeds = (x if mapped else for_first_member(x, axis) for x, mapped in pairs)
        found = pull_back(rest, residuals, given, seeds)
        results = []
        for share, total, mapped in zip_longest(
            found[: len(own)], found[len(own) :], own
        ):
            part = share if mapped or share is None else lax.psum(share, axis)
            parts = [x for x in (part, total) if x is not None]
            nonzero.append(bool(parts))
            results += [functools.reduce(lax.add, parts)] if parts else []
        return results

    avals = [*compress(jaxpr.in_avals, fixed), *compress(jaxpr.out_avals, given)]
    return retrace(member, avals, axis, size), tuple(nonzero)
