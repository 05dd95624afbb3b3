"""Streaming statistics whose bits do not depend on how the members were cut up.

Members are the leaves of one fixed binary tree: a node of height ``h`` covers the
members ``[k * 2**h, (k + 1) * 2**h)``. A node holds a count, a sum and the sum of
squared deviations from its own mean, and is made from its two children by the update
of Chan, Golub and LeVeque. After ``m`` members, the state is one finished node for
each set bit of ``m``. Only elementwise IEEE operations are used, never NumPy's own
sums, whose order depends on the memory layout.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..serialise.leaves import LeafType, widened

# Values reduced at a time, so that the float64 temporaries stay in the cache.
_TILE = 2**18
# Below this many columns, NumPy is faster with its inner loop along the members.
_NARROW = 64


class Summary(NamedTuple):
    """The statistics of one leaf. Those that make no sense for it are None."""

    mean: np.ndarray | None = None
    var: np.ndarray | None = None
    stderr: np.ndarray | None = None
    min: np.ndarray | None = None
    max: np.ndarray | None = None


class _Nodes(NamedTuple):
    """Nodes along axis 0. A field of length one is the same for all of them."""

    size: np.ndarray
    total: np.ndarray
    squares: np.ndarray

    def every_other(self, first: int) -> "_Nodes":
        return _Nodes(*(x if len(x) == 1 else x[first::2] for x in self))


def _merge(left: _Nodes, right: _Nodes) -> _Nodes:
    size = left.size + right.size
    gap = right.total / np.maximum(right.size, 1)
    gap -= left.total / np.maximum(left.size, 1)
    # Weighting first keeps an empty side from turning a large gap into 0 * inf.
    squares = gap * (left.size * right.size / np.maximum(size, 1))
    squares *= gap
    squares += left.squares + right.squares
    return _Nodes(size, left.total + right.total, squares)


def _aligned_spans(start: int, stop: int, longest: int) -> Iterator[tuple[int, int]]:
    """Cut a range of members into whole subtrees: the first member and the length."""
    while start < stop:
        fits = 1 << (min(stop - start, longest).bit_length() - 1)
        length = min(fits, start & -start or fits)
        yield start, length
        start += length


class _Accumulator:
    """The unfinished tree and the extremes of one leaf."""

    def __init__(self, leaf: LeafType):
        self.leaf = leaf
        self.is_complex = jnp.issubdtype(leaf.dtype, jnp.complexfloating)
        self.columns = math.prod(leaf.shape) * (2 if self.is_complex else 1)
        self.stack: list[_Nodes] = []
        self.extremes = np.empty((0, self.columns), widened(leaf.dtype))

    def add(self, first: int, rows: np.ndarray, failed: np.ndarray) -> None:
        rows = np.ascontiguousarray(rows, widened(rows.dtype))
        # A complex value is two columns.
        rows = rows.view(np.real(rows).dtype).reshape(len(rows), self.columns)
        tile = max(_TILE // max(self.columns, 1), 1)
        for start, length in _aligned_spans(first, first + len(rows), tile):
            span = slice(start - first, start - first + length)
            node = self._subtree(rows[span], failed[span])
            # A right child completes its parent, whose left child is on the stack.
            while start & length:
                node = _merge(self.stack.pop(), node)
                length *= 2
            self.stack.append(node)

    def _subtree(self, rows: np.ndarray, failed: np.ndarray) -> _Nodes:
        order = "F" if self.columns < _NARROW else "C"
        rows = np.asarray(rows, order=order)
        nodes = _Nodes(np.ones((1, 1)), rows.astype(np.float64), np.zeros((1, 1)))
        if failed.any():
            nodes.total[failed] = 0
            nodes = nodes._replace(size=1.0 - failed[:, None])
            rows = np.asarray(rows[~failed], order=order)
        if len(rows) and not self.is_complex:
            seen = np.stack([*self.extremes, rows.min(0), rows.max(0)])
            self.extremes = np.stack([seen.min(0), seen.max(0)])
        while len(nodes.total) > 1:
            nodes = _merge(nodes.every_other(0), nodes.every_other(1))
        return nodes._replace(squares=np.broadcast_to(nodes.squares, nodes.total.shape))

    def summary(self, count: int) -> Summary:
        mean = var = low = high = np.full(self.columns, np.nan)
        if count:
            root = functools.reduce(lambda r, left: _merge(left, r), self.stack[::-1])
            mean = root.total[0] / count
            var = np.where(np.isfinite(mean), root.squares[0], np.nan) / (count - 1)
        if len(self.extremes):
            low, high = self.extremes
            # A constant's mean is that constant, whatever its sums rounded to.
            constant = (low == high) & np.isfinite(low) & (count > 1)
            mean, var = np.where(constant, low, mean), np.where(constant, 0.0, var)
            low, high = (_canonical(x).astype(self.leaf.dtype) for x in (low, high))
        mean, var = _canonical(mean), _canonical(var)
        if self.is_complex:
            mean, var = mean.view(np.complex128), var[::2] + var[1::2]
            low = high = None
        fields = mean, var, np.sqrt(var / max(count, 1)), low, high
        shape = self.leaf.shape
        return Summary(*(x if x is None else x.reshape(shape)[()] for x in fields))


def _canonical(x: np.ndarray) -> np.ndarray:
    """One NaN and one zero: which of each survives depends on the order of work."""
    return np.where(np.isnan(x), np.nan, x + 0) if x.dtype.kind == "f" else x


class Statistics:
    """Count, mean, variance and extremes of every leaf, over members given in order."""

    def __init__(self, leaves: Sequence[LeafType]):
        self.done = 0
        self.count = 0
        self._accumulators = {
            i: _Accumulator(leaf) for i, leaf in enumerate(leaves) if not leaf.is_key
        }

    def add(self, rows: Sequence[np.ndarray], failed: np.ndarray) -> None:
        """Take in the next members' rows of each leaf, but for those that failed."""
        with np.errstate(all="ignore"):
            for i, accumulator in self._accumulators.items():
                accumulator.add(self.done, rows[i], failed)
        self.done += len(failed)
        self.count += len(failed) - int(np.count_nonzero(failed))

    def summary(self, leaf: int) -> Summary:
        if leaf not in self._accumulators:
            return Summary()
        with np.errstate(all="ignore"):
            return self._accumulators[leaf].summary(self.count)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The whole state, under the names that the store's format gives it."""
        arrays = {"members": np.array([self.done, self.count], np.int64)}
        for i, accumulator in self._accumulators.items():
            arrays[f"{i}/extremes"] = accumulator.extremes
            for depth, node in enumerate(accumulator.stack):
                for field, value in node._asdict().items():
                    arrays[f"{i}/{depth}/{field}"] = value[0]
        return arrays

    @classmethod
    def from_arrays(
        cls, leaves: Sequence[LeafType], arrays: Mapping[str, np.ndarray]
    ) -> "Statistics":
        """The inverse of `to_arrays`."""
        self = cls(leaves)
        self.done, self.count = arrays["members"].tolist()
        for i, accumulator in self._accumulators.items():
            found, empty = arrays[f"{i}/extremes"], accumulator.extremes
            if (found.dtype, found.shape[1:]) != (empty.dtype, empty.shape[1:]):
                raise ValueError(f"These are no statistics of {accumulator.leaf}.")
            accumulator.extremes = found
            accumulator.stack = [
                _Nodes(*(arrays[f"{i}/{depth}/{f}"][None] for f in _Nodes._fields))
                for depth in range(self.done.bit_count())
            ]
        return self
