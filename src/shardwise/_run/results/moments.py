"""Sums and extremes whose bits do not depend on how the members were cut up.

Each point's replicates are the leaves of one fixed binary tree: a node of height ``h``
covers the replicates ``[k * 2**h, (k + 1) * 2**h)``. A node holds a count, a sum, the
sum of squared deviations from its own mean, and the extremes. It is made from its two
children by the update of Chan, Golub and LeVeque, as soon as both are there. So any set
of members has one state, and a point's first ``m`` leave a node for each set bit of
``m``. Only elementwise IEEE operations are used, never NumPy's own sums, whose order
depends on the memory layout.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from ..serialise.leaves import LeafType, widened

# Values reduced at a time, so that the float64 temporaries stay in the cache.
_TILE = 2**18
# Wide rows are cut into columns, so that a tile has at least this many replicates.
_TILE_ROWS = 2**8
# Below this many columns, NumPy is faster with its inner loop along the members.
_NARROW = 64

# A node's height, and which of that height it is.
Place: TypeAlias = tuple[int, int]


class Moments(NamedTuple):
    """Of one leaf, with a row for each node. Complex values have no extremes."""

    total: np.ndarray
    squares: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def empty(cls, leaf: LeafType, nodes: int) -> "Moments":
        """Of nodes that have no valid member. A complex value is two columns."""
        values, dtype = math.prod(leaf.shape), widened(leaf.dtype)
        columns, ordered = (2 * values, 0) if is_complex(leaf) else (values, values)
        sums = (np.zeros((nodes, columns)) for _ in range(2))
        return cls(*sums, *(np.full((nodes, ordered), x, dtype) for x in _unmet(dtype)))


class Nodes(NamedTuple):
    """The nodes at one place in the trees of some points, which rise."""

    points: np.ndarray
    size: np.ndarray
    leaves: list[Moments]

    def combined(self, f: Callable[..., np.ndarray], *others: "Nodes") -> "Nodes":
        """Apply `f` to each array, and the same array of the others."""
        points, sizes, leaves = zip(self, *others)
        moments = [Moments(*map(f, *x)) for x in zip(*leaves)]
        return Nodes(f(*points), f(*sizes), moments)

    def take(self, index: np.ndarray | slice) -> "Nodes":
        return self.combined(lambda x: x[index])

    def followed_by(self, *others: "Nodes") -> "Nodes":
        return (
            self.combined(lambda *xs: np.concatenate(xs), *others) if others else self
        )

    @property
    def at(self) -> np.ndarray | slice:
        """The points, as a slice if they make one, since that is much quicker."""
        first, last = int(self.points[0]), int(self.points[-1])
        is_range = last - first + 1 == len(self.points)
        return slice(first, last + 1) if is_range else self.points


class _Sums(NamedTuple):
    """Nodes along axis 0. A field of length one is the same for all of them."""

    size: np.ndarray
    total: np.ndarray
    squares: np.ndarray

    def every_other(self, first: int) -> "_Sums":
        return _Sums(*(x if len(x) == 1 else x[first::2] for x in self))


def is_complex(leaf: LeafType) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.complexfloating)


def canonical(x: np.ndarray) -> np.ndarray:
    """One NaN and one zero: which of each survives depends on the order of work."""
    return np.where(np.isnan(x), np.nan, x + 0) if x.dtype.kind == "f" else x


def _unmet(dtype: np.dtype) -> tuple[float, float]:
    """The minimum and the maximum of no values."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).max, np.iinfo(dtype).min
    return (True, False) if dtype.kind == "b" else (math.inf, -math.inf)


def _add(left: _Sums, right: _Sums) -> _Sums:
    size = left.size + right.size
    gap = right.total / np.maximum(right.size, 1)
    gap -= left.total / np.maximum(left.size, 1)
    # Weighting first keeps an empty side from turning a large gap into 0 * inf.
    squares = gap * (left.size * right.size / np.maximum(size, 1))
    squares *= gap
    squares += left.squares + right.squares
    return _Sums(size, left.total + right.total, squares)


def _joined(left: Nodes, right: Nodes) -> Nodes:
    def join(a: Moments, b: Moments) -> Moments:
        _, total, squares = _add(
            _Sums(left.size[:, None], a.total, a.squares),
            _Sums(right.size[:, None], b.total, b.squares),
        )
        low, high = np.minimum(a.low, b.low), np.maximum(a.high, b.high)
        return Moments(total, squares, low, high)

    with np.errstate(all="ignore"):
        leaves = list(map(join, left.leaves, right.leaves))
    return Nodes(left.points, left.size + right.size, leaves)


def _aligned_spans(start: int, stop: int, longest: int) -> Iterator[tuple[int, int]]:
    """Cut a range of members into whole subtrees: the first member and the length."""
    while start < stop:
        fits = 1 << (min(stop - start, longest).bit_length() - 1)
        length = min(fits, start & -start or fits)
        yield start, length
        start += length


