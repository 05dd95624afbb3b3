"""Run work for only some of a device's rows."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.masks import Mask, invert, merge

from ..exchange.shard import select_rows

_T = TypeVar("_T")
# Each size of batch is this many times the next, which bounds both calls and code.
_RATIO = 4


def only_if(needed: Array | None, f: Callable[[], _T]) -> _T:
    """`f()` if it is `needed`, which None always is, or else zeros."""
    if needed is None:
        return f()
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


def batch_sizes(rows: int) -> list[int]:
    """Sizes of batch that make up any count to `rows` in a few calls."""
    sizes = [rows]
    while sizes[-1] > 1:
        sizes.append(-(-sizes[-1] // _RATIO))
    return sizes


def for_rows(
    rows: Array,
    f: Callable[[int, list[Array]], list[Array]],
    sizes: Sequence[int],
    args: Sequence[Array],
    mapped: Mask,
    outs: list[Array],
) -> list[Array]:
    """Put `f(size, batch)` in `outs`, with each of the chosen `rows` in one batch.

    Rows go in order. `sizes` must fall, and end with 1.
    """
    (order,) = jnp.nonzero(rows, size=len(rows))
    count = rows.sum(dtype=np.int32)
    shared, own = list(compress(args, invert(mapped))), list(compress(args, mapped))

    def in_batches(size: int, done: Array, outs: list[Array]) -> tuple[Array, list]:
        def batch(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            done, outs = state
            # A slice of all rows would not depend on `done`, and XLA would then move
            # a pure callback out of the loop.
            at = order[done + np.arange(size, dtype=np.int32)]
            results = f(size, merge(mapped, shared, [x[at] for x in own]))
            return done + size, [x.at[at].set(new) for x, new in zip(outs, results)]

        return lax.while_loop(lambda s: s[0] + size <= count, batch, (done, outs))

    done = jnp.zeros((), np.int32)
    for size in sizes:
        done, outs = in_batches(size, done, outs)
    return outs
