"""Finds where each buffer lives, and packs buffers into one scratch area."""

from collections.abc import Callable
from dataclasses import dataclass

from ..ir import Block, Op, Program, Value

ALIGNMENT = 64  # a cache line, and the widest vector

Path = tuple[tuple[Block, Op], ...]


@dataclass
class Lifetime:
    """`depth` is that of the innermost block around every use of the buffer."""

    depth: int
    start: int
    end: int


def lifetimes(program: Program) -> dict[Value, Lifetime]:
    first: dict[Value, Path] = {}
    last: dict[Value, Path] = {}
    spans: dict[Op, tuple[int, int]] = {}

    def visit(block: Block, path: Path, clock: int) -> int:
        for op in block.ops:
            start, here = clock, (*path, (block, op))
            for arg in op.args:
                if arg.size and arg.is_scratch:
                    first.setdefault(arg, here)
                    last[arg] = here
            for inner in op.blocks:
                clock = visit(inner, here, clock)
            spans[op] = (start, clock)
            clock += 1
        return clock

    visit(program.body, (), 0)
    found = {}
    for buffer, path in first.items():
        # A buffer that is used inside a loop and outside it lives for all its trips.
        shared = [(a[1], b[1]) for a, b in zip(path, last[buffer]) if a[0] is b[0]]
        earliest, latest = shared[-1]
        found[buffer] = Lifetime(len(shared) - 1, spans[earliest][0], spans[latest][1])
    return found


def pack(
    lives: dict[Value, Lifetime], size_of: Callable[[Value], int], reserved: int
) -> tuple[dict[Value, int], int]:
    """Each buffer's offset after the `reserved` bytes, and the whole area's size."""
    offsets: dict[Value, int] = {}
    taken: list[tuple[int, int, int]] = []  # start, stop, and when it falls free
    total = reserved
    for buffer in sorted(lives, key=lambda buffer: lives[buffer].start):
        life, size = lives[buffer], -(-size_of(buffer) // ALIGNMENT) * ALIGNMENT
        taken = sorted(slot for slot in taken if slot[2] >= life.start)
        offset = reserved
        for start, stop, _ in taken:
            if start - offset >= size:
                break
            offset = stop
        taken.append((offset, offset + size, life.end))
        offsets[buffer], total = offset, max(total, offset + size)
    return offsets, total
