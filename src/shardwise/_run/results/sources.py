"""Where the distribution of an output comes from: its kept values, or its sketch.

A source gives all that it knows, for quantiles, and a glimpse, for pictures. A glimpse
has some values for each of a few cells, which are pairs of a point and a column.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..serialise.leaves import LeafType
from . import order
from .bins import Distribution
from .kept import Kept
from .lazy import LazyRows
from .quantiles import Values
from .records import Rows
from .sketch import Sketch

GLIMPSE = 2**12
# What a block of a store holds at most, but for one row.
_BLOCK_ROWS, _BLOCK_BYTES = 2**16, 2**20


class KeptValues(NamedTuple):
    """One output of every member. `counts` has each point's valid members."""

    leaf: LeafType
    counts: np.ndarray
    kept: Kept
    rows: Rows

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
        for failed in kept.failures() if self._has_failures(points) else ():
            if not len(numbers) or (len(failed) and failed[0] > numbers[-1]):
                break
            numbers = numbers[~np.isin(numbers, failed)]
        at = numbers % kept.grid.points
        if isinstance(self.rows, LazyRows):
            values = kept.take(self.rows, numbers)
            return [values[at == point, column] for point, column in cells]
        return [
            np.asarray(self.rows)[
                *kept.grid.index(numbers[at == point]),
                *np.unravel_index(column, self.leaf.shape),
            ]
            for point, column in cells
        ]

    def _has_failures(self, points: list[int]) -> bool:
        return bool((self.counts[points] < self.kept.done[points]).any())

    def _windows(self, points: list[int], blocks: int) -> tuple[np.ndarray, int]:
        """The starts of some ranges of replicates that are cheap, and their length."""
        done, row = int(self.kept.done[points].max()), max(self.leaf.nbytes, 1)
        length = max(min(_BLOCK_ROWS, _BLOCK_BYTES // row) // self.kept.grid.points, 1)
        windows = blocks // -(-len(points) * row // _BLOCK_BYTES)
        if windows * length >= done or not isinstance(self.rows, LazyRows):
            return np.zeros(1, np.int64), done
        # A store tells its failures from the first member on.
        stride = 1 if self._has_failures(points) else done // length // max(windows, 1)
        return np.arange(windows) * stride * length, length


class SketchedValues(NamedTuple):
    """One output, which is the sketch's leaf number `index`."""

    leaf: LeafType
    counts: np.ndarray
    sketch: Sketch
    index: int

    def values(self) -> Values:
        exact = ~np.isin(np.arange(len(self.counts)), self.sketch.binned())
        passes = functools.partial(self.sketch.loose, self.index)
        return Values(self.leaf, self.counts, passes, exact, self._estimates)

    def _estimates(self) -> Iterator[tuple[int, int, Distribution]]:
        columns = range(self.values().columns)
        for cell in itertools.product(self.sketch.binned(), columns):
            yield *cell, self.sketch.distribution(self.index, *cell)

    def glimpse(
        self, cells: Sequence[tuple[int, int]], blocks: int
    ) -> list[np.ndarray]:
        """Evenly spaced quantiles, or all the values of a point that has few."""
        binned = self.sketch.binned()
        points = [point for point, _ in cells]
        pieces = [
            (at[is_shown], values[is_shown])
            for at, values in self.sketch.loose(self.index)
            if (is_shown := np.isin(at, points)).any()
        ]

        def of(point: int, column: int) -> np.ndarray:
            if point not in binned:
                found = [values[at == point, column] for at, values in pieces]
                return np.concatenate(found or [np.empty(0)])
            ranks = (2 * np.arange(GLIMPSE) + 1) * self.counts[point] // (2 * GLIMPSE)
            codes = self.sketch.distribution(self.index, point, column).at(ranks)
            return order.decode(codes, self.leaf.dtype)

        return list(itertools.starmap(of, cells))
