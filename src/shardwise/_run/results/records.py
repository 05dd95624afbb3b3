"""A chunk of finished members, and the two sides of a place that keeps them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import jax
import numpy as np

from ..members import Members
from .lazy import LazyRows
from .statistics import Statistics

# One output of every member, along the grid's axes. Only keys are held as a JAX array.
Rows: TypeAlias = np.ndarray | jax.Array | LazyRows


class Chunk(NamedTuple):
    """Some members: the rows of each leaf, and which members failed."""

    members: Members
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    failed: np.ndarray

    @property
    def start(self) -> int:
        """The number of the first member."""
        point, replicate = self.members.first
        return replicate * self.members.total + point

    def add_to(self, statistics: Statistics) -> None:
        for tile in self.members.tiles():
            rows, first = list(map(tile.of, self.outputs)), tile.replicates.start
            statistics.add_block(rows, tile.of(self.failed), first, tile.points)


class Sink(Protocol):
    """What takes in chunks, in order: a record in memory, or a store's writer."""

    @property
    def statistics(self) -> Statistics: ...

    def append(self, chunk: Chunk) -> None: ...


class Record(Protocol):
    """What a result reads: a record in memory, or a store."""

    statistics: Statistics

    def outputs(self) -> Sequence[Rows] | None: ...

    def failures(self) -> Iterator[np.ndarray]:
        """The numbers of the failed members, a few at a time."""
        ...
