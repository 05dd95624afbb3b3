"""Picks the loops of one member whose trips can be the lanes of a vector."""

from ..ir import Block, Op, Opcode, walk
from .access import may_overlap, scattered, strides
from .cost import cost

NARROWEST = 4


def _width(op: Op, native: int, widest: int) -> int:
    """The lanes for a loop, or 0."""
    # A scalar carry ties each trip to the last, and errors have an order.
    if op.code is not Opcode.FOR or op.results or op.period < NARROWEST:
        return 0
    if any(inner.code is Opcode.FAIL for inner in walk(op.blocks[0])):
        return 0
    width = min(widest, 1 << min(op.period, op.attr).bit_length() - 1)
    if may_overlap(op):
        widths = [width >> k for k in range(width.bit_length()) if width >> k >= native]
        work = lambda lanes: -(-op.attr // lanes) * (lanes + native / 4)
        return min(widths, key=work, default=width)
    # The trips that are left over run one by one, so they must be few.
    while width > NARROWEST and op.attr % width > 2 * (op.attr // width):
        width //= 2
    return width


def _cost(loop: Op, spread: dict[Op, int], native: int) -> float:
    slow: set[Op] = set()
    for inner, width in spread.items():
        ops, varying = list(walk(inner.blocks[0])), {inner.blocks[0].params[0]}
        for op in ops:
            varying.update(() if varying.isdisjoint(op.args) else op.results)
        slow |= scattered(ops, varying, strides(inner, width, varying))
    return cost([loop], spread, native, slow)


def spread_loops(block: Block, native: int, widest: int) -> dict[Op, int]:
    """Loops and their widths. Inner ones are preferred: they walk memory in order."""
    found: dict[Op, int] = {}
    for op in block.ops:
        inner: dict[Op, int] = {}
        for body in op.blocks:
            inner |= spread_loops(body, native, widest)
        if width := _width(op, native, widest):
            outer = {op: width}
            if not inner or 1.5 * _cost(op, outer, native) < _cost(op, inner, native):
                inner = outer
        found |= inner
    return found
