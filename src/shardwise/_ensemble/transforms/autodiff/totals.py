"""Put the sums over members where a linear jaxpr's transpose needs them.

Shared work is transposed once, after the sum, as vmap does. A member's share of a
cotangent may overflow there while the total does not, and shares of both signs times an
infinite slope add up to NaN. So a tangent that leaves such work passes a `psum`, whose
transpose makes a total of shares. One that enters it is kept for the first member. The
jaxprs made here mean something only when transposed.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from shardwise._jaxpr.control import view_scan
from shardwise._jaxpr.editing import inline
from shardwise._jaxpr.interpreter import rebind, run_jaxpr
from shardwise._jaxpr.masks import Mask, merge
from shardwise._jaxpr.nesting import map_children, variables
from shardwise._jaxpr.types import avals_of
from shardwise._regions import cuts

from .marks import for_first_member
from .sharing import Roles, Work, evaluate_work, has_shared_work, rewrite, work_of

# Members may each carry a cotangent of up to this many numbers from step to step.
_LARGE = 256


class _TwoWays(NamedTuple):
    """A shared tangent, for readers that send back a total, and for the others."""

    total: Array
    share: Array


def _share(x: Array | _TwoWays) -> Array:
    return x.share if isinstance(x, _TwoWays) else x


def _evaluate(
    closed: ClosedJaxpr, roles: Roles, args: Sequence[Array | _TwoWays]
) -> list[Array]:
    # Moves that feed shared work carry a total too, which saves them a second sum.
    once, read = set(), set()
    for work in reversed(list(work_of(closed, roles))):
        feeds = not read.isdisjoint(work.eqn.outvars)
        if work.is_shared and (feeds or work.scales_shared_values()):
            once.add(id(work.eqn))
            read.update(variables(compress(work.eqn.invars, work.operands.moving)))

    def total(x: Array | _TwoWays, moves: bool) -> Array:
        if isinstance(x, _TwoWays):
            return x.total
        return for_first_member(x, roles.axis) if moves else x

    def rule(work: Work, args: list[Array | _TwoWays]) -> Sequence[Array | _TwoWays]:
        if id(work.eqn) not in once:
            return rebind(work.eqn, list(map(_share, args)), **_inside(work))
        results = rebind(work.eqn, list(map(total, args, work.operands.moving)))
        return [
            _TwoWays(x, lax.psum(x, roles.axis)) if moves else x
            for x, moves in zip(results, work.results.moving)
        ]

    return list(map(_share, evaluate_work(closed, roles, args, rule)))


def _inside(work: Work) -> dict[str, object]:
    """New parameters, for shared work that could not be moved out of an equation."""
    if work.name == "ensemble" or not work.scales_shared_values():
        return {}
    roles = work.bodies()[0][1]  # Branches all take the same roles.
    summed = lambda body: lambda *xs: _evaluate(body, roles, xs)
    return map_children(work.eqn, lambda body: roles.trace(summed(body), body.in_avals))


def with_totals(closed: ClosedJaxpr, roles: Roles) -> ClosedJaxpr:
    """`closed`, which is linear in its moving inputs, with a sum after shared work.

    If it has any, it takes those inputs a second time, at the end. That copy's
    cotangent is a total already.
    """
    if not has_shared_work(closed, roles):
        return closed

    def summed(*xs: Array) -> list[Array]:
        copies = merge(roles.moving, xs, xs[len(roles.own) :])
        args = [
            _TwoWays(copy, x) if is_shared else x
            for x, copy, is_shared in zip(xs, copies, roles.shared_moving)
        ]
        return _evaluate(closed, roles, args)

    avals = closed.in_avals
    return roles.trace(summed, [*avals, *compress(avals, roles.moving)])


def summing_each_step(closed: ClosedJaxpr, roles: Roles, backend: str) -> ClosedJaxpr:
    """Make the scans that XLA drives sum large shared cotangents at every step.

    Otherwise their carry would hold one for each member. A shared tangent is given to
    the first member before the scan, and spread by a `psum` inside it: that changes
    nothing going forward, and its transpose is what we want.
    """
    axis = roles.axis

    def chosen(work: Work) -> Mask:
        if work.name != "scan" or not cuts(work.eqn, axis, backend):
            return ()
        consts = view_scan(work.eqn.params, avals_of(work.eqn.invars)).consts
        shared = work.operands.shared_moving
        large = tuple(bit and a.size > _LARGE for a, bit in zip(consts, shared))
        return large + (False,) * (len(shared) - len(large))

    def rule(work: Work, args: list[Array]) -> Sequence[Array]:
        if not any(mask := chosen(work)):
            return rebind(work.eqn, args)
        each = lambda f, xs: [f(x, axis) if bit else x for x, bit in zip(xs, mask)]
        old = work.eqn.params["jaxpr"]
        new = roles.trace(lambda *xs: run_jaxpr(old, *each(lax.psum, xs)), old.in_avals)
        return rebind(work.eqn, each(for_first_member, args), jaxpr=new)

    flat = inline(
        closed, lambda e: e.primitive.name == "jit" and cuts(e, axis, backend)
    )
    is_needed = any(any(chosen(work)) for work in work_of(flat, roles))
    return rewrite(flat, roles, rule) if is_needed else closed
