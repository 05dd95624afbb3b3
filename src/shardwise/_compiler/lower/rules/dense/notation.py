"""Writes IR as one would write loops over arrays.

    code = Code(cx, dtype)
    x = code.vector(n)

    @code.loop(1, n, x)
    def _(i):
        x[i] += x[i - 1]

It reads like `math.workspace`. But it knows the mode and where arrays lie, its indices
keep their bounds, and nothing is traced, which would take longer than compiling.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Self

import numpy as np

from ....analysis.spreading import NARROWEST
from ....graph.nodes import part_dtypes
from ....ir import INDEX, Builder, Value
from ...context import Context
from .numbers import (
    Complex,
    Index,
    Operand,
    Position,
    Scalar,
    from_parts,
    multiply_add,
    where,
)

__all__ = [
    "Code",
    "Complex",
    "Grid",
    "Index",
    "Position",
    "Scalar",
    "Variables",
    "from_parts",
    "multiply_add",
    "where",
]


class Variables:
    """Scalars that loops may change."""

    def __init__(self, *initial: Scalar) -> None:
        self.b = initial[0].b
        self.values: list[Value] = []
        self.counts = [len(x.parts) for x in initial]
        self.set(*initial)

    def get(self) -> list[Scalar]:
        values = iter(self.values)
        return [from_parts(self.b, list(islice(values, n))) for n in self.counts]

    def set(self, *scalars: Scalar) -> None:
        self.values[:] = [part for x in scalars for part in x.parts]


class Grid:
    """An array in memory, or a view. Views share `values`, one for each part."""

    def __init__(
        self, b: Builder, values: list[Value], *strides: int, start: Position = 0
    ) -> None:
        self.b, self.values, self.strides, self.start = b, values, strides, start

    def _flat(self, place: Position | tuple[Position, ...]) -> Index:
        flat = Index(self.b, {}) + self.start
        positions = place if isinstance(place, tuple) else (place,)
        for position, stride in zip(positions, self.strides, strict=True):
            flat += position * stride
        return flat

    def __getitem__(self, place: Position | tuple[Position, ...]) -> Scalar:
        flat = self._flat(place).value
        return from_parts(self.b, [self.b.load(array, flat) for array in self.values])

    def __setitem__(self, place: Position | tuple[Position, ...], x: Operand) -> None:
        b, flat, dtype = self.b, self._flat(place).value, self.values[0].dtype
        given = x.parts if isinstance(x, Scalar) else (b.const(x, dtype),)
        pairs = zip(self.values, (*given, b.const(0, dtype)))
        self.values[:] = [b.store(array, flat, part) for array, part in pairs]

    def view(self, *strides: int, start: Position = 0) -> Self:
        return type(self)(self.b, self.values, *strides, start=self.start + start)

    @property
    def T(self) -> Self:
        return self.view(*self.strides[::-1])

    def reversed(self, axis: int, length: int) -> Self:
        strides = [-s if a == axis else s for a, s in enumerate(self.strides)]
        return self.view(*strides, start=(length - 1) * self.strides[axis])

    def from_column(self, first: Position) -> Self:
        return self.view(*self.strides, start=first * self.strides[-1])


Changing = Variables | Grid
Body = Callable[[Index], None]


def _packed(changed: Sequence[Changing]) -> list[Value]:
    return [value for x in changed for value in x.values]


def _unpack(changed: Sequence[Changing], values: Sequence[Value]) -> None:
    remaining = iter(values)
    for x in changed:
        x.values[:] = islice(remaining, len(x.values))


def _distinct(changed: Sequence[Changing]) -> list[Changing]:
    return list({id(x.values): x for x in changed}.values())


class Code:
    """Makes the arrays and loops of one routine. A body may write only to `changed`."""

    def __init__(self, cx: Context, dtype: np.dtype) -> None:
        self.b, self.within, self.parts = cx.b, cx.mode == "within", part_dtypes(dtype)
        self.dtype = self.parts[0]
        # NEON holds two float64, and so short a loop would be left as scalars.
        least = NARROWEST if self.within else 1
        self.vector_length = max(cx.vector_bytes // self.dtype.itemsize, least)

    def number(self, x: float, dtype: np.dtype | None = None) -> Scalar:
        return Scalar(self.b, self.b.const(x, dtype or self.dtype))

    def index(self, position: Position | Scalar) -> Index:
        if isinstance(position, int):
            return Index(self.b, {}, position)
        if isinstance(position, Index):
            return position
        return Index(self.b, {position.value: 1})

    def vector(self, length: int, dtype: np.dtype | None = None) -> Grid:
        """Its elements are undefined."""
        parts = [dtype] if dtype else self.parts
        return Grid(self.b, [self.b.undefined(part, length) for part in parts], 1)

    def matrix(self, rows: int, pitch: int) -> Grid:
        return self.vector(rows * pitch).view(pitch, 1)

    def table(self, numbers: np.ndarray) -> Grid:
        """A constant matrix."""
        parts = (np.real(numbers), np.imag(numbers))[: len(self.parts)]
        tables = [self.b.table(part.astype(self.dtype)) for part in parts]
        return Grid(self.b, tables, numbers.shape[1], 1)

    def _step(
        self, body: Body, changed: Sequence[Changing]
    ) -> Callable[[Value, list[Value]], list[Value]]:
        def step(index: Value, values: list[Value]) -> list[Value]:
            _unpack(changed, values)
            body(Index(self.b, {index: 1}))
            return _packed(changed)

        return step

    def loop(
        self, start: Position, stop: Position, *changed: Changing
    ) -> Callable[[Body], None]:
        def run(body: Body) -> None:
            first, end = self.index(start).value, self.index(stop).value
            state = _distinct(changed)
            step = self._step(body, state)
            _unpack(state, self.b.span(first, end, _packed(state), step))

        return run

    def lanes(self, count: int, *changed: Grid) -> Callable[[Body], None]:
        """A loop in which no trip touches what another writes."""

        def run(body: Body) -> None:
            state = _distinct(changed)
            step = self._step(body, state)
            _unpack(state, self.b.loop(count, _packed(state), step, period=count))

        return run

    def covering(
        self, start: Position, stop: Position, count: int, *changed: Grid
    ) -> Callable[[Body], None]:
        """A loop over some of `count` trips. If those are lanes, all of them run."""
        if self.within:
            return self.lanes(count, *changed)
        return self.loop(start, self.index(stop).at_most(count), *changed)

    def vectors(self, count: int, *changed: Grid) -> Callable[[Body], None]:
        """`lanes`, one hardware vector at a time. Some trips may run twice."""
        width = min(self.vector_length, 1 << count.bit_length() - 1)
        if not self.within or width < NARROWEST:
            return self.lanes(count, *changed)

        def run(body: Body) -> None:
            @self.loop(0, -(-count // width), *changed)
            def _(vector: Index) -> None:
                first = (vector * width).at_most(count - width)
                self.lanes(width, *changed)(lambda lane: body(first + lane))

        return run

    def when(
        self, condition: Scalar, *changed: Changing, rare: bool = False
    ) -> Callable[[Callable[[], None]], None]:
        def run(body: Callable[[], None]) -> None:
            state = _distinct(changed)
            before = _packed(state)

            def taken() -> list[Value]:
                body()
                return _packed(state)

            _unpack(state, self.b.branch(condition.value, taken, lambda: before, rare))

        return run

    def repeat(
        self, condition: Callable[[], Scalar], *changed: Changing
    ) -> Callable[[Callable[[], None]], None]:
        def run(body: Callable[[], None]) -> None:
            state = _distinct(changed)

            def step(values: list[Value]) -> tuple[Value, list[Value]]:
                _unpack(state, values)
                body()
                return condition().value, _packed(state)

            _unpack(state, self.b.repeat(condition().value, _packed(state), step))

        return run

    def position(self, at: Position) -> Scalar:
        """An index as a number like any other, which a loop can carry."""
        return (
            self.number(at, INDEX) if isinstance(at, int) else Scalar(self.b, at.value)
        )
