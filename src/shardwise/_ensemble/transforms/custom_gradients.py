"""Give a `custom_vjp`'s backward rule what vmap would give it.

The rule need not be linear: it may clip or normalise. So it matters that it sees one
member's cotangent for a result that varies and the sum of all members' for a shared
one, and that what it computes from shared values alone counts once.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from shardwise._compat import extend_axis_env_nd, jvp_jaxpr, no_mesh, weakref_lru_cache
from shardwise._jaxpr.control import callee
from shardwise._jaxpr.editing import build, inline, prune
from shardwise._jaxpr.interpreter import rebind, restage, run_jaxpr
from shardwise._jaxpr.masks import Mask, invert, merge
from shardwise._jaxpr.nesting import constants_of, map_children, primitives_in, walk
from shardwise._jaxpr.sources import source_line
from shardwise._jaxpr.tracing import retrace
from shardwise._jaxpr.types import is_inexact
from shardwise._regions import DEPENDENCE, Variation

from ..layout import Layout
from .hoisting import MOVES
from .totals import for_first_member
from .transposition import pull_back, split_linear

_LINEAR = MOVES | {"convert_element_type", "psum", "all_gather", "ppermute", "fft"}
_PRODUCTS = frozenset({"mul", "div", "dot_general", "conv_general_dilated"})


def _has_custom(eqn: JaxprEqn) -> bool:
    return "custom_vjp_call" in primitives_in(eqn)


def has_custom_vjp(closed: ClosedJaxpr) -> bool:
    return any(map(_has_custom, closed.eqns))


def has_opaque_rules(closed: ClosedJaxpr) -> bool:
    """Whether it has a `custom_vjp` of `jax_custom_vjp3`, whose body is hidden."""
    holders = (eqn for eqn in closed.eqns if "call_hi_primitive" in primitives_in(eqn))
    params = (
        x for eqn in holders for inner in walk(eqn) for x in inner.params.values()
    )
    return any(type(x).__name__ == "CustomVJPTraced" for x in params)


def _marked(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f` as a function of this file, by which `_is_marked` knows a call of it."""

    def for_members(*args: Array) -> Any:
        return f(*args)

    return for_members


def _is_marked(eqn: JaxprEqn) -> bool:
    body = callee(eqn) if eqn.primitive.name.startswith("custom_") else None
    origin = body and body.jaxpr.debug_info
    return origin is not None and origin.func_filename == __file__


def _unmarked(jaxpr: Any) -> Any:
    """Without our rules on calls that were not differentiated: they hold only once."""
    closed = jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())
    if not any(_is_marked(inner) for eqn in closed.eqns for inner in walk(eqn)):
        return jaxpr
    flat = inline(closed, _is_marked)
    eqns = [eqn.replace(params=map_children(eqn, _unmarked)) for eqn in flat.eqns]
    body = flat.jaxpr
    new = build(body, constants_of(flat), body.invars, eqns, body.outvars)
    return new if closed is jaxpr else new.jaxpr


def _with_tangent(
    f: Callable[[Array, Hashable], Array], x: Array, axis: Hashable
) -> Any:
    """`x`, with `f` applied to its tangent."""
    if not is_inexact(jax.typeof(x)):
        return x
    identity = jax.custom_jvp(_marked(lambda x: x))
    identity.defjvp(lambda primals, tangents: (primals[0], f(tangents[0], axis)))
    return identity(x)


def _varying(x: Array, axis: Hashable) -> Array:
    return lax.select(lax.axis_index(axis) >= 0, x, jnp.zeros_like(x))


def _is_linear(closed: ClosedJaxpr, moving: Mask) -> bool:
    for eqn, operands, _ in DEPENDENCE.through(closed, moving):
        name = eqn.primitive.name
        if not any(operands):
            continue
        if bodies := DEPENDENCE.inside(eqn, operands):
            linear = all(_is_linear(*body) for body in bodies)
        elif name in _PRODUCTS:
            linear = sum(operands) == 1 and not (name == "div" and operands[1])
        else:
            linear = name in _LINEAR and all(is_inexact(v.aval) for v in eqn.outvars)
        if not linear:
            return False
    return True


