"""Reductions and running totals with an operation that the compiler has no rule for."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.core import eval_jaxpr

from shardwise._jaxpr.nesting import opened
from shardwise._jaxpr.types import AnyJaxpr

from ...registry import compound, harmless
from ..batches import along_axis, over_batch
from ..floats import INF, constant, fma, where
from ..scalars import is_complex

Combine = Callable[..., Sequence[Array]]


def as_function(jaxpr: AnyJaxpr, consts: Sequence[object] = ()) -> Combine:
    """The function of an open or a closed jaxpr."""
    consts = consts or getattr(jaxpr, "consts", ())
    return lambda *xs: eval_jaxpr(opened(jaxpr), consts, *xs)


def fold_axes(
    combine: Combine,
    start: Sequence[Array],
    arrays: Sequence[Array],
    axes: Sequence[int],
) -> list[Array]:
    """Apply `combine(*totals, *elements)` to the elements of `axes`, in order."""
    shape = arrays[0].shape
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    flat = (*(shape[axis] for axis in kept), math.prod(shape[axis] for axis in axes))

    def fold(*vectors: Array) -> list[Array]:
        step = lambda totals, elements: (list(combine(*totals, *elements)), None)
        return lax.scan(step, list(start), vectors)[0]

    rows = [x.transpose(*kept, *sorted(axes)).reshape(flat) for x in arrays]
    return over_batch(fold, *rows, rank=1)


# `computation` is the function that `jaxpr` was traced from.
@compound("reduce", accepts=harmless("computation"))
def reduce(*operands: Array, jaxpr: AnyJaxpr, dimensions: Sequence[int]) -> list[Array]:
    """`lax.reduce` with the user's own operation."""
    count = len(operands) // 2
    return fold_axes(as_function(jaxpr), operands[count:], operands[:count], dimensions)


def running(
    combine: Callable[[Array, Array], Array], x: Array, axis: int, reverse: bool
) -> Array:
    """The running totals of an operation that needs no identity."""

    def step(total: Array, element: Array) -> tuple[Array, Array]:
        total = combine(total, element)
        return total, total

    def accumulate(vector: Array) -> Array:
        vector = vector[::-1] if reverse else vector
        _, rest = lax.scan(step, vector[0], vector[1:])
        totals = jnp.concatenate([vector[:1], rest])
        return totals[::-1] if reverse else totals

    return along_axis(accumulate, x, axis=axis) if x.size else x


@compound("cumlogsumexp")
def cumlogsumexp(x: Array, *, axis: int, reverse: bool) -> Array:
    """Carries the largest so far, and the others' sum relative to it.

    Adding in the logarithm would lose small terms once the total is large.
    """
    if is_complex(x):
        return running(jnp.logaddexp, x, axis, reverse)

    def step(state: tuple[Array, Array], y: Array) -> tuple[tuple[Array, Array], Array]:
        top, others = state
        ratio = where(y == top, 1, lax.exp(-lax.abs(y - top)))
        others = where(y > top, fma(others, ratio, ratio), others + ratio)
        top = where(y > top, y, top)
        return (top, others), top + lax.log1p(others)

    def accumulate(vector: Array) -> Array:
        start = constant(vector[0], -INF), constant(vector[0], 0)
        return lax.scan(step, start, vector, reverse=reverse)[1]

    return along_axis(accumulate, x, axis=axis) if x.size else x
