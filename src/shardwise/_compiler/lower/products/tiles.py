"""Chooses the results that are summed side by side in registers. No bit depends on it.

Goto and van de Geijn's method: each loaded element serves a row or a column of a tile,
so that the loop is bound by arithmetic, and enough sums are under way to hide latency.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product as pairs
from math import inf, prod
from typing import NamedTuple

from ...analysis.spreading import NARROWEST
from ..context import Context
from ..cores import Core
from ..layouts import LINE, NEAREST_CACHE, Strided, moves_to_turn, uses
from .factors import Factor, Product

# In cycles.
_LATENCY = 4
_TILE_START = 8
_TURN, _FAR_TURN = 0.3, 0.7  # to transpose an element, in the nearest cache and beyond
_SHUFFLING = 0.2  # to do so in registers
_SQUARE = 16  # the bytes of each row that are then loaded at once
_FORMULA = 8  # a guess, in loads
_BREAK = 2  # in loads: to jump from a piece of one row to the next row
_LONGEST = 12  # units along one axis
_WAYS, _SET_SPAN = 8, 32  # Rows a multiple of so many lines apart crowd into two sets.


class Span(NamedTuple):
    """`trips` equal pieces of an axis, each of `size` units, from the unit `start`."""

    start: int
    trips: int
    size: int


def spans(units: int, most: int) -> list[Span]:
    """The fewest pieces, as even as can be. The larger ones come last."""
    count = -(-units // most)
    size, larger = divmod(units, count)
    both = (
        Span(0, count - larger, size),
        Span((count - larger) * size, larger, size + 1),
    )
    return [span for span in both if span.trips]


class Tile(NamedTuple):
    """Up to `sizes[k]` units of each of `axes`.

    A unit is one element, but on the first axis it is a vector of `lanes` elements.
    """

    axes: tuple[int, ...]
    sizes: tuple[int, ...]
    lanes: int = 1
    side: int = 1  # So many terms are loaded along each row at once, and transposed.

    def unit(self, axis: int) -> int:
        return self.lanes if axis in self.axes[:1] else 1

    def spans(self, axis: int, length: int) -> list[Span]:
        most = self.sizes[self.axes.index(axis)] if axis in self.axes else 1
        return spans(-(-length // self.unit(axis)), most)


class _Operand(NamedTuple):
    steps: tuple[int, ...]
    loads: float  # for one unit
    # For each axis of results: the cycles that it takes to make it fit for lanes.
    turning: tuple[float, ...]
    side: int = 1  # more than one if it is better transposed in registers


class _Case(NamedTuple):
    shape: tuple[int, ...]
    depth: int
    operands: tuple[_Operand, ...]
    core: Core
    weight: int  # the registers that hold one sum
    lanes: int  # of a hardware vector, or 1 if the lanes are members
    line: int  # the elements of a cache line
    computed: bool  # Each element of a tile would repeat a formula's code.


def in_flight(cx: Context) -> int:
    """The hardware vectors that a block of members has, where products matter."""
    return cx.core.registers // 8 if cx.mode == "across" else 1


def _loads(case: _Case, tile: Tile, sizes: tuple[int, ...]) -> list[float]:
    return [
        x.loads * prod(n for axis, n in zip(tile.axes, sizes) if x.steps[axis])
        for x in case.operands
    ]


def _fits(case: _Case, tile: Tile) -> bool:
    sums = prod(tile.sizes) * case.weight
    # One operand's elements stay while the other's pass, unless each is used once.
    held = min(_loads(case, tile, tile.sizes))
    return sums + (held if held < sums else case.weight) + 1 <= case.core.registers


def _cycles(case: _Case, tile: Tile) -> float:
    total, width = 0.0, max(tile.lanes / case.lanes, 1)
    streams = tile.lanes > 1 and any(all(x.steps) for x in case.operands)
    for parts in pairs(*(tile.spans(axis, case.shape[axis]) for axis in tile.axes)):
        sizes = tuple(span.size for span in parts)
        sums, loads = prod(sizes) * case.weight, sum(_loads(case, tile, sizes))
        # An operand that is read once comes from afar, a cache line at a time.
        if streams and (piece := sizes[0] * tile.lanes) < case.shape[tile.axes[0]]:
            loads += sums * (piece < case.line)
            # It is fetched ahead best in whole rows, and not in pieces of several.
            loads += _BREAK * (prod(sizes[1:]) - 1)
        busy = max(sums / case.core.multiply_adds, loads / case.core.loads) * width
        step = max(busy, _LATENCY) + loads / 16
        cycles = case.depth * step + sums * width + _TILE_START
        total += prod(span.trips for span in parts) * cycles
    total *= prod(n for axis, n in enumerate(case.shape) if axis not in tile.axes)
    if tile.lanes > 1:
        axis = tile.axes[0]
        total += sum(x.turning[axis] for x in case.operands) if tile.side == 1 else 0
        total += _TURN * prod(case.shape) * (axis < len(case.shape) - 1)
    return total


def _widths(case: _Case, axis: int) -> Iterator[int]:
    yield 1
    if case.lanes > 1:
        widest = min(case.lanes * (4 if case.computed else 1), case.shape[axis])
        lanes = 1 << widest.bit_length() - 1
        yield from (n for n in (lanes, lanes // 2, lanes // 4) if n >= NARROWEST)


def _most_rows(case: _Case, axis: int) -> int:
    steps = [x.steps[axis] for x in case.operands if x.steps[axis]]
    crowded = any(step % (_SET_SPAN * case.line) == 0 for step in steps)
    return min(case.shape[axis], _WAYS if crowded else _LONGEST)


def _candidates(case: _Case) -> Iterator[Tile]:
    yield Tile((), ())
    axes = range(len(case.shape))
    for first in reversed(axes):
        for lanes in _widths(case, first):
            if case.computed:
                yield Tile((first,), (1,), lanes)
                continue
            sides = [x.side for x in case.operands if x.steps[first] not in (0, 1)]
            if lanes > 1 and min(sides, default=1) > 1:
                yield Tile((first,), (2,), lanes, sides[0])
                continue
            units = -(-case.shape[first] // lanes)
            most = min(units, _LONGEST) if lanes > 1 else _most_rows(case, first)
            for size in range(1, most + 1):
                yield Tile((first,), (size,), lanes)
                for second in (axis for axis in axes if axis != first):
                    for rows in range(2, _most_rows(case, second) + 1):
                        yield Tile((first, second), (size, rows), lanes)


@lru_cache(maxsize=1024)
def _best(case: _Case) -> Tile:
    tiles = (t for t in _candidates(case) if case.computed or _fits(case, t))
    return min(tiles, key=lambda tile: _cycles(case, tile))


def _turning(elements: int, itemsize: int) -> float:
    return elements * (_TURN if elements * itemsize <= NEAREST_CACHE else _FAR_TURN)


def _operand(cx: Context, product: Product, x: Factor) -> _Operand:
    axes = range(len(product.shape))
    if not isinstance(x, Strided):
        turning = [0 if x.steps[axis] in (0, 1) else inf for axis in axes]
        return _Operand(x.steps, _FORMULA, tuple(turning))
    moves = (moves_to_turn(x, product.sizes, axis) for axis in axes)
    size, repeats = x.memory.dtype.itemsize, uses(cx.b, x)
    turning = [inf if n is None else _turning(n, size) / repeats for n in moves]
    loads = 1 if x.is_shared else in_flight(cx)  # What members share is one broadcast.
    # A matrix that meets one vector, and changes soon, is not worth a transposed copy.
    count = prod(product.sizes)
    fleeting = all(x.steps) and _turning(count, size) > _SHUFFLING * count * repeats
    shuffled = fleeting and x.steps[-1] == 1 and size >= 4
    return _Operand(x.steps, loads, tuple(turning), _SQUARE // size if shuffled else 1)


def choose_tile(cx: Context, product: Product) -> Tile:
    operands = tuple(_operand(cx, product, x) for x in product.factors)
    lanes, core = 1, cx.core
    if cx.mode == "within" and product.dtype.kind != "b":
        native = cx.vector_bytes // max(product.dtype.itemsize, 4)
        lanes = max(native, NARROWEST)
        # With float64 on NEON, the narrowest vector is two of the hardware's.
        core = core.in_groups_of(lanes // native)
    computed = not all(isinstance(x, Strided) for x in product.factors)
    sizes = product.shape, prod(product.depth)
    machine = core, in_flight(cx), lanes, LINE // product.dtype.itemsize
    return _best(_Case(*sizes, operands, *machine, computed))
