"""Finds each buffer a place: in registers, in a member's row, in scratch, or shared.

Scratch is interleaved. A group of threads, usually a warp, has one stretch of it, in
which their copies of each element lie side by side. So when they all use the same
index, they use consecutive addresses, which the GPU serves as one access.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..analysis.cost import trips
from ..analysis.lifetimes import Lifetime, lifetimes, pack
from ..ir import ACCESSES, WRITES, Block, Op, Opcode, Program, Value, walk
from .sharing import Halves

WARP = 32
SCRATCH_BUDGET = 2**30  # bytes for all threads of a call, unless one needs more
MOST_UNROLLED = 32  # elements; only a copy that is written out can use registers
_PASSES = 2  # over a row, beyond which it is worth copying to scratch


@dataclass(frozen=True)
class Placement:
    registers: list[Value]
    rows: dict[Value, int]  # used where they lie, in the call's array at this position
    interleaved: dict[Value, int]  # by their offsets in one thread's share of scratch
    scratch: int  # the size of that share
    shared: dict[Value, int]  # by their offsets in what the prologue fills
    shared_bytes: int

    @property
    def group(self) -> int:
        """The threads whose scratch is interleaved."""
        fitting = SCRATCH_BUDGET // max(self.scratch, 1)
        return min(WARP, 1 << max(fitting.bit_length() - 1, 0))


def _bytes(buffer: Value) -> int:
    return (buffer.size or 0) * buffer.dtype.itemsize


def _accesses(block: Block, times: float = 1) -> Iterator[tuple[Value, float]]:
    """About how many elements of a buffer each operation touches, in all its runs."""
    for op in block.ops:
        if op.code in ACCESSES:
            yield op.args[0], times
        elif op.code is Opcode.COPY:
            yield from ((buffer, times * (buffer.size or 0)) for buffer in op.args)
        for inner in op.blocks:
            yield from _accesses(inner, times * trips(op))


def _in_registers(ops: list[Op], lives: Mapping[Value, Lifetime]) -> list[Value]:
    """The short buffers whose every index is a constant."""
    indexed: set[Value] = set()
    for op in ops:
        if op.turn or (op.code in ACCESSES and op.args[1].const is None):
            indexed.update(op.args)
    return [b for b in lives if (b.size or 0) <= MOST_UNROLLED and b not in indexed]


def _in_rows(program: Program, lives: Mapping[Value, Lifetime]) -> dict[Value, int]:
    """Arguments and results that are passed over too seldom to be worth a copy."""
    ops, touched = list(walk(program.member)), Counter[Value]()
    for buffer, elements in _accesses(program.member):
        touched[buffer] += round(elements)
    changes = Counter(op.target for op in ops if op.code in WRITES)
    to_come, found = changes.copy(), {}
    for op in ops:
        if op.code in WRITES:
            to_come[op.target] -= 1
        if op.code is Opcode.READ and changes[op.target] == 1:
            found[op.target] = op.attr
        elif op.code is Opcode.WRITE and not to_come[op.args[1]]:
            found.setdefault(op.args[1], program.arguments + op.attr)
    return {
        buffer: position
        for buffer, position in found.items()
        if buffer in lives and touched[buffer] <= _PASSES * (buffer.size or 0)
    }


def _interleave(lives: Mapping[Value, Lifetime]) -> tuple[dict[Value, int], int]:
    # Threads are not in step, and with another size of element a thread would own other
    # bytes of the same stretch. So only buffers of one size of element share a place.
    offsets, total = dict[Value, int](), 0
    for itemsize in sorted({buffer.dtype.itemsize for buffer in lives}):
        alike = {b: life for b, life in lives.items() if b.dtype.itemsize == itemsize}
        found, total = pack(alike, _bytes, total)
        offsets |= found
    return offsets, total


def place(halves: Halves) -> Placement:
    lives = lifetimes(halves.whole)
    ahead = lifetimes(halves.ahead) if halves.ahead else {}
    shared = pack({buffer: lives.pop(buffer) for buffer in ahead}, _bytes, 0)
    registers = _in_registers(list(walk(halves.members.member)), lives)
    for buffer in registers:
        del lives[buffer]
    rows = _in_rows(halves.members, lives)
    rest = {buffer: life for buffer, life in lives.items() if buffer not in rows}
    return Placement(registers, rows, *_interleave(rest), *shared)
