"""An array whose rows are read, and checked, only when they are asked for."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from shardwise._run.leaves import Leaf

_SIMPLE = (int, np.integer, slice)


class LazyRows(NDArrayOperatorsMixin):
    """One output of every finished member, on disk.

    Index it as you would a NumPy array, to read only the blocks that hold those
    members. `x[:]`, `numpy.asarray(x)` and operators read it all. Keys come back
    typed.
    """

    def __init__(
        self, leaf: Leaf, rows: int, block: int, read: Callable[[int], np.ndarray]
    ):
        self._leaf = leaf
        self._block = block
        self._read = read
        self.shape = (rows, *leaf.shape)

    @property
    def dtype(self) -> Any:
        return self._leaf.abstract().dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), self._block):
            yield from self[start : start + self._block]

    def __getitem__(self, index: Any) -> Any:
        index = index if isinstance(index, tuple) else (index,)
        words = (slice(None),) * len(self._leaf.words)
        return self._leaf.wrap(self.data(index + words))

    def data(self, index: tuple[Any, ...]) -> np.ndarray:
        """Index the stored data, in which keys have their axes of words."""
        first, *rest = index or (slice(None),)
        if first is Ellipsis and all(isinstance(i, _SIMPLE) for i in rest):
            skipped = 1 + len(self._leaf.data_shape) - len(rest)
            return self.data((slice(None),) * skipped + tuple(rest))
        if isinstance(first, slice):
            members = range(len(self))[first]
            if self._keeps_members_first(rest):
                return self._take_range(members, tuple(rest))
            return self._take_range(members)[:, *rest]
        chosen = np.asarray(first)
        if chosen.dtype == bool and chosen.shape == self.shape[:1]:
            chosen = np.flatnonzero(chosen)
        if chosen.dtype.kind not in "iu":
            # None, or a mask of several axes: NumPy knows what it means, if anything.
            return self._take_range(range(len(self)))[index]
        members = chosen.astype(np.int64).ravel()
        if outside := members[(members < -len(self)) | (members >= len(self))].tolist():
            raise IndexError(
                f"Member {outside[0]} is out of range: {len(self)} members are done."
            )
        rows = self._take(members % max(len(self), 1))
        return rows[np.arange(len(rows)).reshape(chosen.shape), *rest]

    def _keeps_members_first(self, part: list[Any]) -> bool:
        """NumPy moves the axes of index arrays to the front if a slice parts them."""
        probes = (np.broadcast_to(0, (n, *self._leaf.data_shape)) for n in (0, 1))
        return [len(probe[:, *part]) for probe in probes] == [0, 1]

    def _take_range(self, members: range, part: tuple[Any, ...] = ()) -> np.ndarray:
        """The same part of each row, with no more than a block held beside it."""
        if members.step < 0:
            return self._take_range(members[::-1], part)[::-1]
        none = np.empty((0, *self._leaf.data_shape), self._leaf.dtype)[:, *part]
        rows = np.empty((len(members), *none.shape[1:]), none.dtype)
        filled = 0
        while filled < len(rows):
            index, offset = divmod(members[filled], self._block)
            found = self._read(index)[offset :: members.step, *part]
            rows[filled : filled + len(found)] = found[: len(rows) - filled]
            filled += len(found)
        return rows

    def _take(self, members: np.ndarray) -> np.ndarray:
        """These members' rows, reading each block once."""
        rows = np.empty((len(members), *self._leaf.data_shape), self._leaf.dtype)
        blocks, offsets = np.divmod(members, self._block)
        order = np.argsort(blocks, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1):
            if len(group):
                rows[group] = self._read(int(blocks[group[0]]))[offsets[group]]
        return rows

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self._leaf.is_key:
            raise TypeError("Keys are no NumPy array. Index them, as in `keys[:]`.")
        if copy is False:
            raise ValueError("Rows on disk cannot be read without a copy.")
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, /, *args: Any, **kwargs: Any):
        if any(isinstance(x, LazyRows) for x in kwargs.get("out", ())):
            raise TypeError("Stored rows are read-only. Copy them first, as in `x[:]`.")
        arrays = (np.asarray(x) if isinstance(x, LazyRows) else x for x in args)
        return getattr(ufunc, method)(*arrays, **kwargs)

    def __getattr__(self, name: str) -> Any:
        hint = f" Read them first, as in `x[:].{name}`." * hasattr(np.ndarray, name)
        raise AttributeError(f"Stored rows have no attribute {name!r}.{hint}")

    def __repr__(self) -> str:
        return f"<{len(self)} stored rows of {self._leaf}>"
