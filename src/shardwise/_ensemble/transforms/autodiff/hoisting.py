"""Move shared work out of loops, branches and calls.

Its cotangent is a sum over members (see `totals`). Inside a loop, that sum would take
the loop off the lanes.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Var

from shardwise._compat import weakref_lru_cache
from shardwise._jaxpr.control import view_cond, view_scan
from shardwise._jaxpr.editing import build, prune
from shardwise._jaxpr.interpreter import rebind, run_jaxpr
from shardwise._jaxpr.masks import Mask, invert, mask_of, merge
from shardwise._jaxpr.nesting import constants_of
from shardwise._jaxpr.types import Aval, avals_of
from shardwise._regions import DEPENDENCE, Given

from .sharing import Roles, Work, has_shared_work, rewrite, work_of

_T = TypeVar("_T")
_Arrays = list[Array]

# The most numbers that a loop's shared steps hand over. Each member in a chunk has a
# cotangent of that size, so past it a sum at every step is the lesser cost.
_MOST_STACKED = 1 << 18


class Halves(NamedTuple):
    """A jaxpr's shared work, and the rest of it.

    Attributes:
        first: From the shared inputs to values of the types `handed`, and then the
            results that it `gives`.
        rest: From those values and all inputs, to all results.
    """

    first: ClosedJaxpr
    rest: ClosedJaxpr
    handed: list[Aval]
    gives: Mask

    def shared_work(self, shared: Iterable[Array]) -> tuple[_Arrays, _Arrays]:
        results = run_jaxpr(self.first, *shared)
        return results[: len(self.handed)], results[len(self.handed) :]


@weakref_lru_cache
def split_shared(closed: ClosedJaxpr, roles: Roles) -> Halves:
    closed = hoisted(closed, roles)
    jaxpr, consts = closed.jaxpr, constants_of(closed)
    later = set(compress(jaxpr.invars, roles.own))
    early, others, values = [], [], []
    for work in work_of(closed, roles):
        eqn = work.eqn
        is_early = work.is_shared and not any(mask_of(eqn.invars, later))
        early += [eqn] if is_early else []
        later.update(() if is_early else eqn.outvars)
        # Moves stay in the rest as well, so that a broadcast is not handed over whole.
        if is_early and work.scales_shared_values():
            values += eqn.outvars
        else:
            others.append(eqn)
    whole = build(jaxpr, consts, [*values, *jaxpr.invars], others, jaxpr.outvars)
    rest, kept = prune(whole, (True,) * len(jaxpr.outvars))
    needed, kept = list(compress(values, kept)), kept[len(values) :]
    # The rest takes all inputs, read or not, so that branches keep the same operands.
    unread = (Var(var.aval) for var in _unset(jaxpr.invars, kept))
    invars, count = rest.jaxpr.invars, len(needed)
    invars = [*invars[:count], *merge(kept, unread, invars[count:])]
    gives = invert(mask_of(jaxpr.outvars, later))
    shared = _unset(jaxpr.invars, roles.own)
    return Halves(
        build(jaxpr, consts, shared, early, [*needed, *compress(jaxpr.outvars, gives)]),
        build(jaxpr, constants_of(rest), invars, rest.eqns, rest.jaxpr.outvars),
        avals_of(needed),
        gives,
    )


def _unset(items: Iterable[_T], mask: Iterable[bool]) -> list[_T]:
    return list(compress(items, invert(mask)))


def _out_of_call(work: Work, args: _Arrays) -> Sequence[Array]:
    ((body, roles),), params = work.bodies(), work.eqn.params
    halves = split_shared(body, roles)
    values, given = halves.shared_work(_unset(args, roles.own))
    rest = lambda *xs: run_jaxpr(halves.rest, *xs)
    if "policy" in params:  # Of a checkpoint, the members' own work is still redone.
        prevent_cse = bool(params["prevent_cse"])
        rest = jax.checkpoint(rest, policy=params["policy"], prevent_cse=prevent_cse)
    return merge(halves.gives, _unset(rest(*values, *args), halves.gives), given)


def _out_of_ensemble(work: Work, args: _Arrays) -> Sequence[Array]:
    ((body, roles),), layout = work.bodies(), work.eqn.params["layout"]
    halves = split_shared(body, roles)
    values, _ = halves.shared_work(_unset(args, roles.own))
    layout = layout.replace(mapped=(False,) * len(values) + layout.mapped)
    return rebind(work.eqn, [*values, *args], jaxpr=halves.rest, layout=layout)


def _out_of_cond(work: Work, args: _Arrays) -> Sequence[Array]:
    """Two conds, since an untaken branch's shared work could put NaN in a gradient."""
    _, _, index, operands = view_cond(work.eqn.params, args)
    own = view_cond(work.eqn.params, work.operands.own).operands
    branches = [split_shared(*body) for body in work.bodies()]
    # Each branch has its own places among the values, and zeros in the others'.
    places = [(k, aval) for k, halves in enumerate(branches) for aval in halves.handed]
    mine = lambda k: [owner == k for owner, _ in places]

    def first(k: int, *shared: Array) -> _Arrays:
        zeros = (jnp.zeros(a.shape, a.dtype) for owner, a in places if owner != k)
        return merge(mine(k), zeros, branches[k].shared_work(shared)[0])

    def rest(k: int, *xs: Array) -> _Arrays:
        return run_jaxpr(branches[k].rest, *compress(xs, mine(k)), *xs[len(places) :])

    def choose(f: Callable[..., _Arrays], xs: _Arrays) -> _Arrays:
        each = (functools.partial(f, k) for k in range(len(branches)))
        new = tuple(work.operands.trace(g, map(jax.typeof, xs)) for g in each)
        return rebind(work.eqn, [index, *xs], branches=new)

    return choose(rest, [*choose(first, _unset(operands, own)), *operands])


