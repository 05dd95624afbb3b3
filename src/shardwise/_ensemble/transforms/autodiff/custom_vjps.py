"""Give a `custom_vjp`'s backward rule what vmap would give it.

The rule need not be linear: it may clip or normalise. So it matters that it sees one
member's cotangent for a result that varies and the sum of all members' for a shared
one, and that what it computes from shared values alone counts once.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple, cast

import jax
from jax import Array, lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import ClosedJaxpr

from shardwise._compat import ad
from shardwise._jaxpr.editing import prune
from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.masks import Mask, invert, merge
from shardwise._jaxpr.sources import source_line
from shardwise._jaxpr.types import is_inexact
from shardwise._regions import DEPENDENCE

from .linear import pull_back, split_linear
from .marks import for_first_member, mark_this_rule, on_tangent, with_own_tangent
from .sharing import MOVES, Roles

_LINEAR = MOVES | {"convert_element_type", "psum", "all_gather", "ppermute", "fft"}
_PRODUCTS = frozenset({"mul", "div", "dot_general", "conv_general_dilated"})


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


class MixedRule(NamedTuple):
    """A `custom_vjp` call of which some operands or results vary, alone in a jaxpr."""

    jaxpr: ClosedJaxpr
    roles: Roles
    own_results: Mask

    def __call__(self, args: Sequence[Array]) -> list[Array]:
        f = jax.custom_vjp(self._primal)
        f.defvjp(self._forward, lambda pull, seeds: pull(seeds), symbolic_zeros=True)
        # Even if all its tangents are shared, the rule is no shared work.
        results = f(*map(with_own_tangent, args))
        return [
            x if own else on_tangent(lax.psum, x, self.roles.axis)
            for x, own in zip(results, self.own_results)
        ]

    def _primal(self, *args: Array) -> list[Array]:
        mark_this_rule()
        return run_jaxpr(self.jaxpr, *args)

    def _forward(
        self, *args: CustomVJPPrimal
    ) -> tuple[list[Array], Callable[..., object]]:
        moving, count = tuple(x.perturbed for x in args), len(self.own_results)
        both, moved = ad.jvp_jaxpr(self.jaxpr, moving, False)
        linear = (False,) * len(args) + (True,) * sum(moving)
        tangents = (False,) * count + (True,) * sum(moved)
        known, rest = split_linear(both, self.roles._replace(moving=linear), tangents)
        results = run_jaxpr(known, *(x.value for x in args))
        saved = self.roles.variation(known, self.roles.own)[count:]
        pull = functools.partial(self._backward, rest, saved, moving, tuple(moved))
        return results[:count], jax.tree_util.Partial(pull, results[count:])

    def _backward(
        self,
        rest: ClosedJaxpr,
        saved: Mask,
        moving: Mask,
        moved: Mask,
        residuals: list[Array],
        cotangents: Sequence[Array | SymbolicZero],
    ) -> tuple[Array | None, ...]:
        """The user's rule, with shares as the cotangents of shared arguments."""
        roles, axis, count = self.roles, self.roles.axis, len(residuals)
        given = tuple(type(x) is not SymbolicZero for x in compress(cotangents, moved))
        seeds = cast(list[Array], list(compress(compress(cotangents, moved), given)))
        own_seeds = tuple(compress(compress(self.own_results, moved), given))
        nonzero: list[bool] = []

        def users_rule(*xs: Array) -> list[Array | None]:
            results = pull_back(rest, xs[:count], given, xs[count:])
            nonzero.extend(x is not None for x in results)
            return list(compress(results, nonzero))

        rule = roles.trace(users_rule, map(jax.typeof, (*residuals, *seeds)))
        shared = invert(compress(compress(roles.own, moving), nonzero))
        varies = roles.variation(rule, saved + own_seeds)
        # What every member computes alike is a total already, so only one keeps it.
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
            self._require_linear(part, (False,) * count + (True,) * len(seeds), kept)
            seeds = [
                x if own else for_first_member(x, axis)
                for x, own in zip(seeds, own_seeds)
            ]
            once = run_jaxpr(part, *compress([*residuals, *seeds], kept))
            results = merge(tangled, compress(results, invert(tangled)), once)
        nothing = [None] * len(moving)
        return tuple(merge(moving, nothing, merge(nonzero, nothing, results)))

    def _require_linear(self, part: ClosedJaxpr, seeds: Mask, kept: Mask) -> None:
        if not _is_linear(part, tuple(compress(seeds, kept))):
            raise ValueError(
                f"The `custom_vjp` at {source_line(self.jaxpr.eqns[0])} has a result "
                "that all members share. Its backward rule mixes that result's "
                "cotangent with a member's own values, and is not linear, so a shared "
                "argument's gradient has no meaning.\nCall the function once for the "
                "shared arguments, and once for the others."
            )
