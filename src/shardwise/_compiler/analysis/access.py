"""How the lanes of a loop over one member's array meet memory."""

from typing import NamedTuple

from ..ir import ACCESSES, Op, Opcode, Value, walk

_MAX_STRIDE = 8  # A strided access moves this many times the lanes that it needs.
# Up to this size, choosing among all elements is quicker than a gather or a scatter.
FEW = 8


class Stride(NamedTuple):
    """Lanes `step` apart.

    Whole rows of `step` elements, starting `skew` before each lane's, are in bounds.
    `seam` is a remainder in the index: where it returns to zero, the lanes jump back.
    """

    step: int
    skew: int = 0
    seam: Value | None = None


def may_overlap(loop: Op) -> bool:
    """Whether trips may run twice, so that a last vector can end where the loop does.

    Otherwise the trips that fill no vector run as scalar code.
    """
    ops = list(walk(loop.blocks[0]))
    written = {op.args[0] for op in ops if op.code in (Opcode.STORE, Opcode.COPY)}
    read = {op.args[0] for op in ops if op.code is Opcode.LOAD}
    read |= {op.args[1] for op in ops if op.code is Opcode.COPY}
    # A trip that reads what the loop writes would not give the same twice.
    return loop.period >= loop.attr and written.isdisjoint(read)


def _slope(op: Op, slopes: list[Stride], width: int, aligned: bool) -> Stride | None:
    """How an integer changes from lane to lane, given how its operands do."""
    (step, _, seam), (other, _, other_seam) = slopes[0], slopes[-1]
    number = op.args[-1].const
    if op.code is Opcode.CONVERT:
        return slopes[0]
    if op.code is Opcode.ADD and not (step and other):
        return slopes[0] if step else slopes[1]
    if seam or other_seam:
        return None
    if op.code in (Opcode.ADD, Opcode.SUB):
        return Stride(step + other if op.code is Opcode.ADD else step - other)
    if op.code is Opcode.MUL and number is not None:
        return Stride(step * number)
    # With a modulus of at least the width, a vector has at most one seam.
    if op.code is Opcode.REM and step == 1 and (number or 0) >= width:
        never_negative = op.args[0].bounds and op.args[0].bounds[0] >= 0
        return Stride(1, 0, op.results[0]) if never_negative else None
    # An interleaved reduction masks its index.
    if op.code is Opcode.AND and aligned and number is not None:
        return Stride(1) if (number + 1) % width == 0 else None
    return None


def _fitted(op: Op, slope: Stride) -> Stride | None:
    size, bounds = op.args[0].size or 0, op.args[1].bounds
    if slope.step == 1:
        return None if slope.seam and op.code is Opcode.STORE else slope
    if not (bounds and 1 < slope.step <= _MAX_STRIDE):
        return None
    # Neighbouring accesses, such as those of x, y and z, then share their rows.
    skew = max(bounds[0] % slope.step, bounds[1] + slope.step - size)
    return Stride(slope.step, skew) if skew <= bounds[0] else None


def strides(loop: Op, width: int, varying: set[Value]) -> dict[Op, Stride]:
    """The loads and stores whose lanes are evenly spaced."""
    index = loop.blocks[0].params[0]
    aligned = loop.attr % width == 0 or not may_overlap(loop)
    slopes, found = {index: Stride(1)}, {}
    for op in walk(loop.blocks[0]):
        if op.code in ACCESSES:
            slope = None if op.args[0] in varying else slopes.get(op.args[1])
            if stride := slope and _fitted(op, slope):
                found[op] = stride
        # Bounds are known only where the operation cannot wrap round.
        elif op.args and len(op.results) == 1 and op.results[0].bounds:
            moving = [arg for arg in op.args if arg in varying]
            if moving and all(arg in slopes for arg in moving):
                given = [slopes.get(arg, Stride(0)) for arg in op.args]
                if slope := _slope(op, given, width, aligned and op.args[0] is index):
                    slopes[op.results[0]] = slope
    return found


def scattered(ops: list[Op], varying: set[Value], regular: dict[Op, Stride]) -> set[Op]:
    """The loads and stores that visit their lanes one by one."""
    return {
        op
        for op in ops
        if op.code in ACCESSES and op.args[1] in varying
        if op not in regular and (op.args[0].size or 0) > FEW
    }