def _out_of_scan(work: Work, args: _Arrays) -> Sequence[Array]:
    """What is the same at each step goes first, and then a loop of the shared steps."""
    ((body, roles),), params = work.bodies(), work.eqn.params
    _, length, reverse, consts, init, xs = view_scan(params, args)
    scan = functools.partial(
        lax.scan, length=length, reverse=reverse, unroll=params["unroll"]
    )

    changing = roles.own[: len(consts)] + (True,) * (len(init) + len(xs))
    once = split_shared(body, roles._replace(own=changing))
    fixed, _ = once.shared_work(_unset(args, changing))
    moving = DEPENDENCE(once.first, tuple(_unset(roles.moving, changing)))
    moving = moving[: len(fixed)] + roles.moving
    split = lambda own: split_shared(
        once.rest, roles.given((False,) * len(fixed) + own, moving)
    )
    # A shared carry that a collective makes has to wait for the members too.
    late = Given(lambda _, own: invert(split(own).gives))
    mask = tuple(late.scan_inputs(work.eqn, work.operands.own, False))
    each, own = split(mask), view_scan(params, mask)
    stacking = sum(aval.size for aval in each.handed) * length <= _MOST_STACKED

    def shared_step(carry: _Arrays, x: _Arrays) -> tuple[_Arrays, _Arrays]:
        shared = [*fixed, *_unset(consts, own.consts), *carry, *x]
        values, given = each.shared_work(shared)
        # It gives every shared carry, since `late` has made the others own.
        return _unset(given, compress(own.carry, each.gives)), values

    def step(carry: _Arrays, x: tuple[_Arrays, _Arrays]) -> tuple[_Arrays, _Arrays]:
        rest = each.rest if stacking else once.rest
        results = run_jaxpr(rest, *x[0], *fixed, *consts, *carry, *x[1])
        return results[: len(init)], results[len(init) :]

    if not stacking:
        carry, ys = scan(step, init, ([], xs))
        return [*carry, *ys]
    last, stacks = scan(shared_step, _unset(init, own.carry), _unset(xs, own.xs))
    carry, ys = scan(step, init, (stacks, xs))
    return [*merge(own.carry, last, compress(carry, own.carry)), *ys]


_RULES = {"scan": _out_of_scan, "cond": _out_of_cond, "ensemble": _out_of_ensemble}


def _is_opened(work: Work) -> bool:
    if work.is_shared or work.is_shared_ensemble or not work.bodies():
        return False
    # A call's shared results may be the operands of shared work.
    is_call = work.name not in _RULES
    return work.scales_shared_values() or (is_call and not all(work.results.own))


def _hoist(work: Work, args: _Arrays) -> Sequence[Array]:
    if not _is_opened(work):
        return rebind(work.eqn, args)
    return _RULES.get(work.name, _out_of_call)(work, args)


def hoisted(closed: ClosedJaxpr, roles: Roles) -> ClosedJaxpr:
    """`closed`, with the shared work that was inside other work set apart."""
    if has_shared_work(closed, roles) and any(map(_is_opened, work_of(closed, roles))):
        return rewrite(closed, roles, _hoist)
    return closed
