"""Lays an operand out so that a vector of one member's elements is one load."""

from .arrays import Array, Stored
from .context import Context
from .loops import in_memory

_MOST_COPIED = 2**23  # elements, for each thread


def _source(x: Array) -> tuple[Array, list[int]]:
    return x.transposes or (x, list(range(len(x.shape))))


def _is_innermost(x: Array, axis: int) -> bool:
    source, order = _source(x)
    return all(n == 1 for n in source.shape[order[axis] + 1 :])


def is_invariant(cx: Context, x: Array) -> bool:
    """Whether `x` was stored before a loop or branch that we are in."""
    source = _source(x)[0]
    depth = len(cx.b.stack) - 1
    return isinstance(source, Stored) and depth > max(source.parts[0].block.depth, 1)


def copying_cost(cx: Context, x: Array, axis: int) -> float:
    """About how many instructions `innermost` adds to each use."""
    if _is_innermost(x, axis):
        return 0
    if x.size > _MOST_COPIED:
        return float("inf")
    return x.size / 20 if is_invariant(cx, x) else x.size * 2


def innermost(cx: Context, x: Array, axis: int) -> Array:
    """`x`, copied if need be so that its elements are consecutive along `axis`."""
    if _is_innermost(x, axis) or x.size > _MOST_COPIED:
        return x
    source, order = _source(x)
    moved = [*(a for a in range(len(order)) if a != order[axis]), order[axis]]
    place = source.parts[0] if isinstance(source, Stored) else source
    key = (place, source.shape, order[axis])
    if key not in cx.copies or not cx.copies[key].parts[0].block.open:
        cx.copies[key] = in_memory(source.transpose(moved))
    return cx.copies[key].transpose([moved.index(a) for a in order])
