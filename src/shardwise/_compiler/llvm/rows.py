"""Moves a block's members between XLA's rows and lane-interleaved buffers.

In a ragged last block, the idle lanes repeat the last member and write nothing.
"""

from functools import cache

import numpy as np

from . import structure
from .text import I64, Operand, Writer, constant, type_name

_SHUFFLED = 4  # rows up to this long are transposed in registers
_TILE = 8


def _tile(
    w: Writer, dtype: np.dtype, source: str, target: str, steps: tuple[Operand, Operand]
) -> None:
    """Transposes a square of elements, whose rows are `steps` apart on either side."""
    element = type_name(dtype)

    def row(base: str, step: Operand, k: int) -> str:
        return w.address(base, element, w.binary("mul", step, k))

    rows = [w.load(row(source, steps[0], k), dtype, _TILE) for k in range(_TILE)]
    half = _TILE // 2
    zipped = [k // 2 + _TILE * (k % 2) for k in range(2 * _TILE)]
    for _ in range(_TILE.bit_length() - 1):
        rows = [
            w.shuffle(x, y, order)
            for x, y in zip(rows[:half], rows[half:])
            for order in (zipped[:_TILE], zipped[_TILE:])
        ]
    for k, column in enumerate(rows):
        w.store(column, row(target, steps[1], k))


@cache
def _define(name: str, dtype: np.dtype, width: int, reading: bool) -> str:
    """A function that moves `%valid` rows of `%size` elements."""
    w, element = Writer(), type_name(dtype)
    valid, size = Operand("%valid", I64), Operand("%size", I64)
    zero, lanes = constant(0, I64), constant(width, I64)

    def places(lane: Operand, row: Operand, at: Operand) -> tuple[str, str]:
        outside = w.address(
            "%rows", element, w.binary("add", w.binary("mul", row, size), at)
        )
        inside = w.address(
            "%lanes", element, w.binary("add", w.binary("mul", at, width), lane)
        )
        return (outside, inside) if reading else (inside, outside)

    def tiles(at: Operand, _: list[Operand]) -> None:
        steps = (size, lanes) if reading else (lanes, size)
        body = lambda lane, _: _tile(w, dtype, *places(lane, lane, at), steps)
        structure.count(w, zero, lanes, body, step=_TILE)

    def singly(at: Operand, _: list[Operand]) -> None:
        def body(lane: Operand, _: list[Operand]) -> None:
            row = w.intrinsic("smin", lane, w.binary("sub", valid, 1))
            source, target = places(lane, row, at)
            w.store(w.load(source, dtype), target)

        structure.count(w, zero, lanes if reading else valid, body)

    done = zero
    if width >= _TILE:
        done = w.select(
            w.compare("eq", valid, width), w.binary("and", size, -_TILE), zero
        )
        whole = lambda: structure.count(w, zero, done, tiles, step=_TILE)
        structure.either(w, w.compare("ne", done, 0), whole)
    rest = lambda: structure.count(w, done, size, singly)
    structure.either(w, w.compare("slt", done, size), rest)
    return w.function(
        f"define void @{name}(ptr %lanes, ptr %rows, i64 %valid, i64 %size) #0 {{"
    )


def move_rows(
    w: Writer,
    lanes: str,
    rows: str,
    valid: Operand,
    dtype: np.dtype,
    shape: tuple[int, int],
    reading: bool,
) -> None:
    """Moves `valid` of the `shape[0]` rows, each of `shape[1]` elements."""
    (width, size), dtype = shape, np.dtype(f"i{dtype.itemsize}")
    name = f"{'read' if reading else 'write'}_rows_{dtype.name}"
    if name not in w.globals:
        w.globals[name] = f"declare void @{name}(ptr, ptr, i64, i64)"
        w.helpers.append(_define(name, dtype, width, reading))

    def in_memory() -> None:
        w.do(f"call void @{name}(ptr {lanes}, ptr {rows}, {valid}, i64 {size})")

    def in_registers() -> None:
        x = w.load(rows if reading else lanes, dtype, width * size)
        if size > 1:
            order = np.arange(x.lanes).reshape(shape if reading else shape[::-1]).T
            x = w.shuffle(x, None, order.ravel())
        w.store(x, lanes if reading else rows)

    if size <= _SHUFFLED:
        structure.either(w, w.compare("eq", valid, width), in_registers, in_memory)
    else:
        in_memory()