class _Call(NamedTuple):
    """A `custom_vjp` call of which some operands or results vary, alone in a jaxpr."""

    jaxpr: ClosedJaxpr
    own: Mask
    own_results: Mask
    axis: Hashable
    size: int

    def __call__(self, args: Sequence[Array]) -> list[Array]:
        f = jax.custom_vjp(_marked(functools.partial(run_jaxpr, self.jaxpr)))
        f.defvjp(self._forward, lambda pull, seeds: pull(seeds), symbolic_zeros=True)
        return [
            x if own else _with_tangent(lax.psum, x, self.axis)
            for x, own in zip(f(*args), self.own_results)
        ]

    def _forward(self, *args: CustomVJPPrimal) -> tuple[list[Array], Any]:
        moving, count = tuple(x.perturbed for x in args), len(self.own_results)
        both, moved = jvp_jaxpr(self.jaxpr, moving, False)
        linear = (False,) * len(args) + (True,) * sum(moving)
        tangents = [False] * count + [True] * sum(moved)
        known, rest = split_linear(both, linear, self.axis, self.size, tangents)
        results = run_jaxpr(known, *(x.value for x in args))
        saved = Variation(self.axis, pooled=True)(known, self.own)[count:]
        pull = functools.partial(self._backward, rest, saved, moving, tuple(moved))
        # The index shows that the tangents vary, even if all the others are shared.
        index = lax.axis_index(self.axis)
        return results[:count], jax.tree_util.Partial(pull, results[count:], index)

    def _backward(
        self,
        rest: ClosedJaxpr,
        saved: Mask,
        moving: Mask,
        moved: Mask,
        residuals: list[Array],
        _: Array,
        cotangents: Sequence[Array | SymbolicZero],
    ) -> tuple[Array | None, ...]:
        axis, count = self.axis, len(residuals)
        given = tuple(type(x) is not SymbolicZero for x in compress(cotangents, moved))
        seeds: list[Any] = list(compress(compress(cotangents, moved), given))
        own_seeds = tuple(compress(compress(self.own_results, moved), given))
        nonzero: list[bool] = []

        def users_rule(*xs: Array) -> list[Array]:
            results = pull_back(rest, xs[:count], given, xs[count:])
            nonzero.extend(x is not None for x in results)
            return list(compress(results, nonzero))

        avals = [jax.typeof(x) for x in (*residuals, *seeds)]
        rule = retrace(users_rule, avals, axis, self.size)
        shared = invert(compress(compress(self.own, moving), nonzero))
        varies = Variation(axis, pooled=True)(rule, saved + own_seeds)
        results = [
            for_first_member(x, axis) if is_shared and not own else x
            for x, is_shared, own in zip(
                run_jaxpr(rule, *residuals, *seeds), shared, varies
            )
        ]
        # Summed over members, these would count a shared result's cotangent for each.
        reads_total = DEPENDENCE(rule, (False,) * count + invert(own_seeds))
        tangled = tuple(map(all, zip(shared, varies, reads_total)))
        if any(tangled):
            part, kept = prune(rule, tangled)
            self._require_linear(part, tuple(compress(range(len(kept)), kept)), count)
            seeds = merge(
                own_seeds,
                (for_first_member(x, axis) for x in compress(seeds, invert(own_seeds))),
                compress(seeds, own_seeds),
            )
            once = run_jaxpr(part, *compress([*residuals, *seeds], kept))
            results = merge(tangled, compress(results, invert(tangled)), once)
        nothing = [None] * len(moving)
        return tuple(merge(moving, nothing, merge(nonzero, nothing, results)))

    def _require_linear(
        self, part: ClosedJaxpr, inputs: Sequence[int], count: int
    ) -> None:
        if not _is_linear(part, tuple(i >= count for i in inputs)):
            raise ValueError(
                f"The `custom_vjp` at {source_line(self.jaxpr.eqns[0])} has a result "
                "that all members share. Its backward rule mixes that result's "
                "cotangent with a member's own values, and is not linear, so a shared "
                "argument's gradient has no meaning.\nCall the function once for the "
                "shared arguments, and once for the others."
            )


