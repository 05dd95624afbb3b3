"""Run a member's Python under `jax.vmap`, when it cannot or should not be staged."""

import itertools
from collections.abc import Sequence

import jax
from jax import Array

from shardwise._jaxpr.masks import invert, merge
from shardwise._jaxpr.types import PyTree

from .apart import run_apart
from .arguments import Mixed, Skeleton
from .options import Options


def plain_vmap(
    options: Options, call: Skeleton, traced: Sequence[Array], reason: str | None = None
) -> Mixed:
    """Without a `reason`, the user is debugging, and the Python meets real values."""
    avals = list(map(jax.typeof, traced))
    call, leaves, size = options.members(call, avals)
    in_axes = tuple(leaf.axis for leaf in leaves)
    found: list[Skeleton] = []

    def flat(*traced: Array) -> list[Array]:
        rest, arrays = options.apply(call, traced)
        found.append(rest)
        return arrays

    def member(*traced: Array) -> PyTree:
        if reason is None:
            arrays = flat(*traced)
        else:
            closed = jax.make_jaxpr(flat)(*traced)
            mapped = tuple(axis is not None for axis in in_axes)
            arrays = run_apart(closed, traced, mapped, options, size)
        # vmap returns arrays only. A number takes the place of each other leaf.
        (rest,) = found
        return rest.treedef.unflatten(merge(rest.static, arrays, itertools.repeat(0)))

    # Under a named axis, `jax_debug_nans` can end in a RecursionError.
    axis = options.axis_name if reason is None else options.axis
    mapping = jax.vmap(member, in_axes, options.out_axes, axis, size)
    results, treedef = jax.tree.flatten(mapping(*traced))
    (rest,) = found
    arrays = itertools.compress(results, invert(rest.static))
    return Mixed(list(arrays), rest._replace(treedef=treedef))
