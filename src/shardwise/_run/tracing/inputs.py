"""The `inputs` of a run, read a few rows at a time."""

import array
import dataclasses
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.typing import ArrayLike

from shardwise._compat import batching
from shardwise._jaxpr.types import PyTree, is_key

from ..serialise import structure
from ..serialise.leaves import (
    LeafType,
    Shaped,
    as_bytes,
    is_numeric,
    refuse_masked,
    to_host,
)
from . import tables

_SCAN_BYTES = 2**26
# `replay` reads this much around a member's row, to see that it has not changed.
_CHECKED_BYTES = 2**20


class Source(Shaped, Protocol):
    """A leaf of the inputs."""

    def __getitem__(self, rows: slice, /) -> ArrayLike: ...


def pieces(start: int, stop: int, block: int) -> Iterator[tuple[int, slice]]:
    """The blocks that a range of members meets, and the part of the range in each."""
    for index in range(start // block, -(-stop // block)):
        first, last = max(index * block, start), min((index + 1) * block, stop)
        yield index, slice(first - start, last - start)


def batches_itself(tree: object) -> bool:
    """Whether a pytree has a node, such as a BCOO, with its own rule for vmap."""
    nodes = jax.tree.leaves(tree, is_leaf=batching.is_vmappable)
    return any(map(batching.is_vmappable, nodes))


class Inputs:
    """A pytree whose leaves have `n` rows: arrays, memory maps, Zarr arrays, tables."""

    def __init__(self, tree: PyTree, n: int):
        self.given = tree is not None
        tree, self._table = tables.read(tree)
        self.structure = structure.describe(tree)
        self.names = structure.labels("inputs", self.structure)
        sources, self._treedef = jax.tree.flatten(tree)
        for name, source in zip(self.names, sources):
            _check(name, source, n)
        self.leaves = [_row_type(source) for source in sources]
        if batches_itself(tree):
            self._treedef = _row_treedef(self._treedef, self.leaves, n)
        self._row_bytes = max(sum(leaf.nbytes for leaf in self.leaves), 1)
        self._block = max(_CHECKED_BYTES // self._row_bytes, 1)
        self._checksums = [array.array("I") for _ in sources]
        self._remembered = 0
        # These are in memory already, and slicing one on its device would compile.
        self._sources = [to_host(x) if isinstance(x, jax.Array) else x for x in sources]

    def abstract(self) -> PyTree:
        """The type of one member's row."""
        return self._treedef.unflatten(leaf.abstract() for leaf in self.leaves)

    def read(self, start: int, stop: int) -> list[np.ndarray]:
        """Rows of each leaf, in the type that the member gets."""
        return [
            _read(name, source, range(start, stop), leaf)
            for name, source, leaf in zip(self.names, self._sources, self.leaves)
        ]

    def remember(self, start: int, rows: Sequence[np.ndarray]) -> None:
        """Note the rows that members from `start` on were given. Call it in order."""
        first = self._remembered  # Making up for lost progress reads rows twice.
        for checksums, leaf in zip(self._checksums, rows):
            new = leaf[first - start :]
            for index, span in pieces(first, first + len(new), self._block):
                if index == len(checksums):
                    checksums.append(0)
                checksums[index] = zlib.crc32(
                    as_bytes(new[span]).data, checksums[index]
                )
            self._remembered = first + len(new)

    def scan(self, stop: int) -> Iterator[list[np.ndarray]]:
        """Read and remember the rows that an earlier call used."""
        step = max(_SCAN_BYTES // self._row_bytes, 1)
        for start in range(0, stop if self.leaves else 0, step):
            rows = self.read(start, min(start + step, stop))
            self.remember(start, rows)
            yield rows

    @property
    def remembered(self) -> tuple[int, list[bytes]]:
        """How many rows were remembered, and each leaf's checksums of those."""
        return self._remembered, [x.tobytes() for x in self._checksums]

    def recall(self, member: int) -> list[np.ndarray]:
        """One member's row, as it was when the member ran."""
        index, offset = divmod(member, self._block)
        start = member - offset
        rows = self.read(start, min(start + self._block, self._remembered))
        for name, checksums, leaf in zip(self.names, self._checksums, rows):
            if zlib.crc32(as_bytes(leaf).data) != checksums[index]:
                raise ValueError(
                    f"`{name}` has changed since the run, in rows {start} to "
                    f"{start + len(leaf) - 1}, so member {member} cannot be replayed. "
                    "Restore those inputs, or give `run` a copy of an array that you "
                    "reuse."
                )
        return [leaf[offset : offset + 1] for leaf in rows]

    def as_table(self) -> object:
        """The table that was given, or else the scalar leaves of the rows that ran."""
        if self._table is not None:
            return self._table
        labels = tables.labels(self.structure)
        return {
            label: self._column(i)
            for i, (label, leaf) in enumerate(zip(labels, self.leaves))
            if not (leaf.shape or leaf.is_key)
        }

    def _column(self, i: int) -> np.ndarray:
        """A leaf in its own type, which may be wider than the member's."""
        name, rows = self.names[i], range(self._remembered)
        column = np.array(self._sources[i][: len(rows)])
        given = _read(name, column, rows, self.leaves[i])
        for index, span in pieces(0, len(rows), self._block):
            if zlib.crc32(as_bytes(given[span]).data) != self._checksums[i][index]:
                raise ValueError(
                    f"`{name}` has changed since the run, in rows {span.start} to "
                    f"{span.stop - 1}. Restore those inputs, or give `to_dataframe` "
                    "the columns to show, as `inputs`."
                )
        return column


def _row_treedef(treedef: Any, leaves: list[LeafType], n: int) -> Any:
    """The structure that vmap gives one member: a sparse matrix records its shape."""
    found = []

    def member(row: object) -> None:
        found.extend(jax.tree.flatten(row))

    wholes = (dataclasses.replace(x, shape=(n, *x.shape)).abstract() for x in leaves)
    jax.eval_shape(jax.vmap(member), treedef.unflatten(wholes))
    rows, row_treedef = found
    if list(map(LeafType.of, rows)) != leaves:
        raise TypeError(
            "`inputs` has a node that vmap does not split along the first axis of its "
            "arrays. Pass those arrays, and build the node inside `member`."
        )
    return row_treedef


def _check(name: str, source: Source, n: int) -> None:
    if not all(hasattr(source, a) for a in ("shape", "dtype", "__getitem__")):
        raise TypeError(
            f"`{name}` must be an array with {n} rows, but got "
            f"{type(source).__name__}. Convert a list with numpy.asarray, and let "
            "`member` close over what all members share."
        )
    if not (is_numeric(source.dtype) or is_key(source)):
        raise TypeError(
            f"`{name}` must hold numbers or keys, but its dtype is {source.dtype}."
        )
    if tuple(source.shape[:1]) != (n,):
        found = f"has {source.shape[0]}" if source.shape else "is a scalar"
        raise ValueError(
            f"`{name}` must have n={n} rows, one for each member, but it {found}. "
            "Let `member` close over what all members share."
        )


def _row_type(source: Source) -> LeafType:
    leaf = LeafType.of(source, skip=1)
    return dataclasses.replace(leaf, dtype=jax.dtypes.canonicalize_dtype(leaf.dtype))


def _read(name: str, source: Source, members: range, leaf: LeafType) -> np.ndarray:
    found, dtype = source[members.start : members.stop], leaf.dtype
    refuse_masked(name, found)
    rows = to_host(found)
    if rows.dtype == object:
        raise TypeError(
            f"`{name}` must be a dense array, but its rows are {type(found).__name__}."
        )
    got = LeafType(
        rows.shape, jax.dtypes.canonicalize_dtype(rows.dtype.newbyteorder("="))
    )
    if got != (promised := LeafType((len(members), *leaf.data_shape), dtype)):
        raise ValueError(
            f"`{name}[{members.start}:{members.stop}]` must be {promised}, by the "
            f"shape and dtype of `{name}`, but it is {got}. If it reads a file, that "
            "may be truncated."
        )
    # A reader may fill the same buffer again while these rows are still in use.
    convert = np.asarray if isinstance(source, np.ndarray) else np.array
    narrowed = convert(rows, dtype, order="C")
    if rows.dtype != dtype and dtype.kind in "iu" and (narrowed != rows).any():
        raise ValueError(
            f"`{name}` has values that do not fit in {dtype}. To keep 64-bit "
            'integers, call jax.config.update("jax_enable_x64", True) first.'
        )
    return narrowed
