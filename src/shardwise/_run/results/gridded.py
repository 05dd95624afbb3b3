"""One output of a sweep: stored rows along the grid, and those that never ran."""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ..grid import Grid
from ..serialise.leaves import LeafType, blank
from .lazy import LazyRows, as_part, axes_taken
from .records import Rows

# Members are read about this many bytes at a time, beside the array that they fill.
_SLAB_BYTES = 2**24
# Indices along one axis, which rise.
_Places: TypeAlias = range | np.ndarray


def have_run(grid: Grid, done: np.ndarray) -> np.ndarray:
    """Which members have run, along the grid's axes, given how many at each point."""
    replicates = int(done.max()) if grid.replicated else 1
    return (np.arange(replicates) < done[:, None]).reshape(grid.axes(replicates))


def needs_mask(leaf: LeafType, grid: Grid, done: np.ndarray) -> bool:
    """Whether some members have not run, and the type has no NaN to say so."""
    has_nan = jnp.issubdtype(leaf.dtype, jnp.inexact)
    return not (has_nan or leaf.is_key) and has_gaps(grid, done)


def has_gaps(grid: Grid, done: np.ndarray) -> bool:
    """Whether kept outputs have rows for members that have not run."""
    return bool(done.min() < (done.max() if grid.replicated else 1))


def masked(rows: Rows, leaf: LeafType, grid: Grid, done: np.ndarray) -> Rows:
    """Rows as the user gets them. Stored ones are masked as they are read."""
    if isinstance(rows, np.ndarray) and needs_mask(leaf, grid, done):
        return _masked(rows, have_run(grid, done))
    return rows


def _masked(rows: np.ndarray, ran: np.ndarray) -> np.ma.MaskedArray:
    mask = ~ran.reshape(ran.shape + (1,) * (rows.ndim - ran.ndim))
    return np.ma.MaskedArray(rows, np.broadcast_to(mask, rows.shape).copy())


class GridRows(LazyRows):
    """One output of a sweep, on disk, with the shape `(*grid, replicates, ...)`.

    Index it as you would a NumPy array, to read only the blocks that hold those
    members. `x[:]`, `numpy.asarray(x)` and operators read it all.
    """

    def __init__(
        self,
        leaf: LeafType,
        grid: Grid,
        done: np.ndarray,
        take: Callable[[np.ndarray], np.ndarray],
    ):
        """`take` gives the rows of finished members, whose numbers are in order."""
        self._leaf, self._grid, self._done, self._fetch = leaf, grid, done, take
        self._axes = grid.axes(int(done.max()))
        self.shape = (*self._axes, *leaf.shape)

    def __iter__(self) -> Iterator[np.ndarray | jax.Array]:
        step = max(
            _SLAB_BYTES // max(self.size // len(self) * self.dtype.itemsize, 1), 1
        )
        for start in range(0, len(self), step):
            yield from self[start : start + step]

    def __getitem__(self, index: object) -> Any:
        if not needs_mask(self._leaf, self._grid, self._done):
            return super().__getitem__(index)
        rows, ran, rest = self._gather(index if isinstance(index, tuple) else (index,))
        return _masked(rows, ran)[rest]

    def data(self, index: tuple[object, ...]) -> np.ndarray:
        """Index the stored data, in which keys have their axes of words."""
        rows, _, rest = self._gather(index)
        return rows[rest]

    def of_members(self, members: np.ndarray) -> np.ndarray:
        return self._fetch(members)

    def _gather(self, index: tuple[object, ...]) -> tuple[np.ndarray, np.ndarray, Any]:
        """The least box of members that holds an index, and the index within it."""
        shape = (*self._axes, *self._leaf.data_shape)
        parts = list(map(as_part, index))
        spare = len(shape) - sum(map(axes_taken, parts))
        if spare < 0:
            raise IndexError(f"Too many indices for an array of shape {self.shape}.")
        chosen: list[_Places] = [range(size) for size in self._axes]
        rest, axis = [], 0
        for part in parts:
            taken = spare if part is Ellipsis else axes_taken(part)
            pieces = [part]
            if isinstance(part, np.ndarray) and part.dtype == bool and taken:
                if part.size and part.shape != shape[axis : axis + taken]:
                    raise IndexError(
                        f"A mask of shape {part.shape} does not fit {self.shape}."
                    )
                pieces = list(part.nonzero())
            for at, piece in enumerate(pieces, axis):
                if taken and at < len(chosen) and isinstance(piece, slice | np.ndarray):
                    chosen[at], piece = _narrowed(piece, shape[at], at)
                rest.append(piece)
            axis += taken
        return *self._box(chosen), tuple(rest)

    def _box(self, chosen: list[_Places]) -> tuple[np.ndarray, np.ndarray]:
        """The rows of every combination of some indices, and which of those ran."""
        grid, leaf = self._grid, self._leaf
        lengths = tuple(map(len, chosen))
        along = [np.asarray(x, np.int64) for x in chosen]
        replicates = along.pop() if grid.replicated else np.zeros(1, np.int64)
        points = np.ravel_multi_index(np.ix_(*along), grid.shape).ravel()
        ran = replicates < self._done[points, None]
        rows = np.full(ran.shape + leaf.data_shape, blank(leaf.dtype), leaf.dtype)
        # By replicates, as blocks are, so that each is read about once.
        step = max(_SLAB_BYTES // max(len(points) * (leaf.nbytes + 24), 1), 1)
        for start in range(0, len(replicates), step):
            r, p = ran[:, start : start + step].T.nonzero()
            if len(r):
                numbers = replicates[start + r] * grid.points + points[p]
                rows[p, start + r] = self._fetch(numbers)
        return rows.reshape(lengths + leaf.data_shape), ran.reshape(lengths)

    def __repr__(self) -> str:
        return f"<{math.prod(self._axes)} stored rows of {self._leaf}, as {self._axes}>"


def _narrowed(part: slice | np.ndarray, size: int, axis: int) -> tuple[_Places, object]:
    """The places that one part of an index takes, in order, and the part among them."""
    if isinstance(part, slice):
        places = range(size)[part]
        step = 1 if places.step > 0 else -1
        return places[::step], slice(None, None, step)
    if outside := part[(part < -size) | (part >= size)].tolist():
        raise IndexError(
            f"Index {outside[0]} is out of range for axis {axis}, of length {size}."
        )
    places, among = np.unique(part.astype(np.int64) % max(size, 1), return_inverse=True)
    return places, among.reshape(part.shape)
