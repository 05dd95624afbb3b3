"""What `quantiles=True` keeps: a sample of each point's members, and bins of them all.

The sample is the `SAMPLE` valid members whose scrambled replicate numbers are least, so
it depends on no order of work. While a point has no more, they are all there and it
needs no bins. All values are held as their codes.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardwise._machine import available_memory

from ..serialise.leaves import LeafType, widened
from . import order
from .bins import MOST_BINS, Bins, Distribution

SAMPLE = 2**14
# As many members again may wait to be binned, and sorting them takes two copies.
_WORKING_COPIES = 6
# Values decoded at a time.
_PIECE = 2**18


def most_bytes(leaves: Sequence[LeafType], members: int) -> int:
    """The size of one point's sketch at most."""
    rows, bins = min(members, SAMPLE), MOST_BINS * (members > SAMPLE)
    return 8 * rows + sum(
        math.prod(x.shape) * (8 * bins + (rows + 2 * bins) * widened(x.dtype).itemsize)
        for x in filter(order.has_order, leaves)
    )


def require_room(leaves: Sequence[LeafType], members: int, points: int) -> None:
    """Refuse a sketch that may outgrow memory, with so many members at each point."""
    size, limit = points * most_bytes(leaves, members), available_memory()
    if size * _WORKING_COPIES > limit:
        values = sum(math.prod(x.shape) for x in filter(order.has_order, leaves))
        where = f" at each of {points:,} points" if points > 1 else ""
        raise MemoryError(
            f"The outputs are too wide for quantiles=True: a sketch of {values:,} "
            f"values{where} takes up to {size / 2**30:,.1f} GiB, and this process has "
            f"room for one of {limit / _WORKING_COPIES / 2**30:,.1f} GiB. Make "
            "`member` return fewer values, or leave out `quantiles` and pass "
            "store=PATH: kept outputs give exact quantiles, however large they are."
        )


def _scrambled(replicates: np.ndarray) -> np.ndarray:
    """MurmurHash3's finaliser. It is one-to-one, so no two members tie."""
    x = replicates.astype(np.uint32)
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        x ^= x >> shift
        x *= np.uint32(factor)
    return x ^ (x >> 16)


class _Members(NamedTuple):
    """An id has the point, then the scrambled replicate. A leaf has a row for each."""

    ids: np.ndarray
    codes: list[np.ndarray]

    @classmethod
    def joined(cls, parts: Sequence["_Members"]) -> "_Members":
        ids, codes = zip(*parts)
        return cls(np.concatenate(ids), [np.concatenate(x) for x in zip(*codes)])

    def take(self, index: np.ndarray | slice) -> "_Members":
        return _Members(self.ids[index], [x[index] for x in self.codes])

    def least(self) -> "_Members":
        """The sample of one point's members, who are at least enough for one."""
        return self.take(np.argpartition(self.ids, SAMPLE - 1)[:SAMPLE])

    @property
    def points(self) -> np.ndarray:
        return (self.ids >> 32).astype(np.intp)


class _Binned(NamedTuple):
    """A point with more members than its sample. `bins[leaf][column]` counts all."""

    sample: _Members
    bins: list[list[Bins]]


