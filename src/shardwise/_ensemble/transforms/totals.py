"""Transpose work on shared values once, after the sum over members, as vmap does.

A member's share of a cotangent may overflow there while the total does not, and shares
of both signs times an infinite slope add up to NaN. So a tangent that leaves such work
passes a `psum`, whose transpose makes a total of shares. One that enters it is kept for
the first member, whose transpose makes shares of a total. The jaxprs made here mean
something only when transposed.
"""

from collections.abc import Hashable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from shardwise._jaxpr.interpreter import evaluate, rebind
from shardwise._jaxpr.masks import Mask, merge
from shardwise._jaxpr.nesting import map_children, variables
from shardwise._jaxpr.tracing import retrace
from shardwise._jaxpr.types import is_inexact

from .hoisting import Work, has_shared_work, work_of


def for_first_member(x: Array, axis: Hashable) -> Array:
    return lax.select(lax.axis_index(axis) == 0, x, jnp.zeros_like(x))


class _Shared(NamedTuple):
    """A shared tangent, for readers that send back a total, and for the others."""

    total: Array
    share: Array


def _share(x: Array | _Shared) -> Array:
    return x.share if isinstance(x, _Shared) else x


def _evaluate(
    closed: ClosedJaxpr, args: Sequence[Any], own: Mask, moving: Mask, axis: Hashable
) -> list[Array]:
    works = {id(work.eqn): work for work in work_of(closed, own, moving, axis)}
    once, read = set(), set()
    for work in reversed(works.values()):
        feeds = not read.isdisjoint(work.eqn.outvars)
        if work.is_shared and (feeds or work.scales_shared_values()):
            once.add(id(work.eqn))
            read.update(variables(compress(work.eqn.invars, work.moving)))

    def total(x: Array | _Shared, moves: bool) -> Array:
        if isinstance(x, _Shared):
            return x.total
        return for_first_member(x, axis) if moves and is_inexact(x) else x

    def run(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        work = works[id(eqn)]
        if id(eqn) not in once:
            return rebind(eqn, list(map(_share, args)), **_inside(work))
        results = rebind(eqn, list(map(total, args, work.moving)))
        return [
            _Shared(x, lax.psum(x, axis)) if moves and is_inexact(x) else x
            for x, moves in zip(results, work.moving_results)
        ]

    return list(map(_share, evaluate(closed, args, run)))


def _inside(work: Work) -> dict[str, Any]:
    """New parameters, for shared work that could not be moved out of an equation."""
    if work.eqn.primitive.name == "ensemble" or not work.scales_shared_values():
        return {}
    bodies, axis = iter(work.bodies()), work.axis

    def rewrite(old: Any) -> Any:
        body, own, moving = next(bodies)
        marked = lambda *xs: _evaluate(body, xs, own, moving, axis)
        new = retrace(marked, body.in_avals, axis, lax.axis_size(axis))
        return new if isinstance(old, ClosedJaxpr) else new.jaxpr

    return map_children(work.eqn, rewrite)


def with_totals(
    closed: ClosedJaxpr, own: Mask, moving: Mask, axis: Hashable, size: int
) -> ClosedJaxpr:
    """`closed`, which is linear in its `moving` inputs, ready to be transposed.

    If it has shared work, it takes those inputs a second time, at the end. That copy's
    cotangent is a total already.
    """
    if not has_shared_work(closed, own, moving, axis):
        return closed

    def marked(*xs: Array) -> list[Array]:
        copies = merge(moving, xs, xs[len(own) :])
        args = [
            _Shared(copy, x) if moves and not mapped else x
            for x, copy, moves, mapped in zip(xs, copies, moving, own)
        ]
        return _evaluate(closed, args, own, moving, axis)

    avals = [*closed.in_avals, *compress(closed.in_avals, moving)]
    return retrace(marked, avals, axis, size)
