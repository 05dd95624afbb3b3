"""Reading the kept outputs of members that have run, a bounded piece at a time."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..grid import Grid
from ..members import Members
from ..serialise.leaves import LeafType
from .lazy import LazyRows
from .records import Rows

# A piece has a power of two of members, so that a run's blocks are each read once.
_PIECE_BYTES = 2**22
# What the indices of one member take.
_INDEX_BYTES = 32


class Kept(NamedTuple):
    """The members of a result that has their outputs.

    Attributes:
        done: How many members each point has run.
        failures: Gives the numbers of those that failed, rising, a few at a time.
    """

    grid: Grid
    done: np.ndarray
    failures: Callable[[], Iterator[np.ndarray]]

    def numbers(self, leaf: LeafType) -> Iterator[np.ndarray]:
        """The number of every member, rising, in pieces that suit a leaf."""
        fits = max(_PIECE_BYTES // (leaf.nbytes + _INDEX_BYTES), 1)
        step = 1 << (fits.bit_length() - 1)
        for start, stop in itertools.pairwise(np.union1d(0, self.done).tolist()):
            points = np.flatnonzero(self.done >= stop)
            members = Members.of(points, range(start, stop), len(self.done))
            for at in range(0, len(members), step):
                yield members[at : at + step].numbers()

    def take(self, rows: Rows, numbers: np.ndarray) -> np.ndarray:
        """The values of some members, whose numbers rise, flattened to a row each."""
        if isinstance(rows, LazyRows):
            values = rows.of_members(numbers)
        else:
            values = np.asarray(rows)[self.grid.index(numbers)]
        return values.reshape(len(numbers), math.prod(values.shape[1:]))

    def valid(
        self, rows: Rows, leaf: LeafType
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The points and the values of the members that did not fail."""
        failures, held = self.failures(), np.empty(0, np.int64)
        for numbers in self.numbers(leaf):
            parts, last = [held], numbers[-1]
            while not (len(parts[-1]) and parts[-1][-1] >= last):
                if (more := next(failures, None)) is None:
                    break
                parts.append(more)
            held = np.concatenate(parts)
            failed, held = np.split(held, [np.searchsorted(held, last, "right")])
            if len(failed):
                at = np.searchsorted(numbers, failed)
                assert np.array_equal(numbers[at], failed), "Failures must rise."
                numbers = np.delete(numbers, at)
            if len(numbers):
                yield numbers % len(self.done), self.take(rows, numbers)
