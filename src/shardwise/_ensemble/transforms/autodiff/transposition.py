"""The member that carries cotangents backward.

Every member treats a shared value as its own copy. So the cotangent of a shared result
goes to one member, and that of a shared input is a `psum` over all of them. Shared work
is the exception: see `totals`.
"""

import functools
from itertools import compress, zip_longest

from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from shardwise._compat import weakref_lru_cache
from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.masks import Mask, invert

from ...layout import Layout
from .hoisting import hoisted
from .linear import pull_back, split_linear
from .marks import for_first_member
from .sharing import Roles
from .totals import summing_each_step, with_totals


@weakref_lru_cache
def transposed(
    jaxpr: ClosedJaxpr, layout: Layout, linear: Mask, given: Mask
) -> tuple[ClosedJaxpr, Mask]:
    """A member from the known inputs and the `given` cotangents to those of the others.

    The mask says which `linear` inputs get a cotangent that is not plainly zero.
    """
    axis, roles, fixed = layout.axis, Roles.of(layout, linear), invert(linear)
    # A prelude is all shared work, and its cotangents are totals already.
    is_prelude = layout.size == 1 and not any(layout.mapped + layout.out_mapped)
    jaxpr = jaxpr if is_prelude else hoisted(jaxpr, roles)
    known, rest = split_linear(jaxpr, roles, (True,) * len(given))
    saved = roles.variation(known, tuple(compress(layout.mapped, fixed)))
    own = tuple(compress(layout.mapped, linear))
    roles = roles.given(saved + own, (False,) * len(saved) + (True,) * len(own))
    rest = rest if is_prelude else with_totals(rest, roles)
    copies = len(rest.in_avals) - len(roles.own)
    roles = roles.given(roles.own + (False,) * copies, roles.moving + (True,) * copies)
    rest = summing_each_step(rest, roles, layout.backend)
    nonzero: list[bool] = []

    def member(*args: Array) -> list[Array]:
        residuals = run_jaxpr(known, *args[: sum(fixed)])
        pairs = zip(args[sum(fixed) :], compress(layout.out_mapped, given))
        seeds = (x if mapped else for_first_member(x, axis) for x, mapped in pairs)
        found = pull_back(rest, residuals, given, seeds)
        shares, totals, results = found[: len(own)], found[len(own) :], []
        for share, total, mapped in zip_longest(shares, totals, own):
            part = share if mapped or share is None else lax.psum(share, axis)
            parts = [x for x in (part, total) if x is not None]
            nonzero.append(bool(parts))
            results += [functools.reduce(lax.add, parts)] if parts else []
        return results

    avals = [*compress(jaxpr.in_avals, fixed), *compress(jaxpr.out_avals, given)]
    return roles.trace(member, avals), tuple(nonzero)
