"""The memory that a run needs, and a run that is kept there."""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardwise._machine import available_memory

from ..grid import Grid
from ..members import Members, alike
from ..serialise.leaves import LeafType, blank
from . import sketch
from .goal import Goal, last_count
from .records import Chunk, Rows
from .statistics import Statistics

# A forecast from the first members is rough, so only one this far off refuses a run.
_FORECAST_MARGIN = 4
REMEDY = (
    "Pass keep=False to keep only the statistics, or store=PATH to write the outputs "
    "to disk."
)


def require_room(
    inputs: Sequence[LeafType],
    outputs: Sequence[LeafType],
    grid: Grid,
    goal: Goal,
    *,
    devices: int,
    keep: bool,
    quantiles: bool,
) -> int:
    """Refuse a run that cannot fit in memory, from its shapes alone.

    Returns how many members a point has room for. Only a run that may stop early is
    let start with room for fewer than it may take.
    """
    n, points = goal.n, grid.points
    row = sum(leaf.nbytes for leaf in outputs)
    chunk = devices * (row + sum(leaf.nbytes for leaf in inputs)) * min(n, 1)
    values = sum(math.prod(leaf.shape) for leaf in outputs if not leaf.is_key)
    # Each level of a tree has two sums in float64, the extremes, a count and an id. The
    # summary has a mean, a variance and an error.
    level = 16 * values + 2 * row + 16
    statistics = points * (level * n.bit_length() + 24 * values + 4 * row + 32)
    limit = available_memory() * 0.9
    if chunk + statistics > limit:
        what = "One member's inputs and outputs, with the statistics of those outputs,"
        remedy = "take or return less, or use `ensemble`, which keeps no statistics"
        if points > 1:
            what = f"The statistics of {points:,} points"
            remedy = "return less, or sweep over parts of the grid, which draw the same"
        raise MemoryError(
            f"{what} need {(chunk + statistics) / 2**30:,.1f} GiB, which is more "
            f"memory than this process can have. Make `member` {remedy}."
        )
    if quantiles:
        sketch.require_room(outputs, n, points)
    if not (keep and row):
        return n
    fits = int((limit - chunk - statistics) / (points * row))
    if fits < goal.least:
        raise _too_many(points * goal.least, row)
    # Outputs that outgrow their room are copied from one of half the size.
    growing = fits * 2 // 3
    return n if growing >= n else max(last_count(growing), goal.least)


class MemoryRecord:
    """The statistics, failures and outputs of a run that has no store.

    It takes up to `most` members a point: by default, all that `goal` may need.
    """

    def __init__(
        self,
        leaves: Sequence[LeafType],
        grid: Grid,
        goal: Goal,
        *,
        keep: bool,
        quantiles: bool,
        most: int | None = None,
    ):
        self.statistics = Statistics(leaves, grid.shape, quantiles)
        self._leaves, self._grid, self._goal = leaves, grid, goal
        self._most = goal.n if most is None else most
        # A run that may stop early takes room only as it needs it.
        self._room = goal.least
        self._rows = self._allocate() if keep else None
        # Compressed bitmaps stay small whether failures are rare or the rule.
        self._failures: list[tuple[Members, bytes]] = []

    def append(self, chunk: Chunk) -> None:
        self.insert(chunk)
        chunk.add_to(self.statistics)

    def insert(self, chunk: Chunk) -> None:
        """Keep the rows and failures of members whose statistics come by themselves."""
        for tile in chunk.members.tiles():
            span = slice(tile.replicates.start, tile.replicates.stop)
            if self._rows and span.stop > self._room:
                self._grow(self._rows, span.stop)
            for kept, rows in zip(self._rows or (), chunk.outputs):
                kept[tile.points, span] = tile.of(rows).swapaxes(0, 1)
        if chunk.failed.any():
            bitmap = zlib.compress(np.packbits(chunk.failed).data, 1)
            self._failures.append((chunk.members, bitmap))

    def outputs(self) -> list[Rows] | None:
        if self._rows is None:
            return None
        done = self.statistics.done_each().ravel()
        length = int(done.max()) if self._grid.replicated else 1
        # The spare room holds whatever was in that memory, which no pickle may carry.
        self._rows, self._room = [rows[:, :length] for rows in self._rows], length
        for points, (count,) in alike(done):
            for rows in self._rows:
                rows[points, count:] = blank(rows.dtype)
        axes = self._grid.axes(length)
        return [
            leaf.wrap(rows.reshape(axes + leaf.data_shape))
            for leaf, rows in zip(self._leaves, self._rows)
        ]

    def failures(self) -> Iterator[np.ndarray]:
        for members, bitmap in self._failures:
            bits = np.unpackbits(np.frombuffer(zlib.decompress(bitmap), np.uint8))
            yield members.numbers(np.flatnonzero(bits))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A pickle of 0.1.0 has only the number of each chunk's first member.
        self._failures = [
            (Members(range(x, 2**32)) if isinstance(x, int) else x, bitmap)
            for x, bitmap in state["_failures"]
        ]

    def _grow(self, kept: list[np.ndarray], replicates: int) -> None:
        before, goal = self._room, self._goal
        if before == goal.least and self._most < goal.n:
            needed = goal.forecast(self.statistics)
            if needed > _FORECAST_MARGIN * self._most:
                row = sum(leaf.nbytes for leaf in self._leaves)
                members = self._grid.points * int(min(needed, goal.n))
                raise _too_many(members, row, "`until_stderr` is far off. ")
        self._room = self._most
        while self._room // 2 >= replicates:
            self._room //= 2
        self._rows = self._allocate()
        for old, new in zip(kept, self._rows):
            new[:, :before] = old

    def _allocate(self) -> list[np.ndarray]:
        axes, leaves = (self._grid.points, self._room), self._leaves
        try:
            return [np.empty(axes + leaf.data_shape, leaf.dtype) for leaf in leaves]
        except MemoryError:
            raise _too_many(math.prod(axes), sum(x.nbytes for x in leaves)) from None


def _too_many(n: int, row_bytes: int, why: str = "") -> MemoryError:
    return MemoryError(
        f"{why}The outputs of {n:,} members need {n * row_bytes / 2**30:,.1f} GiB, "
        f"which is more memory than this process can have. {REMEDY}"
    )
