"""Where the distribution of an output comes from: its kept values, or its sketch.

A source gives all that it knows, for quantiles, and a glimpse, for pictures. A glimpse
has some values for each of a few cells, which are pairs of a point and a column.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from ..serialise.leaves import LeafType
from . import order
from .bins import Distribution
from .kept import Kept
from .quantiles import Values
from .records import Record, Rows
from .sketch import Sketch

GLIMPSE = 2**12
# A block of a store is about this large, unless one row is larger.
_BLOCK_BYTES = 2**20


@runtime_checkable
class _Stored(Protocol):
    """A record that is read a block of members at a time."""

    @property
    def block_rows(self) -> int: ...

    def have_failed(self, numbers: np.ndarray) -> np.ndarray: ...


class KeptValues(NamedTuple):
    """One output of every member. `counts` has each point's valid members."""

    leaf: LeafType
    counts: np.ndarray
    kept: Kept
    rows: Rows
    record: Record

    def values(self) -> Values:
        passes = functools.partial(self.kept.valid, self.rows, self.leaf)
        return Values(self.leaf, self.counts, passes)

    def glimpse(
        self, cells: Sequence[tuple[int, int]], blocks: int
    ) -> list[np.ndarray]:
        """Of random members, from about so many blocks if they are stored."""
        kept, points = self.kept, sorted({point for point, _ in cells})
        starts, length = self._windows(points, blocks)
        rng, chosen = np.random.default_rng(0), [np.empty(0, np.int64)]
        for point in points:
            reached = starts[starts < kept.done[point]]
            for start in reached:
                size = min(length, kept.done[point] - start)
                some = rng.choice(size, min(size, GLIMPSE // len(reached)), False)
                chosen.append((start + some) * kept.grid.points + point)
        numbers = np.unique(np.concatenate(chosen))
        if isinstance(self.record, _Stored):
            if (self.counts < kept.done).any():
                numbers = numbers[~self.record.have_failed(numbers)]
            at, values = numbers % kept.grid.points, kept.take(self.rows, numbers)
            return [values[at == point, column] for point, column in cells]
        for failed in kept.failures():
            numbers = numbers[~np.isin(numbers, failed)]
        return [
            np.asarray(self.rows)[
                *kept.grid.index(numbers[numbers % kept.grid.points == point]),
                *np.unravel_index(column, self.leaf.shape),
            ]
            for point, column in cells
        ]

    def _windows(self, points: list[int], blocks: int) -> tuple[np.ndarray, int]:
        """The starts of some ranges of replicates that are cheap, and their length."""
        done = int(self.kept.done[points].max())
        if isinstance(self.record, _Stored):
            block, row = self.record.block_rows, self.leaf.nbytes
            length = max(block // self.kept.grid.points, 1)
            cost = math.ceil(len(points) / block) * math.ceil(row / _BLOCK_BYTES)
            if (windows := blocks // cost) * length < done:
                stride = done // length // max(windows, 1) * length
                return np.arange(windows) * stride, length
        return np.zeros(1, np.int64), done


class SketchedValues(NamedTuple):
    """One output, which is the sketch's leaf of this `number`."""

    leaf: LeafType
    counts: np.ndarray
    sketch: Sketch
    number: int

    def values(self) -> Values:
        exact = ~np.isin(np.arange(len(self.counts)), self.sketch.binned())
        passes = functools.partial(self.sketch.loose, self.number)
        return Values(self.leaf, self.counts, passes, exact, self._estimates)

    def _estimates(self) -> Iterator[tuple[int, int, Distribution]]:
        columns = range(math.prod(self.leaf.shape))
        for cell in itertools.product(self.sketch.binned(), columns):
            yield *cell, self.sketch.distribution(self.number, *cell)

    def glimpse(
        self, cells: Sequence[tuple[int, int]], blocks: int
    ) -> list[np.ndarray]:
        """Evenly spaced quantiles, or all the values of a point that has few."""
        binned = self.sketch.binned()
        points = [point for point, _ in cells]
        pieces = [
            (at[is_shown], values[is_shown])
            for at, values in self.sketch.loose(self.number)
            if (is_shown := np.isin(at, points)).any()
        ]

        def of(point: int, column: int) -> np.ndarray:
            if point not in binned:
                found = [values[at == point, column] for at, values in pieces]
                return np.concatenate(found or [np.empty(0)])
            ranks = (2 * np.arange(GLIMPSE) + 1) * self.counts[point] // (2 * GLIMPSE)
            codes = self.sketch.distribution(self.number, point, column).at(ranks)
            return order.decode(codes, self.leaf.dtype)

        return list(itertools.starmap(of, cells))
