"""Keep work from running on rows, or on a device, that it is not meant for."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.masks import Mask

from ..exchange.shard import select_rows

_T = TypeVar("_T")


def only_if(needed: Array | None, f: Callable[[], _T]) -> _T:
    """`f()` if it is `needed`, which None always is, or else zeros."""
    if needed is None:
        return f()
    # One trace gives both the types of the zeros and the branch.
    jaxpr, types = jax.make_jaxpr(f, return_shape=True)()
    zeros = lambda: [jnp.zeros(t.shape, t.dtype) for t in jax.tree.leaves(types)]
    leaves = lax.cond(needed, lambda: run_jaxpr(jaxpr), zeros)
    return jax.tree.unflatten(jax.tree.structure(types), leaves)


def with_stand_ins(rows: Array, args: Sequence[Array], mapped: Mask) -> list[Array]:
    """Give the operands of one of the chosen `rows` to all the others.

    They then repeat its work, and so end when it does.
    """
    chosen = jnp.argmax(rows)

    def fill(x: Array) -> Array:
        row = lax.dynamic_index_in_dim(x, chosen, keepdims=False)
        return select_rows(rows, x, lax.broadcast(row, rows.shape))

    return [fill(x) if bit else x for x, bit in zip(args, mapped)]