def _has_shared_rules(
    closed: ClosedJaxpr, mapped: Mask, moving: Mask, axis: Hashable
) -> bool:
    variation = Variation(axis, pooled=True)
    flows = zip(variation.through(closed, mapped), DEPENDENCE.through(closed, moving))
    for (eqn, own, results), (_, moves, moved) in flows:
        if not _has_custom(eqn):
            continue
        if eqn.primitive.name == "ensemble":  # Our members may share its values too.
            layout = eqn.params["layout"]
            inner = tuple(map(any, zip(own, layout.mapped)))
            found = _has_shared_rules(eqn.params["jaxpr"], inner, moves, layout.axis)
        elif bodies := variation.inside(eqn, own):
            pairs = zip(bodies, DEPENDENCE.inside(eqn, moves))
            found = any(_has_shared_rules(*body, m, axis) for body, (_, m) in pairs)
        else:
            found = not any(own + results) or any(
                is_inexact(var.aval) and has_tangent and not varies
                for var, has_tangent, varies in zip(eqn.outvars, moved, results)
            )
        if found:
            return True
    return False


def has_shared_rules(closed: ClosedJaxpr, layout: Layout, moving: Mask) -> bool:
    """Whether a `custom_vjp` must see the sum of several members' cotangents."""
    return has_opaque_rules(closed) or (
        has_custom_vjp(closed)
        and _has_shared_rules(closed, layout.mapped, moving, layout.axis)
    )


def _with_rules(jaxpr: Any, mapped: Mask, axis: Hashable, size: int) -> Any:
    """`jaxpr`, to be differentiated as it is under vmap. Its results are the same."""
    closed = jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())
    if not has_custom_vjp(closed):
        return jaxpr
    variation = Variation(axis, pooled=True)
    masks = {id(eqn): masks for eqn, *masks in variation.through(closed, mapped)}

    def run(eqn: JaxprEqn, args: list[Array]) -> Sequence[Array]:
        if not _has_custom(eqn):
            return rebind(eqn, args)
        own, results = masks[id(eqn)]
        if not any(own + results):
            # Going backward: sum the cotangents, apply the rule, and keep one member's.
            args = [_with_tangent(for_first_member, x, axis) for x in args]
            return [_with_tangent(lax.psum, x, axis) for x in rebind(eqn, args)]
        if bodies := variation.inside(eqn, own):
            inner = lambda body: _with_rules(body, bodies[0][1], axis, size)
            return rebind(eqn, args, **map_children(eqn, inner))
        invars = [Var(atom.aval) for atom in eqn.invars]
        outvars = [Var(var.aval) for var in eqn.outvars]
        copy = eqn.replace(invars=[*invars], outvars=outvars)
        alone = build(closed.jaxpr, {}, invars, [copy], outvars)
        if eqn.primitive.name == "custom_vjp_call":
            return _Call(alone, own, results, axis, size)(args)
        floats = tuple(map(is_inexact, alone.in_avals))
        is_nested = eqn.primitive.name == "ensemble"
        if is_nested and _has_shared_rules(alone, own, floats, axis):
            job = eqn.params["layout"].job(eqn.params["jaxpr"])
            plain = retrace(job.as_vmap(), alone.in_avals, axis, size)
            return run_jaxpr(_with_rules(plain, own, axis, size), *args)
        if eqn.primitive.name != "cond":  # Keep its rules out of the shared work.
            args = [_with_tangent(_varying, x, axis) for x in args]
        return rebind(eqn, args)

    return restage(jaxpr, run)


@weakref_lru_cache
def _jvp(
    closed: ClosedJaxpr, mapped: Mask, moving: Mask, axis: Hashable, size: int
) -> tuple[ClosedJaxpr, Mask]:
    with no_mesh(), extend_axis_env_nd([(axis, size)]):
        member = _with_rules(closed, mapped, axis, size) if size > 1 else closed
        both, moved = jvp_jaxpr(member, moving, False)
    return both if member is closed else _unmarked(both), tuple(moved)


def jvp_of_member(
    closed: ClosedJaxpr, layout: Layout, moving: Mask
) -> tuple[ClosedJaxpr, Mask]:
    """The member with its tangents, and which of its results have one."""
    return _jvp(closed, layout.mapped, moving, layout.axis, layout.size)