def _subtrees(leaf: LeafType, rows: np.ndarray, failed: np.ndarray) -> Moments:
    """A node for each point of `rows[replicate, point]`, made a tile at a time."""
    (length, points), none = failed.shape, Moments.empty(leaf, 0)
    found = Moments(*(np.empty((points, x.shape[1]), x.dtype) for x in none))
    columns = found.total.shape[1]
    rows = rows.reshape(length, points, math.prod(leaf.shape))
    if is_complex(leaf):
        rows = np.ascontiguousarray(rows).view(np.real(rows).dtype)
    across = max(_TILE // length, 1)
    down = max(across // max(columns, 1), 1)
    for i, j in itertools.product(range(0, points, down), range(0, columns, across)):
        at = slice(i, i + down), slice(j, j + across)
        tile, absent = rows[:, *at], failed[:, at[0], None]
        order = "F" if tile[0].size < _NARROW else "C"
        tile = least = most = np.asarray(tile, widened(tile.dtype), order=order)
        sums = _Sums(np.ones((1, 1, 1)), tile.astype(np.float64), np.zeros((1, 1, 1)))
        if absent.any():
            np.copyto(sums.total, 0, where=absent)
            sums = sums._replace(size=np.asarray(1.0 - absent, order=order))
            least, most = tile.copy(order), tile.copy(order)
            for values, unmet in zip((least, most), _unmet(tile.dtype)):
                np.copyto(values, unmet, where=absent)
        if not is_complex(leaf):
            found.low[at], found.high[at] = least.min(0), most.max(0)
        while len(sums.total) > 1:
            sums = _add(sums.every_other(0), sums.every_other(1))
        found.total[at], found.squares[at] = sums.total[0], sums.squares[0]
    return found


class Forest:
    """The unfinished trees of every point, for some leaves that hold numbers."""

    def __init__(self, leaves: Sequence[LeafType]):
        self._leaves = leaves
        # Each place's nodes, in pieces that are put together only when needed.
        self._places: dict[Place, list[Nodes]] = {}

    def add(
        self,
        rows: Sequence[np.ndarray],
        failed: np.ndarray,
        first: int,
        points: np.ndarray,
    ) -> None:
        """Take in `rows[leaf][replicate, point]`, from replicate `first` on."""
        widest = max([1, *(math.prod(leaf.shape) for leaf in self._leaves)])
        longest = max(_TILE // (widest * len(points)), _TILE_ROWS)
        for start, length in _aligned_spans(first, first + len(failed), longest):
            span = slice(start - first, start - first + length)
            with np.errstate(all="ignore"):
                leaves = [
                    _subtrees(leaf, x[span], failed[span])
                    for leaf, x in zip(self._leaves, rows)
                ]
            size = length - failed[span].sum(0, dtype=np.float64)
            place = length.bit_length() - 1, start // length
            self.graft(place, Nodes(points, size, leaves))

    def graft(self, place: Place, nodes: Nodes) -> None:
        """Take in nodes of other members, and join those that have a sibling."""
        height, k = place
        while (height, k ^ 1) in self._places:
            siblings = self._whole((height, k ^ 1))
            ours, theirs = _shared(nodes.points, siblings.points)
            pair = nodes.take(ours), siblings.take(theirs)
            if not len(pair[0].points):
                break
            del self._places[height, k ^ 1]
            self._keep((height, k), *_without(nodes, ours))
            self._keep((height, k ^ 1), *_without(siblings, theirs))
            nodes = _joined(pair[k & 1], pair[1 - (k & 1)])
            height, k = height + 1, k >> 1
        self._keep((height, k), nodes)

    def places(self) -> dict[Place, Nodes]:
        """The nodes whose siblings are missing, in order of place."""
        return {place: self._whole(place) for place in sorted(self._places)}

    def counts(self, points: int) -> tuple[np.ndarray, np.ndarray]:
        """How many members each point has, and how many of those are valid."""
        done, count = np.zeros((2, points), np.int64)
        for (height, _), nodes in self.places().items():
            done[nodes.at] += 1 << height
            count[nodes.at] += nodes.size.astype(np.int64)
        return done, count

    def roots(self, leaf: int, points: int) -> tuple[np.ndarray, Moments]:
        """Each point's count and moments: its nodes are joined from the lowest up."""
        found = Moments.empty(self._leaves[leaf], points)
        root = Nodes(np.arange(points), np.zeros(points), [found])
        for nodes in self.places().values():
            nodes = nodes._replace(leaves=[nodes.leaves[leaf]])
            if root.size[nodes.at].any():
                nodes = _joined(nodes, root.take(nodes.at))
            root.combined(functools.partial(_put, nodes.at), nodes)
        return root.size, found

    def _keep(self, place: Place, *pieces: Nodes) -> None:
        for nodes in pieces:
            if len(nodes.points):
                self._places.setdefault(place, []).append(nodes)

    def _whole(self, place: Place) -> Nodes:
        nodes, *others = self._places[place]
        if others:
            nodes = nodes.followed_by(*others)
            if not (nodes.points[:-1] < nodes.points[1:]).all():
                nodes = nodes.take(np.argsort(nodes.points, kind="stable"))
                if not np.diff(nodes.points).all():
                    raise ValueError("A member was given to the statistics twice.")
            self._places[place] = [nodes]
        return nodes


def _put(index: np.ndarray | slice, into: np.ndarray, rows: np.ndarray) -> np.ndarray:
    into[index] = rows
    return into


def _shared(a: np.ndarray, b: np.ndarray) -> Sequence[np.ndarray | slice]:
    """Where the points that two rising lists share are in each."""
    ends = max(a[0], b[0]), min(a[-1], b[-1]) + 1
    ours, theirs = (slice(*np.searchsorted(x, ends).tolist()) for x in (a, b))
    if np.array_equal(a[ours], b[theirs]):
        return ours, theirs
    return np.intersect1d(a, b, assume_unique=True, return_indices=True)[1:]


def _without(nodes: Nodes, index: np.ndarray | slice) -> list[Nodes]:
    if isinstance(index, slice):
        return [nodes.take(np.s_[: index.start]), nodes.take(np.s_[index.stop :])]
    return [nodes.combined(lambda x: np.delete(x, index, axis=0))]
