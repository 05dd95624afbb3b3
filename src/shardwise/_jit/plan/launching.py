"""Call a member's kernel from the whole program."""

import functools
from collections.abc import Callable, Sequence
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardwise import _compiler
from shardwise._compat import ClosedJaxpr
from shardwise._jaxpr.masks import invert, merge
from shardwise._regions.run.hosted import run_alone

from ..axes.ways import Role, Share

_COMBINE: dict[Role, Callable[..., Array]] = {
    Share.SUM: lax.reduce_sum,
    Share.MAX: lax.reduce_max,
    Share.MIN: lax.reduce_min,
    Share.ANY: lax.reduce_or,
    Share.ALL: lax.reduce_and,
}


def launch(
    jaxpr: ClosedJaxpr, args: Sequence[Array], mapped: Sequence[bool], count: int
) -> list[Array]:
    """Run `count` members. If one reaches an `equinox.error_if`, raise its error."""
    if jaxpr.effects:  # Only a lone member has any.
        outs, faults = run_alone(jaxpr, args)
    else:
        outs, faults = _compiler.run_kernel(jaxpr, args, mapped, count)
    if faults is None:
        return outs
    codes, callbacks = faults.codes, faults.callbacks
    real = [x.dtype != jax.dtypes.float0 for x in outs]
    values = list(compress(outs, real))

    def raise_first(codes: np.ndarray) -> None:
        site, detail = next(row for row in np.asarray(codes) if row[0])
        callbacks[site - 1](np.asarray(detail))

    def fail() -> list[Array]:
        _compiler.raise_on_host(raise_first, codes)
        return list(map(jnp.zeros_like, values))

    # The results pass through the branch, so that nothing uses them before it raises.
    checked = lax.cond(jnp.any(codes[:, 0] != 0), fail, lambda: values)
    return merge(real, compress(outs, invert(real)), checked)


def rows_of(x: Array, dimensions: Sequence[int | None], sizes: Sequence[int]) -> Array:
    """A row of `x` for each member.

    Members lie along several axes, and each of `dimensions` counts in what is left
    of `x` once those before it are sliced away. None is an axis that `x` lacks.
    """
    for front, (d, size) in enumerate(zip(dimensions, sizes)):
        if d is None:
            shape = (*x.shape[:front], size, *x.shape[front:])
            x = lax.broadcast_in_dim(
                x, shape, [k + (k >= front) for k in range(x.ndim)]
            )
        else:
            x = jnp.moveaxis(x, front + d, front)
    return lax.collapse(jnp.asarray(x), 0, len(sizes))


def assembled(rows: Array, roles: Sequence[Role], sizes: Sequence[int]) -> Array:
    """The value of which each member has made its part. It undoes `rows_of`."""
    x = rows.reshape((*sizes, *rows.shape[1:]))
    for front, role in reversed(list(enumerate(roles))):
        if isinstance(role, int):
            x = jnp.moveaxis(x, front, front + role)
        else:
            first = functools.partial(lax.index_in_dim, x, 0, front, keepdims=False)
            x = first() if role is None else _COMBINE[role](x, (front,))
    return x
