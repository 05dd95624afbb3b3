"""What `quantiles=True` keeps of each point: a state that merges exactly.

While a point has at most `EXACT` valid members, that is all their values. Beyond, it is
`bins` that count them all, and `strata` that sample them. Values are held as codes.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from shardwise._machine import available_memory

from ..serialise.leaves import LeafType, widened
from . import order, strata
from .bins import MOST_BINS, Bins, Distribution
from .strata import Stratum

EXACT = 2**14
# As many members again may wait to be binned, and sorting them takes two copies.
_WORKING_COPIES = 6
# Values decoded at a time.
_PIECE = 2**18


def most_bytes(leaves: Sequence[LeafType], members: int) -> int:
    """The size of one point's sketch at most."""
    rows, bins = strata.most_kept(members), MOST_BINS * (members > EXACT)
    ids = 8 * min(members, EXACT)
    return ids + sum(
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

    @property
    def points(self) -> np.ndarray:
        return (self.ids >> 32).astype(np.intp)


class _Binned(NamedTuple):
    """One leaf at a point with many members: each column's bins, and the strata."""

    bins: list[Bins]
    strata: list[Stratum]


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
        self._binned: dict[int, list[_Binned]] = {}

    def add(
        self,
        rows: Sequence[np.ndarray],
        failed: np.ndarray,
        first: int,
        points: np.ndarray,
    ) -> None:
        """Take in `rows[leaf][replicate, point]`, from replicate `first` on."""
        within = strata.scrambled(np.arange(first, first + len(failed)))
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
        """The points that have more than `EXACT` valid members."""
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
        binned = self._binned[point][leaf]
        sample = strata.sample(binned.strata, column)
        return Distribution(binned.bins[column], sample, self._dtypes[leaf])

    def _take_in(self, members: _Members) -> None:
        self._new.append(members)
        self._new_count += len(members.ids)
        # Settling takes time for all that is held, so it waits for as much again.
        held = len(self._loose.ids) + EXACT * len(self._binned)
        if self._new_count >= max(held, EXACT):
            self._settle()

    def _settle(self) -> None:
        if not self._new:
            return
        members = _Members.joined([self._loose, *self._new])
        points = members.points
        counts = np.bincount(points, minlength=max(self._binned, default=0) + 1)
        is_binned = counts > EXACT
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
        known, new = self._binned.get(point), []
        places = strata.split(members.ids.astype(np.uint32))
        for leaf, (codes, dtype) in enumerate(zip(members.codes, self._dtypes)):
            columns = codes.T.copy()
            sampled = [Stratum.of(len(at), columns.take(at, axis=1)) for at in places]
            order.sort(columns)
            shifts = (
                [x.shift for x in known[leaf].bins] if known else [0] * len(columns)
            )
            bins = [Bins.of(x, dtype, shift) for x, shift in zip(columns, shifts)]
            new.append(_Binned(bins, sampled))
        self._join(point, new)

    def _join(self, point: int, new: list[_Binned]) -> None:
        if point in self._binned:
            new = [
                _Binned(
                    [a.merged(b, dtype) for a, b in zip(ours.bins, theirs.bins)],
                    list(map(Stratum.merged, ours.strata, theirs.strata)),
                )
                for ours, theirs, dtype in zip(self._binned[point], new, self._dtypes)
            ]
        self._binned[point] = new

    def to_arrays(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """The whole state in one order, given a name for each leaf."""
        points = self.binned()
        loose = self._loose.take(np.argsort(self._loose.ids))
        arrays = {"ids": loose.ids, "binned": np.array(points, np.int64)}
        for leaf, (name, codes) in enumerate(zip(names, loose.codes)):
            binned = [self._binned[point][leaf] for point in points]
            bins = [column for x in binned for column in x.bins]
            sampled = [stratum for x in binned for stratum in x.strata]
            none, zero = np.empty(0, codes.dtype), np.empty(0, np.int64)
            found = {
                "values": codes,
                "shift": np.array([x.shift for x in bins], np.int64),
                "bins": np.array([len(x.low) for x in bins], np.int64),
                "low": np.concatenate([none, *(x.low for x in bins)]),
                "high": np.concatenate([none, *(x.high for x in bins)]),
                "count": np.concatenate([zero, *(x.counts for x in bins)]),
                "strata": np.array([x.size for x in sampled], np.int64),
                "sample": np.concatenate([codes[:0].T, *(x.codes for x in sampled)], 1),
            }
            arrays |= {f"{name}/{part}": x for part, x in found.items()}
        return arrays

    def restore(self, names: Sequence[str], arrays: Mapping[str, np.ndarray]) -> None:
        """The inverse of `to_arrays`, on an empty sketch."""
        loose = _Members(arrays["ids"], [arrays[f"{x}/values"] for x in names])
        for found, none in zip(loose.codes, self._loose.codes):
            shape = (len(loose.ids), none.shape[1])
            if (found.dtype, found.shape) != (none.dtype, shape):
                raise ValueError("This is no sketch of these outputs.")
        self._loose = loose
        self._binned = {point: [] for point in arrays["binned"].tolist()}
        fields = "low", "high", "count"
        for name, columns in zip(names, self._columns):
            stops = np.cumsum(arrays[f"{name}/bins"])
            parts = (np.split(arrays[f"{name}/{x}"], stops) for x in fields)
            bins = map(Bins, arrays[f"{name}/shift"].tolist(), *parts)
            sizes = arrays[f"{name}/strata"].tolist()
            stops = np.cumsum(list(map(Stratum.kept, sizes)), dtype=np.int64)
            sampled = map(Stratum, sizes, np.split(arrays[f"{name}/sample"], stops, 1))
            for leaves in self._binned.values():
                own = list(islice(bins, columns)), list(islice(sampled, strata.STRATA))
                leaves.append(_Binned(*own))
