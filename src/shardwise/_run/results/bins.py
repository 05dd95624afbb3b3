"""A sparse histogram of one column, which is the same in whatever order it was made.

A bin holds the values that agree in all but their `shift` lowest bits, and `shift` is
the least that leaves at most `MOST_BINS` occupied. A float's bits are its code's. An
integer's are counted from its leading one, as a float's are, so that small integers
keep bins of their own beside a heavy tail. A bin knows its least and greatest value.
"""

from typing import NamedTuple

import numpy as np

from . import order
from .strata import ENDS, Sample

MOST_BINS = 2**12


class Bins(NamedTuple):
    """The occupied bins in order. `low` and `high` are codes."""

    shift: int
    low: np.ndarray
    high: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, codes: np.ndarray, dtype: np.dtype, shift: int) -> "Bins":
        """Of sorted codes, which are to join bins that have this `shift` already."""
        shift, starts = _cuts(codes, dtype, shift)
        stops = np.append(starts[1:], len(codes))
        return cls(shift, codes[starts], codes[stops - 1], stops - starts)

    def merged(self, other: "Bins", dtype: np.dtype) -> "Bins":
        low, high, count = map(np.concatenate, zip(self[1:], other[1:]))
        by_low = np.argsort(low, kind="stable")
        low, high, count = low[by_low], high[by_low], count[by_low]
        shift, starts = _cuts(low, dtype, max(self.shift, other.shift))
        high, count = np.maximum.reduceat(high, starts), np.add.reduceat(count, starts)
        return Bins(shift, low[starts], high, count)


def _cuts(codes: np.ndarray, dtype: np.dtype, shift: int) -> tuple[int, np.ndarray]:
    """The least shift from this one up that is enough, and where its bins start."""
    apart = codes[:-1] ^ codes[1:]
    if dtype.kind == "f":
        (ends,) = np.nonzero(apart > (1 << shift) - 1)
        apart = apart[ends]
    else:
        (ends,) = np.nonzero(apart)
        apart = _integers_apart(*(order.decode(codes[ends + i], dtype) for i in (0, 1)))
    if len(ends) >= MOST_BINS:
        shift = max(
            shift, int(np.partition(apart, -MOST_BINS)[-MOST_BINS]).bit_length()
        )
    return shift, np.append(0, ends[apart > (1 << shift) - 1] + 1)


def _integers_apart(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The bits in which `a < b` differ, with the longer one's leading bit on top."""
    x, y = (np.where(v < 0, ~v, v).astype(np.uint64) for v in (a, b))
    longer = x | y | 1
    # With no two ones side by side, the conversion cannot round up to a power of two.
    length = np.frexp((longer & ~(longer >> 1)).astype(np.float64))[1]
    apart = (x ^ y) << (64 - length).astype(np.uint64)
    return np.where((a < 0) == (b < 0), apart, np.iinfo(np.uint64).max)


class Distribution:
    """An estimate of a column's sorted values.

    The bins say exactly which one a rank is in. Within it, the values are taken to be
    spread as those of a weighted sample are, or evenly if the sample has none there.
    """

    def __init__(self, bins: Bins, sample: Sample, dtype: np.dtype):
        self._bins, self._sample, self._dtype = bins, sample, dtype
        self._before = np.append(0, np.cumsum(bins.counts))
        self._weight_before = np.append(0, np.cumsum(sample.weights))

    def at(self, ranks: np.ndarray) -> np.ndarray:
        """The codes of the values that have so many before them."""
        least, greatest = self._sample.least, self._sample.greatest
        from_end = ranks - (self._before[-1] - ENDS)
        return np.select(
            [ranks < ENDS, from_end >= 0],
            [least.take(ranks, mode="clip"), greatest.take(from_end, mode="clip")],
            np.clip(self._estimate(ranks), least[-1], greatest[0]),
        )

    def _estimate(self, ranks: np.ndarray) -> np.ndarray:
        codes = self._sample.codes
        i = np.searchsorted(self._before, ranks, "right") - 1
        low, high, count = (x[i] for x in self._bins[1:])
        place = ranks - self._before[i]
        step = np.rint((high - low) * (place / np.maximum(count - 1, 1)))
        found = low + np.minimum(step.astype(low.dtype), high - low)
        first = np.searchsorted(codes, low)
        stop = np.searchsorted(codes, high, "right")
        start, end = self._weight_before[first], self._weight_before[stop]
        weight = start + (place + 0.5) / count * (end - start)
        drawn = np.minimum(np.searchsorted(self._weight_before, weight), stop) - 1
        found[first < stop] = codes[np.maximum(drawn, first)[first < stop]]
        return np.select([place == 0, place == count - 1], [low, high], found)

    def histogram(self, edges: np.ndarray) -> np.ndarray:
        """The counts between edges, of which the last closes its bin."""
        common = np.result_type(self._dtype, edges.dtype)
        edges = edges.astype(common)

        def values(codes: np.ndarray) -> np.ndarray:
            return order.decode(codes, self._dtype).astype(common)

        highs, last = values(self._bins.high), len(edges) - 1
        i = np.searchsorted(highs, edges)
        i[last] = np.searchsorted(highs, edges[last], "right")
        # Bisect the ranks of the first bin that is not wholly before each edge.
        start, stop = self._before[i], self._before.take(i + 1, mode="clip")
        while len(live := np.flatnonzero(start < stop)):
            middle = (start[live] + stop[live]) // 2
            found = values(self.at(middle))
            is_before = np.where(
                live == last, found <= edges[last], found < edges[live]
            )
            start[live[is_before]] = middle[is_before] + 1
            stop[live[~is_before]] = middle[~is_before]
        return np.diff(start)
