"""Transposes a matrix from one buffer to another."""

from functools import cache

import numpy as np

from ..ir import Op
from . import structure
from .memory import Memory
from .text import I32, I64, Operand, Writer, constant, type_name

# Shuffles are cheapest within 16 bytes, so a vector is loaded in halves of that size.
_HALF = 16
_PARAMETERS = "rows", "columns", "source_pitch", "target_pitch"


def _interleaved(w: Writer, vectors: list[Operand]) -> list[Operand]:
    """Transposes each of the squares that lie side by side in the vectors."""
    side, lanes = len(vectors), vectors[0].lanes
    zipped = [k // 2 + lanes * (k % 2) for k in range(2 * side)]
    orders = [
        [square + k for square in range(0, lanes, side) for k in part]
        for part in (zipped[:side], zipped[side:])
    ]
    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors[: side // 2], vectors[side // 2 :])
        vectors = [w.shuffle(x, y, order) for x, y in pairs for order in orders]
    return vectors


@cache
def _define(name: str, dtype: np.dtype, side: int) -> str:
    """A function for matrices of at least one square. The last squares overlap."""
    w, element, half = Writer(), type_name(dtype), _HALF // dtype.itemsize
    rows, columns, source_pitch, target_pitch = (
        Operand(f"%{word}", I64) for word in _PARAMETERS
    )
    zero = constant(0, I64)

    def moved(base: str, pitch: Operand, down: Operand, right: Operand) -> str:
        return w.address(
            base, element, w.binary("add", w.binary("mul", pitch, down), right)
        )

    def square(i: Operand, j: Operand) -> None:
        source = moved("%source", source_pitch, i, j)
        target = moved("%target", target_pitch, j, i)
        for left in range(0, side, half):
            starts = [
                moved(source, source_pitch, i.like(k), i.like(left))
                for k in range(side)
            ]
            halves = [w.load(start, dtype, half) for start in starts]
            vectors = [w.concatenate(halves[k::half]) for k in range(half)]
            for k, x in enumerate(_interleaved(w, vectors), left):
                w.store(x, moved(target, target_pitch, i.like(k), zero))

    def strip(j: Operand, _: list[Operand]) -> None:
        j = w.intrinsic("smin", j, last_column)
        body = lambda i, _: square(w.intrinsic("smin", i, last_row), j)
        structure.count(w, zero, rows, body, step=side)

    last_row, last_column = w.binary("sub", rows, side), w.binary("sub", columns, side)
    structure.count(w, zero, columns, strip, step=side)
    sizes = ", ".join(f"i64 %{word}" for word in _PARAMETERS)
    pointers = "ptr noalias %target, ptr noalias %source"
    return w.function(f"define void @{name}({pointers}, {sizes}) #0 {{")


def transpose(memory: Memory, op: Op, mask: Operand | None) -> None:
    """A `copy` with a `turn`, of numbers."""
    assert op.turn
    w, (target, source) = memory.w, op.args
    rows, columns, source_pitch, target_pitch = op.turn
    lanes, size = memory.values.lanes(target), target.dtype.itemsize
    by_squares = memory.contiguous and not lanes and size >= 4
    if by_squares and min(rows, columns) * size >= _HALF:
        side = min(min(rows, columns) * size // _HALF, 2) * _HALF // size
        name = f"transpose_{size}_bytes_by_{side}"
        if name not in w.globals:
            w.globals[name] = f"declare void @{name}(ptr, ptr, i64, i64, i64, i64)"
            w.helpers.append(_define(name, np.dtype(f"f{size}"), side))
        sizes = ", ".join(f"i64 {n}" for n in op.turn)
        pointers = f"ptr {memory.base(target)}, ptr {memory.base(source)}"
        w.do(f"call void @{name}({pointers}, {sizes})")
        return

    def place(row: Operand, pitch: int, column: Operand) -> Operand:
        return w.binary("add nuw nsw", w.binary("mul nuw nsw", row, pitch), column)

    def line(j: Operand, _: list[Operand]) -> None:
        def step(i: Operand, _: list[Operand]) -> None:
            x = w.splat(memory.read(source, place(i, source_pitch, j)), lanes)
            memory.write(target, place(j, target_pitch, i), x, mask if lanes else None)

        structure.count(w, constant(0, I32), constant(rows, I32), step)

    structure.count(w, constant(0, I32), constant(columns, I32), line)
