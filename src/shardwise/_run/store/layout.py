"""Which members lie in each block of a store.

A block is one Zarr chunk of every array. It fills the grid's last axes first, and
replicates only once it holds every point. So its members have consecutive numbers, and
a run, which has one point, gets plain blocks of rows.
"""

import bisect
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..members import Members, alike


class Block(NamedTuple):
    """Some replicates at some of `total` points. `at` is its index as a Zarr chunk."""

    number: int
    at: tuple[int, ...]
    replicates: range
    points: range
    total: int

    @property
    def members(self) -> range:
        """Their numbers."""
        first = self.replicates.start * self.total + self.points.start
        return range(first, first + len(self.replicates) * len(self.points))

    def finished(self, done: np.ndarray) -> slice | np.ndarray:
        """The rows that are finished once each point has `done` replicates."""
        counts = self._counts(done)
        if (most := int(counts.max())) == counts.min():
            return slice(most * len(counts))
        return np.flatnonzero(np.arange(most)[:, None] < counts)

    def is_begun(self, done: np.ndarray) -> bool:
        return bool(self._counts(done).any())

    def tiles(self, done: np.ndarray) -> Iterator[tuple[np.ndarray, range]]:
        """The finished members, as points that have the same replicates."""
        for points, (count,) in alike(self._counts(done)):
            if count:
                at = np.arange(self.points.start, self.points.stop)[points]
                yield at, self.replicates[:count]

    def positions(self, members: Members) -> range:
        """Where it begins and ends among a lot's positions, whatever the lot's span."""

        def position(number: int) -> int:
            replicate, point = divmod(number, self.total)
            before = bisect.bisect_left(members.points, point)
            return replicate * len(members.points) + before

        return range(position(self.members.start), position(self.members.stop))

    def _counts(self, done: np.ndarray) -> np.ndarray:
        counts = done[self.points.start : self.points.stop] - self.replicates.start
        return np.minimum(np.maximum(counts, 0), len(self.replicates))


class Layout:
    """Blocks of at most `most` members, on a grid of some shape.

    Attributes:
        chunk: A block's length along each axis that outputs have in front.
        rows: The rows in a block's file, of which those past the grid's edge are blank.
    """

    def __init__(self, shape: Sequence[int], replicated: bool, most: int):
        self.shape, self.replicated = tuple(shape), replicated
        self.points = math.prod(shape)
        sides: list[int] = []
        for size in reversed(shape):
            parts = -(-size // most)
            sides.insert(0, -(-size // parts))
            most = max(most // size, 1)
        self._sides = tuple(sides)
        self._counts = tuple(-(-size // side) for size, side in zip(shape, sides))
        self._depth = 1 << (most.bit_length() - 1) if replicated else 1
        self.chunk = self._axes(self._sides, self._depth)
        self.rows = math.prod(self.chunk)

    def lengths(self, replicates: int) -> tuple[int, ...]:
        """The front of an array's shape."""
        return self._axes(self.shape, replicates)

    def count(self, done: np.ndarray) -> int:
        """How many blocks the arrays have, with those that have no member yet."""
        return -(-int(done.max()) // self._depth) * math.prod(self._counts)

    def begun(self, done: np.ndarray) -> Iterator[Block]:
        """The blocks that have a finished member."""
        blocks = map(self.block, range(self.count(done)))
        return (block for block in blocks if block.is_begun(done))

    def block(self, number: int) -> Block:
        layer, rest = divmod(number, math.prod(self._counts))
        at = _digits(rest, self._counts)
        corner = [i * side for i, side in zip(at, self._sides)]
        first = _number(corner, self.shape)
        width = math.prod(map(min, self._sides, map(operator.sub, self.shape, corner)))
        replicates = range(layer * self._depth, (layer + 1) * self._depth)
        points = range(first, first + width)
        return Block(number, self._axes(at, layer), replicates, points, self.points)

    def block_of(self, member: int) -> Block:
        replicate, point = divmod(member, self.points)
        at = list(map(operator.floordiv, _digits(point, self.shape), self._sides))
        layers = replicate // self._depth * math.prod(self._counts)
        return self.block(layers + _number(at, self._counts))

    def first_block(self, members: Members) -> Block:
        point, replicate = members.first
        return self.block_of(replicate * self.points + point)

    def pieces(self, members: Members) -> Iterator[tuple[Block, slice]]:
        """The blocks that some members meet, and which of them lie in each."""
        start = 0
        while start < len(members):
            block = self.first_block(members[start:])
            stop = min(block.positions(members).stop - members.span.start, len(members))
            yield block, slice(start, stop)
            start = stop

    def interior(self, members: Members) -> range:
        """The positions of those whose blocks hold no other member of their lot."""
        if not members:
            return members.span
        start, stop = members.span.start, members.span.stop
        first, last = (
            self.first_block(x).positions(members) for x in (members, members[-1:])
        )
        start = start if first.start == start else min(first.stop, stop)
        return range(start, max(start, stop if last.stop == stop else last.start))

    def _axes(self, grid: Sequence[int], replicates: int) -> tuple[int, ...]:
        return (*grid, replicates) if self.replicated else tuple(grid)


def mark_done(done: np.ndarray, members: Members) -> None:
    """Raise each point's count to take in some members."""
    for tile in members.tiles():
        done[tile.points] = tile.replicates.stop


def _digits(number: int, sizes: Sequence[int]) -> list[int]:
    digits: list[int] = []
    for size in reversed(sizes):
        number, digit = divmod(number, size)
        digits.insert(0, digit)
    return digits


def _number(digits: Sequence[int], sizes: Sequence[int]) -> int:
    number = 0
    for digit, size in zip(digits, sizes):
        number = number * size + digit
    return number
