"""Move differentiated work on shared values out of loops, branches and calls.

Its cotangent is a sum over members (see `totals`). Inside a loop, that sum would take
the loop off the lanes.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from shardwise._compat import scan_counts, weakref_lru_cache
from shardwise._jaxpr.editing import build, prune
from shardwise._jaxpr.interpreter import evaluate, rebind, run_jaxpr
from shardwise._jaxpr.masks import Mask, invert, mask_of, merge
from shardwise._jaxpr.nesting import constants_of
from shardwise._jaxpr.tracing import retrace
from shardwise._jaxpr.types import is_inexact
from shardwise._regions import DEPENDENCE, Given, Variation

_T = TypeVar("_T")

# These only move and add numbers, so a sum over members may as well come after them.
MOVES = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "copy", "tile"}
    | {"slice", "dynamic_slice", "gather", "split", "unstack", "stack", "concatenate"}
    | {"pad", "dynamic_update_slice", "scatter", "scatter-add", "select_n", "name"}
    | {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "stop_gradient"}
    | {"real", "imag", "conj", "complex", "sharding_constraint", "reshard"}
)
# The most numbers that a loop's shared steps hand over. Each member in a chunk has a
# cotangent of that size, so past it a sum at every step is the lesser cost.
_MOST_STACKED = 1 << 18


class Work(NamedTuple):
    """An equation, and which of its operands and results vary, and have tangents."""

    eqn: JaxprEqn
    own: Mask
    moving: Mask
    own_results: Mask
    moving_results: Mask
    axis: Hashable

    @property
    def is_shared(self) -> bool:
        """Whether it reads shared values alone. A collective counts as an effect."""
        return not (any(self.own) or self.eqn.effects)

    def bodies(self) -> list[tuple[ClosedJaxpr, Mask, Mask]]:
        """The jaxprs that it runs, with their varying and differentiated inputs."""
        eqn, variation = self.eqn, Variation(self.axis, pooled=False, unchecked=True)
        if eqn.primitive.name == "ensemble":
            own = tuple(map(any, zip(self.own, eqn.params["layout"].mapped)))
            return [(eqn.params["jaxpr"], own, self.moving)] if any(self.own) else []
        pairs = zip(
            variation.inside(eqn, self.own), DEPENDENCE.inside(eqn, self.moving)
        )
        return [(body, own, moving) for (body, own), (_, moving) in pairs]

    def scales_shared_values(self) -> bool:
        """Whether it, or work inside it, does more than move shared tangents."""
        eqn = self.eqn
        if not any(map(is_inexact, compress(_avals(eqn.outvars), self.moving_results))):
            return False
        if bodies := self.bodies():
            return any(has_shared_work(*body, self.axis) for body in bodies)
        if eqn.primitive.name == "convert_element_type":
            before, after = _avals([*eqn.invars, *eqn.outvars])
            return self.is_shared and before.dtype != after.dtype
        return self.is_shared and eqn.primitive.name not in MOVES


def _avals(atoms: Sequence[Any]) -> list[Any]:
    return [atom.aval for atom in atoms]


def work_of(
    closed: ClosedJaxpr, own: Mask, moving: Mask, axis: Hashable
) -> Iterator[Work]:
    varying = Variation(axis, pooled=False, unchecked=True).through(closed, own)
    for (eqn, a, b), (_, c, d) in zip(varying, DEPENDENCE.through(closed, moving)):
        yield Work(eqn, a, c, b, d, axis)


@weakref_lru_cache
def has_shared_work(
    closed: ClosedJaxpr, own: Mask, moving: Mask, axis: Hashable
) -> bool:
    """Whether anything in `closed` scales shared values that are differentiated."""
    return any(map(Work.scales_shared_values, work_of(closed, own, moving, axis)))


@dataclasses.dataclass(frozen=True)
class Parts:
    """A jaxpr in two parts.

    Attributes:
        first: From the shared inputs to `count` values, then the results it `gives`.
        rest: From those values and all inputs, to all results.
    """

    first: ClosedJaxpr
    rest: ClosedJaxpr
    count: int
    gives: Mask

    def shared_work(self, shared: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        results = run_jaxpr(self.first, *shared)
        return results[: self.count], results[self.count :]


@weakref_lru_cache
def split_shared(
    closed: ClosedJaxpr, own: Mask, moving: Mask, axis: Hashable, size: int
) -> Parts:
    """Part the differentiated work that needs only shared inputs from the rest."""
    closed = hoisted(closed, own, moving, axis, size)
    jaxpr, consts = closed.jaxpr, constants_of(closed)
    later = set(compress(jaxpr.invars, own))
    early, others, values = [], [], []
    for work in work_of(closed, own, moving, axis):
        eqn = work.eqn
        is_early = not (eqn.effects or any(mask_of(eqn.invars, later)))
        early += [eqn] if is_early else []
        later.update(() if is_early else eqn.outvars)
        if is_early and work.scales_shared_values():
            values += eqn.outvars
        else:
            others.append(eqn)
    whole = build(jaxpr, consts, [*values, *jaxpr.invars], others, jaxpr.outvars)
    rest, kept = prune(whole, (True,) * len(jaxpr.outvars))
    needed, kept = list(compress(values, kept)), kept[len(values) :]
    unused = (Var(var.aval) for var in compress(jaxpr.invars, invert(kept)))
    invars, count = rest.jaxpr.invars, len(needed)
    invars = [*invars[:count], *merge(kept, unused, invars[count:])]
    gives = invert(mask_of(jaxpr.outvars, later))
    shared = list(compress(jaxpr.invars, invert(own)))
    return Parts(
        build(jaxpr, consts, shared, early, [*needed, *compress(jaxpr.outvars, gives)]),
        build(jaxpr, constants_of(rest), invars, rest.eqns, rest.jaxpr.outvars),
        count,
        gives,
    )


def _shared(args: Sequence[_T], own: Mask) -> list[_T]:
    return list(compress(args, invert(own)))


def _out_of_call(work: Work, args: list[Array], size: int) -> Sequence[Array]:
    ((body, own, moving),), params = work.bodies(), work.eqn.params
    parts = split_shared(body, own, moving, work.axis, size)
    values, given = parts.shared_work(_shared(args, own))
    rest: Callable[..., Any] = lambda *xs: run_jaxpr(parts.rest, *xs)
    if "policy" in params:  # The members' own work is still to be done again.
        options = {
            "policy": params["policy"],
            "prevent_cse": bool(params["prevent_cse"]),
        }
        rest = jax.checkpoint(rest, **options)  # pyright: ignore[reportPrivateImportUsage]
    return merge(parts.gives, _shared(rest(*values, *args), parts.gives), given)


def _out_of_ensemble(work: Work, args: list[Array], size: int) -> Sequence[Array]:
    ((body, own, moving),), layout = work.bodies(), work.eqn.params["layout"]
    parts = split_shared(body, own, moving, layout.axis, layout.size)
    values, _ = parts.shared_work(_shared(args, own))
    layout = layout.replace(mapped=(False,) * parts.count + layout.mapped)
    return rebind(work.eqn, [*values, *args], jaxpr=parts.rest, layout=layout)


def _out_of_cond(work: Work, args: list[Array], size: int) -> Sequence[Array]:
    (index, *operands), own = args, work.own[1:]
    branches = [split_shared(*body, work.axis, size) for body in work.bodies()]
    # Each branch has its own places among the values, and zeros in the others'.
    places: list[tuple[int, Any]] = [
        (k, aval)
        for k, p in enumerate(branches)
        for aval in p.first.out_avals[: p.count]
    ]
    mine = lambda k: [owner == k for owner, _ in places]

    def first(k: int, shared: Sequence[Array]) -> list[Array]:
        zeros = (jnp.zeros(a.shape, a.dtype) for owner, a in places if owner != k)
        return merge(mine(k), zeros, branches[k].shared_work(shared)[0])

    def rest(k: int, xs: Sequence[Array]) -> list[Array]:
        return run_jaxpr(branches[k].rest, *compress(xs, mine(k)), *xs[len(places) :])

    def choose(f: Callable[..., list[Array]], xs: list[Array]) -> list[Array]:
        avals = list(map(jax.typeof, xs))
        traced = lambda k: retrace(lambda *xs: f(k, xs), avals, work.axis, size)
        new = tuple(map(traced, range(len(branches))))
        return rebind(work.eqn, [index, *xs], branches=new)

    return choose(rest, [*choose(first, _shared(operands, own)), *operands])


def _out_of_scan(work: Work, args: list[Array], size: int) -> Sequence[Array]:
    """What is the same at each step goes first, and then a loop of the shared steps."""
    ((body, _, moving),), eqn, axis = work.bodies(), work.eqn, work.axis
    start, carried = scan_counts(eqn.params)
    end, options = start + carried, ("length", "reverse", "unroll")
    consts, init, xs = args[:start], args[start:end], args[end:]
    scan = lambda f, init, xs: lax.scan(
        f, init, xs, **{k: eqn.params[k] for k in options}
    )

    changing = work.own[:start] + (True,) * (len(args) - start)
    once = split_shared(body, changing, moving, axis, size)
    fixed, _ = once.shared_work(_shared(args, changing))
    moving = (
        DEPENDENCE(once.first, tuple(_shared(moving, changing)))[: once.count] + moving
    )
    split = lambda own: split_shared(
        once.rest, (False,) * once.count + own, moving, axis, size
    )
    late = Given(lambda _, own: invert(split(own).gives))
    own = tuple(late.scan_inputs(eqn, work.own, False))
    parts, own_carry = split(own), own[start:end]
    sizes: Any = parts.first.out_avals[: parts.count]
    stacking = sum(aval.size for aval in sizes) * eqn.params["length"] <= _MOST_STACKED

    def shared_step(carry: list[Array], x: list[Array]) -> tuple[Any, Any]:
        values, given = parts.shared_work([*fixed, *_shared(consts, own), *carry, *x])
        results = merge(parts.gives, [None] * len(parts.gives), given)
        return _shared(results, own_carry), values

    def step(carry: list[Array], x: tuple[Any, Any]) -> tuple[Any, Any]:
        rest = parts.rest if stacking else once.rest
        results = run_jaxpr(rest, *x[0], *fixed, *consts, *carry, *x[1])
        return results[:carried], results[carried:]

    if not stacking:
        carry, ys = scan(step, init, ([], xs))
        return [*carry, *ys]
    last, stacks = scan(shared_step, _shared(init, own_carry), _shared(xs, own[end:]))
    carry, ys = scan(step, init, (stacks, xs))
    return [*merge(own_carry, last, compress(carry, own_carry)), *ys]


_RULES = {"scan": _out_of_scan, "cond": _out_of_cond, "ensemble": _out_of_ensemble}


def hoisted(
    closed: ClosedJaxpr, own: Mask, moving: Mask, axis: Hashable, size: int
) -> ClosedJaxpr:
    """`closed`, with the shared work that was inside other work set apart."""

    def is_opened(work: Work) -> bool:
        if work.is_shared or not work.bodies():
            return False
        # A call's shared results may be the operands of such work.
        is_call = work.eqn.primitive.name not in _RULES
        return work.scales_shared_values() or (is_call and not all(work.own_results))

    if not has_shared_work(closed, own, moving, axis):
        return closed
    opened = {id(w.eqn): w for w in work_of(closed, own, moving, axis) if is_opened(w)}

    def run(eqn: JaxprEqn, args: list[Array]) -> Sequence[Array]:
        if id(eqn) not in opened:
            return rebind(eqn, args)
        return _RULES.get(eqn.primitive.name, _out_of_call)(opened[id(eqn)], args, size)

    again = lambda *xs: evaluate(closed, xs, run)
    return retrace(again, closed.in_avals, axis, size) if opened else closed
