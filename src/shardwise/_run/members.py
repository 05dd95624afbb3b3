"""Which members: some replicates at some points of a grid.

`run` has one point, and its members are that point's replicates. Among `P` points, in
C order, replicate `r` at point `p` is member number `r * P + p`. So more replicates
come after all the others, and any stretch of members is a fair sample of the points.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

# An index into an axis of points, which rises.
Points: TypeAlias = slice | np.ndarray
# Across fewer points than this, NumPy's inner loop is too short to be quick.
_FEW_POINTS = 16


class Tile(NamedTuple):
    """The same replicates at each of `width` points, and where their rows are."""

    points: Points
    width: int
    replicates: range
    rows: slice

    def of(self, rows: np.ndarray) -> np.ndarray:
        """Its part of its members' rows, with axes for replicates and points."""
        shape = len(self.replicates), self.width, *rows.shape[1:]
        return rows[self.rows].reshape(shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Members:
    """Members in order of number, which can be sliced like a list.

    Attributes:
        span: Positions. With `L` points, position `i` is replicate `i // L` at
            `points[i % L]`.
        points: The points that take part, in order.
        total: How many points the grid has.
    """

    span: range
    points: range | np.ndarray = range(1)
    total: int = 1

    @classmethod
    def of(cls, points: range | np.ndarray, replicates: range, total: int) -> "Members":
        """Each of some replicates at each of some points."""
        first, last, width = int(points[0]), int(points[-1]), len(points)
        if last - first + 1 == width:  # NumPy takes a slice without a copy.
            points = range(first, last + 1)
        span = range(replicates.start * width, replicates.stop * width)
        return cls(span, points, total)

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, part: slice) -> "Members":
        return dataclasses.replace(self, span=self.span[part])

    @property
    def first(self) -> tuple[int, int]:
        """The point and the replicate of the first member."""
        replicate, at = divmod(self.span.start, len(self.points))
        return int(self.points[at]), replicate

    def numbers(self, rows: np.ndarray | None = None) -> np.ndarray:
        """The number of each member, or of those in some rows."""
        rows = np.arange(len(self)) if rows is None else rows
        replicates, at = np.divmod(self.span.start + rows, len(self.points))
        points = self.points
        points = at + points.start if isinstance(points, range) else points[at]
        return replicates * self.total + points

    def tiles(self) -> Iterator[Tile]:
        """The rest of one replicate, whole replicates, and the start of one more."""
        at, width, first = self.span.start, len(self.points), self.span.start
        while at < self.span.stop:
            (replicate, offset), left = divmod(at, width), self.span.stop - at
            points = self.points[offset : offset + left]
            count = left // width if len(points) == width else 1
            rows = slice(at - first, at - first + count * len(points))
            index = (
                slice(points.start, points.stop) if type(points) is range else points
            )
            yield Tile(index, len(points), range(replicate, replicate + count), rows)
            at = first + rows.stop

    def by_point(self) -> tuple[np.ndarray, np.ndarray]:
        """Each member's point and replicate, in the order in which to run them.

        A point's members take like branches and like times, so they share a vector.
        """
        points, replicates = np.empty((2, len(self)), np.uint32)
        for tile in self.tiles():
            shape = tile.width, len(tile.replicates)
            points[tile.rows].reshape(shape)[:] = _listed(tile.points)[:, None]
            replicates[tile.rows].reshape(shape)[:] = _listed(tile.replicates)
        return points, replicates

    def in_order(self, rows: np.ndarray) -> np.ndarray:
        """Rows that were computed `by_point`, in order of number."""
        if len(self.points) == 1 or len(self) < len(self.points):
            return rows
        if rows.dtype == bool and (rows.all() or not rows.any()):  # As most flags are.
            return rows
        ordered = np.empty_like(rows)
        for tile in self.tiles():
            shape = tile.width, len(tile.replicates), *rows.shape[1:]
            source, target = rows[tile.rows].reshape(shape), tile.of(ordered)
            if tile.width < _FEW_POINTS:
                for point, own in enumerate(source):
                    target[:, point] = own
            else:
                target[:] = source.swapaxes(0, 1)
        return ordered


def _listed(index: range | Points) -> np.ndarray:
    if isinstance(index, np.ndarray):
        return index
    return np.arange(index.start, index.stop, dtype=np.uint32)


def alike(*columns: np.ndarray) -> Iterator[tuple[Points, list[int]]]:
    """The groups of places that agree in each column, with their values there."""
    if all(x.min() == x.max() for x in columns):
        yield slice(0, len(columns[0])), [int(x[0]) for x in columns]
        return
    order = np.lexsort(columns)
    changes = np.any([np.diff(x[order]) for x in columns], axis=0)
    for group in np.split(order, np.flatnonzero(changes) + 1):
        yield group, [int(x[group[0]]) for x in columns]
