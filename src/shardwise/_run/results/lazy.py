"""An array whose rows are read, and checked, only when they are asked for."""

import math
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, SupportsIndex

import jax
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from ..serialise.leaves import LeafType

# One part of an index: a slice, None, an ellipsis, or an array of integers or booleans.
_Part = slice | types.EllipsisType | np.ndarray | None
_Map = Callable[[Callable[[int], np.ndarray], Iterable[int]], Iterator[np.ndarray]]


def as_part(x: object) -> _Part:
    if isinstance(x, slice | types.EllipsisType | None):
        return x
    if isinstance(x, SupportsIndex) and not (type(x) is bool or hasattr(x, "dtype")):
        x = operator.index(x)
    array = np.asarray(x)
    if not (array.size or isinstance(x, np.ndarray)):
        return array.astype(np.intp)  # NumPy makes floats of an empty list.
    if array.dtype.kind not in "biu":
        raise IndexError(
            "An index must be made of integers, slices, booleans, None and `...`, but "
            f"got values of {array.dtype}."
        )
    return array


def axes_taken(part: _Part) -> int:
    if isinstance(part, np.ndarray):
        return part.ndim if part.dtype == bool else 1
    return int(isinstance(part, slice))


class LazyRows(NDArrayOperatorsMixin):
    """One output of every finished member, on disk.

    Index it as you would a NumPy array, to read only the blocks that hold those
    members. `x[:]`, `numpy.asarray(x)` and operators read it all. Keys come back
    typed.
    """

    _each: _Map = map  # For a pickle that has none.

    def __init__(
        self,
        leaf: LeafType,
        rows: int,
        block: int,
        read: Callable[[int], np.ndarray],
        each: _Map = map,
    ):
        """`each` is like `map`, and may read some blocks ahead."""
        self._each = each
        self._leaf = leaf
        self._block = block
        self._read = read
        self.shape = (rows, *leaf.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._leaf.abstract().dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[np.ndarray | jax.Array]:
        for start in range(0, len(self), self._block):
            yield from self[start : start + self._block]

    def __getitem__(self, index: object) -> Any:
        index = index if isinstance(index, tuple) else (index,)
        words = (slice(None),) * len(self._leaf.words)
        return self._leaf.wrap(self.data(index + words))

    def data(self, index: tuple[object, ...]) -> np.ndarray:
        """Index the stored data, in which keys have their axes of words."""
        shape = (len(self), *self._leaf.data_shape)
        parts = list(map(as_part, index))
        spare = len(shape) - sum(map(axes_taken, parts))
        if spare < 0:
            raise IndexError(f"Too many indices for an array of shape {self.shape}.")
        # Find the part that chooses members, read those, and leave the rest to NumPy.
        takes = (spare if x is Ellipsis else axes_taken(x) for x in parts)
        at = next((i for i, axes in enumerate(takes) if axes), len(parts))
        if at == len(parts) or parts[at] is Ellipsis:
            parts.insert(at, slice(None))
        before, chosen, after = parts[:at], parts[at], parts[at + 1 :]
        if isinstance(chosen, slice):
            members = range(len(self))[chosen]
            if not before and self._keeps_members_first(after):
                return self._take_range(members, tuple(after))
            return self._take_range(members)[*before, :, *after]
        chosen = np.asarray(chosen)
        if chosen.dtype == bool:
            if chosen.size and chosen.shape != shape[: chosen.ndim]:
                raise IndexError(
                    f"A mask of shape {chosen.shape} does not fit {self.shape}."
                )
            chosen, *others = chosen.nonzero()
            after = [*others, *after]
        if outside := chosen[(chosen < -len(self)) | (chosen >= len(self))].tolist():
            raise IndexError(
                f"Member {outside[0]} is out of range: {len(self)} members are done."
            )
        # Only negative indices wrap, as the others were checked.
        members = chosen.astype(np.int64).ravel() % max(len(self), 1)
        members, places = np.unique(members, return_inverse=True)
        return self.of_members(members)[*before, places.reshape(chosen.shape), *after]

    def _keeps_members_first(self, part: list[_Part]) -> bool:
        """NumPy moves the axes of index arrays to the front if a slice parts them."""
        probes = (np.broadcast_to(0, (n, *self._leaf.data_shape)) for n in (0, 1))
        return [len(probe[:, *part]) for probe in probes] == [0, 1]

    def _take_range(self, members: range, part: tuple[_Part, ...] = ()) -> np.ndarray:
        """The same part of each row, with no more than a block held beside it."""
        if members.step < 0:
            return self._take_range(members[::-1], part)[::-1]
        none = np.empty((0, *self._leaf.data_shape), self._leaf.dtype)[:, *part]
        rows = np.empty((len(members), *none.shape[1:]), none.dtype)
        filled, block = 0, self._block
        blocks = (member // block for member in members)
        if members and members.step < block:
            blocks = range(members[0] // block, members[-1] // block + 1)
        for whole in self._each(self._read, blocks):
            found = whole[members[filled] % block :: members.step, *part]
            rows[filled : filled + len(found)] = found[: len(rows) - filled]
            filled += len(found)
        return rows

    def of_members(self, members: np.ndarray) -> np.ndarray:
        """The rows of members that are in order, reading each block once."""
        rows = np.empty((len(members), *self._leaf.data_shape), self._leaf.dtype)
        blocks, offsets = np.divmod(members, self._block)
        found, starts = np.unique(blocks, return_index=True)
        wholes = self._each(self._read, found.tolist())
        for whole, start, stop in zip(wholes, starts, [*starts[1:], None]):
            rows[start:stop] = whole[offsets[start:stop]]
        return rows

    def __array__(
        self, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> np.ndarray:
        if self._leaf.is_key:
            raise TypeError("Keys are no NumPy array. Index them, as in `keys[:]`.")
        if copy is False:
            raise ValueError("Rows on disk cannot be read without a copy.")
        return np.asarray(self[:], dtype)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, /, *args: object, **kwargs: Any
    ) -> object:
        if any(isinstance(x, LazyRows) for x in kwargs.get("out", ())):
            raise TypeError("Stored rows are read-only. Copy them first, as in `x[:]`.")
        arrays = (np.asarray(x) if isinstance(x, LazyRows) else x for x in args)
        return getattr(ufunc, method)(*arrays, **kwargs)

    def __getattr__(self, name: str) -> NoReturn:
        hint = f" Read them first, as in `x[:].{name}`." * hasattr(np.ndarray, name)
        raise AttributeError(f"Stored rows have no attribute {name!r}.{hint}")

    def __repr__(self) -> str:
        return f"<{len(self)} stored rows of {self._leaf}>"
