"""What a call asks for, and so which members are still to run.

That follows from the statistics alone, which have the same bits on any layout. So a
point stops at the same count however its members were cut up or interrupted.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ..members import Members, alike
from .statistics import Statistics, Summary

# Fewer members than this say too little about their own spread.
_FIRST_COUNT = 64


def next_count(done: int) -> int:
    """The series of counts at which a point may stop: four to each doubling."""
    return last_count(done) + _step(done)


def last_count(done: int) -> int:
    """The greatest count of the series that is at most `done`, or else 0."""
    return done - done % _step(done)


def _step(done: int) -> int:
    return max(_FIRST_COUNT, (1 << done.bit_length()) // 8)


@dataclasses.dataclass(frozen=True, eq=False)
class Goal:
    """`n` members at each point, or fewer where every `stderr` is within tolerance.

    Attributes:
        n: The most members of a point.
        tolerances: For each output leaf, None or an array that broadcasts to it.
    """

    n: int
    tolerances: Sequence[np.ndarray | None] | None = None

    @property
    def least(self) -> int:
        """How many members every point is sure to get."""
        return self.n if self.tolerances is None else min(self.n, _FIRST_COUNT)

    @property
    def watched(self) -> dict[int, np.ndarray]:
        """The tolerance of each leaf that has one."""
        return {i: x for i, x in enumerate(self.tolerances or ()) if x is not None}

    def to_json(self) -> list[object] | None:
        """The tolerances."""
        if self.tolerances is None:
            return None
        return [x if x is None else x.tolist() for x in self.tolerances]

    @classmethod
    def from_json(cls, n: int, tolerances: Sequence[object] | None) -> "Goal":
        if tolerances is None:
            return cls(n)
        return cls(n, [x if x is None else np.array(x) for x in tolerances])

    def next(self, statistics: Statistics) -> Members | None:
        """The members to run before asking again. None if the goal is reached."""
        if statistics.done == self.n * math.prod(statistics.grid):
            return None
        done = statistics.done_each().ravel()
        live = done < self.n
        if self.tolerances is not None:
            converged = self.converged(statistics)
            for points, (count,) in alike(done):
                if count and last_count(count) == count:
                    live[points] &= ~converged[points]
        if not live.any():
            return None
        # The points that are furthest behind go on until they meet others.
        start = int(done.min(where=live, initial=self.n))
        stop = int(done.min(where=live & (done > start), initial=self.n))
        if self.tolerances is not None:
            stop = min(stop, next_count(start))
        live &= done == start
        points = range(len(done)) if live.all() else np.flatnonzero(live)
        return Members.of(points, range(start, stop), len(done))

    def converged(self, statistics: Statistics) -> np.ndarray:
        """Whether each point is within every tolerance."""
        met = np.ones(statistics.grid, bool).ravel()
        for _, _, within in self.verdicts(statistics):
            met &= within.reshape(len(met), within.size // len(met)).all(axis=1)
        return met

    def forecast(self, statistics: Statistics) -> float:
        """About how many members the slowest point needs, erring on the low side.

        Each value's furthest member is left out, as it may be a rare event.
        """
        needed, grid = 0.0, statistics.grid
        for i, tolerance in self.watched.items():
            mean, var, _, low, high = statistics.summary(i)
            if mean is None or var is None or low is None or high is None:
                continue
            spare = (1,) * (mean.ndim - len(grid))
            count = statistics.count_each().reshape(grid + spare)
            with np.errstate(all="ignore"):
                furthest = np.maximum(high.astype(float) - mean, mean - low)
                rest = var - furthest**2 * count / (count - 1) ** 2
                # Rounding leaves a little where that member was all the spread.
                each = (rest - 1e-9 * var) / tolerance**2
            needed = np.max(each, initial=needed, where=~np.isnan(each))
        return float(needed)

    def verdicts(
        self, statistics: Statistics
    ) -> Iterator[tuple[int, Summary, np.ndarray]]:
        """Each leaf that matters, its statistics, and which of its values will do."""
        for i, tolerance in self.watched.items():
            summary = statistics.summary(i)
            is_precise = np.asarray(summary.stderr) <= tolerance
            yield i, summary, np.asarray(_has_varied(summary) & is_precise)


def _has_varied(summary: Summary) -> np.ndarray:
    if summary.min is None or summary.max is None:
        # Complex values have no extremes, and a constant's sums may round.
        mean, var = np.asarray(summary.mean), np.asarray(summary.var)
        return np.sqrt(var) > 4 * np.finfo(float).eps * abs(mean)
    return np.asarray(summary.min != summary.max)