class Sketch:
    """The sketches of every point and column, for some leaves that have an order."""

    def __init__(self, leaves: Sequence[LeafType]):
        self._dtypes = [widened(leaf.dtype) for leaf in leaves]
        self._columns = [math.prod(leaf.shape) for leaf in leaves]
        types = zip(self._columns, map(order.code_type, self._dtypes))
        none = [np.empty((0, columns), dtype) for columns, dtype in types]
        # The members that are in no bins: of points with few, and those that are new.
        self._loose = _Members(np.empty(0, np.uint64), none)
        self._new: list[_Members] = []
        self._new_count = 0
        self._binned: dict[int, _Binned] = {}

    def add(
        self,
        rows: Sequence[np.ndarray],
        failed: np.ndarray,
        first: int,
        points: np.ndarray,
    ) -> None:
        """Take in `rows[leaf][replicate, point]`, from replicate `first` on."""
        within = _scrambled(np.arange(first, first + len(failed)))
        members = _Members(
            (points[:, None].astype(np.uint64) << 32 | within).ravel(),
            [
                order.encode(x.swapaxes(0, 1).reshape(failed.size, columns))
                for x, columns in zip(rows, self._columns)
            ],
        )
        self._take_in(members.take(~failed.T.ravel()) if failed.any() else members)

    def merge(self, other: "Sketch") -> None:
        for point, binned in other._binned.items():
            self._join(point, binned)
        for members in (other._loose, *other._new):
            self._take_in(members)

    def binned(self) -> list[int]:
        """The points that have more valid members than their sample."""
        self._settle()
        return sorted(self._binned)

    def loose(self, leaf: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The point and the values of each member of the other points, in pieces."""
        self._settle()
        step = max(_PIECE // max(self._columns[leaf], 1), 1)
        for start in range(0, len(self._loose.ids), step):
            piece = self._loose.take(slice(start, start + step))
            yield piece.points, order.decode(piece.codes[leaf], self._dtypes[leaf])

    def distribution(self, leaf: int, point: int, column: int) -> Distribution:
        """Of a point that is `binned`."""
        sample, bins = self._binned[point]
        parts = bins[leaf][column], sample.codes[leaf][:, column]
        return Distribution(*parts, self._dtypes[leaf])

    def _take_in(self, members: _Members) -> None:
        self._new.append(members)
        self._new_count += len(members.ids)
        # Settling takes time for all that is held, so it waits for as much again.
        held = len(self._loose.ids) + SAMPLE * len(self._binned)
        if self._new_count >= max(held, SAMPLE):
            self._settle()

    def _settle(self) -> None:
        if not self._new:
            return
        members = _Members.joined([self._loose, *self._new])
        points = members.points
        counts = np.bincount(points, minlength=max(self._binned, default=0) + 1)
        is_binned = counts > SAMPLE
        is_binned[list(self._binned)] = True
        if len(due := np.flatnonzero(is_binned & (counts > 0))):
            if len(counts) > 1:
                members = members.take(np.argsort(points, kind="stable"))
            stops = np.cumsum(counts)
            for point in due.tolist():
                span = slice(stops[point] - counts[point], stops[point])
                self._bin(point, members.take(span))
            members = members.take(np.repeat(~is_binned, counts))
        self._loose, self._new, self._new_count = members, [], 0

    def _bin(self, point: int, members: _Members) -> None:
        known, bins = self._binned.get(point), []
        for leaf, (codes, dtype) in enumerate(zip(members.codes, self._dtypes)):
            order.sort(columns := codes.T.copy())
            shifts = (
                (x.shift for x in known.bins[leaf]) if known else itertools.repeat(0)
            )
            bins.append([Bins.of(x, dtype, shift) for x, shift in zip(columns, shifts)])
        if known:
            members = members.take(members.ids < known.sample.ids.max())
        self._join(point, _Binned(members if known else members.least(), bins))

    def _join(self, point: int, new: _Binned) -> None:
        if known := self._binned.get(point):
            bins = [
                [a.merged(b, dtype) for a, b in zip(ours, theirs)]
                for ours, theirs, dtype in zip(known.bins, new.bins, self._dtypes)
            ]
            new = _Binned(_Members.joined([known.sample, new.sample]).least(), bins)
        self._binned[point] = new

    def to_arrays(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """The whole state in one order, given a name for each leaf."""
        points = self.binned()
        binned = [self._binned[point] for point in points]
        members = _Members.joined([self._loose, *(x.sample for x in binned)])
        members = members.take(np.argsort(members.ids))
        arrays = {"ids": members.ids, "binned": np.array(points, np.int64)}
        for leaf, (name, codes) in enumerate(zip(names, members.codes)):
            bins = [column for x in binned for column in x.bins[leaf]]
            none = np.empty(0, codes.dtype)
            arrays |= {
                f"{name}/sample": codes,
                f"{name}/shift": np.array([x.shift for x in bins], np.int64),
                f"{name}/bins": np.array([len(x.low) for x in bins], np.int64),
                f"{name}/low": np.concatenate([none, *(x.low for x in bins)]),
                f"{name}/high": np.concatenate([none, *(x.high for x in bins)]),
                f"{name}/count": np.concatenate(
                    [np.empty(0, np.int64), *(x.count for x in bins)]
                ),
            }
        return arrays

    def restore(self, names: Sequence[str], arrays: Mapping[str, np.ndarray]) -> None:
        """The inverse of `to_arrays`, on an empty sketch."""
        members = _Members(arrays["ids"], [arrays[f"{x}/sample"] for x in names])
        for found, none in zip(members.codes, self._loose.codes):
            shape = (len(members.ids), none.shape[1])
            if (found.dtype, found.shape) != (none.dtype, shape):
                raise ValueError("This is no sketch of these outputs.")

        def bins_of(name: str) -> Iterator[Bins]:
            stops = np.cumsum(arrays[f"{name}/bins"])
            parts = (np.split(arrays[f"{name}/{x}"], stops) for x in Bins._fields[1:])
            return map(Bins, arrays[f"{name}/shift"].tolist(), *parts)

        bins, points, binned = (
            list(map(bins_of, names)),
            members.points,
            arrays["binned"],
        )
        for point, start in zip(binned.tolist(), np.searchsorted(points, binned)):
            columns = map(list, map(itertools.islice, bins, self._columns))
            sample = members.take(np.arange(start, start + SAMPLE))
            self._binned[point] = _Binned(sample, list(columns))
        self._loose = members.take(~np.isin(points, binned))
