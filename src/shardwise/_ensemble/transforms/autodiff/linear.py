"""Split off the linear part of a jaxpr, and run that part backward."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import cast

from jax import Array
from jax.extend.core import ClosedJaxpr

from shardwise._compat import ad, extend_axis_env_nd, no_mesh, pe
from shardwise._jaxpr.masks import Mask, invert, merge
from shardwise._jaxpr.types import avals_of

from .sharing import Roles


def split_linear(
    closed: ClosedJaxpr, roles: Roles, tangents: Mask
) -> tuple[ClosedJaxpr, ClosedJaxpr]:
    """The part that ends with residuals, and the part linear in the moving inputs.

    The second gives all results that are `tangents`, even those that are plainly zero.
    """
    with no_mesh(), extend_axis_env_nd([(roles.axis, roles.size)]):
        return pe.partial_eval_jaxpr_nounits(closed, roles.moving, tangents)[:2]


def pull_back(
    closed: ClosedJaxpr, residuals: Sequence[Array], given: Mask, seeds: Iterable[Array]
) -> list[Array | None]:
    """The cotangents of the inputs after `residuals`, or None for those that are zero.

    `seeds` are the cotangents of the `given` results.
    """
    jaxpr, count = closed.jaxpr, len(residuals)
    zeros = map(ad.Zero, compress(avals_of(jaxpr.outvars), invert(given)))
    inputs = [*residuals, *map(ad.UndefinedPrimal, avals_of(jaxpr.invars[count:]))]
    found = ad.backward_pass(
        jaxpr, False, closed.consts, inputs, merge(given, zeros, seeds)
    )
    return [None if type(x) is ad.Zero else cast(Array, x) for x in found[count:]]
