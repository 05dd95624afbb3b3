"""Picks the loops of one member whose trips can be the lanes of a vector."""

from ..ir import Block, Op, Value, walk
from ..ir.editing import affine
from .cost import cost

NARROWEST = 4
_MAX_STRIDE = 8


def _width(op: Op, widest: int) -> int:
    """The lanes for a loop, or 0. Trips that fill no vector run as scalar code."""
    if op.name != "for" or op.results or op.period < NARROWEST:
        return 0
    if any(inner.name == "fail" for inner in walk(op.blocks[0])):
        return 0
    width = min(widest, 1 << min(op.period, op.attr).bit_length() - 1)
    while width > NARROWEST and op.attr % width > 2 * (op.attr // width):
        width //= 2
    return width


def spread_loops(block: Block, native: int, widest: int) -> dict[Op, int]:
    """Loops and their widths. Inner ones are preferred: they walk memory in order."""
    found: dict[Op, int] = {}
    for op in block.ops:
        inner: dict[Op, int] = {}
        for body in op.blocks:
            inner |= spread_loops(body, native, widest)
        if width := _width(op, widest):
            outer = {op: width}
            if not inner or 3 * cost([op], outer, native) < cost([op], inner, native):
                inner = outer
        found |= inner
    return found


def _is_consecutive(
    value: Value, index: Value, varying: set[Value], width: int
) -> bool:
    op = value.op
    if value is index or op is None:
        return value is index
    if op.name == "and" and op.args[0] is index:  # a way of an interleaved reduction
        mask = op.args[1].const
        return mask is not None and (mask + 1) % width == 0
    moving = [arg for arg in op.args if arg in varying]
    if op.name != "add" or not value.bounds or len(moving) != 1:
        return False
    return _is_consecutive(moving[0], index, varying, width)


def strides(loops: dict[Op, int], varying: set[Value]) -> dict[Op, tuple[int, int]]:
    """The loads and stores whose lanes are evenly spaced, as (stride, skew).

    Whole rows of `stride` elements, starting `skew` before each lane's, are in bounds.
    """
    found = {}
    for loop, width in loops.items():
        index = loop.blocks[0].params[0]
        for op in walk(loop.blocks[0]):
            if op.name not in ("load", "store") or op.args[0] in varying:
                continue
            size, position = op.args[0].size or 0, op.args[1]
            stride, skew = affine(position, index) or (0, 0)
            if _is_consecutive(position, index, varying, width):
                found[op] = (1, 0)
            elif 0 <= skew < stride <= _MAX_STRIDE and stride * loop.attr <= size:
                found[op] = (stride, skew)
    return found
