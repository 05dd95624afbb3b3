"""A chunk of finished members, and the two sides of a place that keeps them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import jax
import numpy as np

from .lazy import LazyRows
from .statistics import Statistics

# One output of every finished member. Only keys are held as a JAX array.
Rows: TypeAlias = np.ndarray | jax.Array | LazyRows


class Chunk(NamedTuple):
    """Consecutive members: the rows of each leaf, and which members failed."""

    start: int
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    failed: np.ndarray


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
        """The indices of the failed members, a few at a time."""
        ...
