"""A program laid out on vectors: which loops fill the lanes, and where buffers lie."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ..debugging import checking
from ..ir import BOOL, INDEX, WRITES, Op, Opcode, Program, Value, walk
from .access import Stride, strides
from .lifetimes import ALIGNMENT, Lifetime, lifetimes, pack
from .uniformity import Uniformity, analyse


class Vectors(NamedTuple):
    """All that arranging and emitting know of a processor."""

    bytes: int
    has_masks: bool  # Without mask registers, a mask is a vector of integers.


@dataclass(frozen=True)
class Arrangement:
    program: Program
    vectors: Vectors
    block: int  # members that run together
    spread: dict[Op, int]  # the loops whose trips are lanes, and their widths
    lane_bytes: int  # of the commonest dtype, which decides a vector's lanes
    uniformity: Uniformity
    strides: dict[Op, Stride]
    faults: Value | None  # the buffer for errors, if the program has any
    offsets: dict[Value, int]  # in the scratch area
    direct: dict[Value, int]  # buffers that are rows of an XLA buffer, by its position
    scratch: int
    checked: bool

    @property
    def native(self) -> int:
        """The lanes of one hardware vector."""
        return self.vectors.bytes // self.lane_bytes


def _direct(
    program: Program, lives: dict[Value, Lifetime], uniformity: Uniformity
) -> dict[Value, int]:
    """For a lone member: the arguments and results that need no copy in scratch."""
    ops = list(walk(program.body))
    changed = Counter(op.target for op in ops if op.code in WRITES)
    # A masked scatter needs a spare element, which XLA's buffers lack.
    masked = {op.args[0] for op in uniformity.masked}
    found = {}
    for op in ops:
        if op.code is Opcode.READ and changed[op.args[1]] == 1:
            found[op.args[1]] = op.attr
        elif op.code is Opcode.WRITE and op.args[1] not in masked:
            life = lives.get(op.args[1])
            # A shared buffer is filled once, and must be copied to every row.
            if life and life.depth > 0:
                found.setdefault(op.args[1], program.arguments + op.attr)
    return found


def arrange(
    program: Program, vectors: Vectors, lane_bytes: int, spread: dict[Op, int]
) -> Arrangement:
    """`spread` has the width of `program.members`, or of some loops, or is empty."""
    block, lives = spread.get(program.members, 1), lifetimes(program)
    uniformity = analyse(program, lives, spread)
    faults = Value(INDEX, program.body, 2) if program.errors else None
    if faults and block > 1:
        uniformity.varying.add(faults)
    widest = max(spread.values(), default=1)

    def size_of(buffer: Value) -> int:
        count = (buffer.size or 0) + 1  # Idle lanes scatter to the spare element.
        if buffer not in uniformity.varying:
            return count * buffer.dtype.itemsize
        wide_bool = buffer.dtype == BOOL and not vectors.has_masks
        return count * widest * (lane_bytes if wide_bool else buffer.dtype.itemsize)

    reserved = -(-size_of(faults) // ALIGNMENT) * ALIGNMENT if faults else 0
    direct = _direct(program, lives, uniformity) if block == 1 else {}
    packed = {buffer: life for buffer, life in lives.items() if buffer not in direct}
    offsets, scratch = pack(packed, size_of, reserved)
    if faults:
        offsets[faults] = 0
    regular: dict[Op, Stride] = {}
    for loop, width in spread.items() if block == 1 else ():
        regular |= strides(loop, width, uniformity.varying)
    return Arrangement(
        *(program, vectors, block, spread, lane_bytes, uniformity, regular),
        *(faults, offsets, direct, scratch, checking()),
    )
