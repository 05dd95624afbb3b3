"""Putting the rows of finished members into blocks, and staging those."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np

from ..members import Members
from ..places import Place, Transaction
from ..results.records import Chunk
from ..serialise import files
from .columns import Column
from .layout import Block, mark_done
from .reader import Store


def explaining_failure(place: Place) -> AbstractContextManager[None]:
    return files.explaining_failure(
        place,
        "The store still holds every chunk that was finished. Once it can be written "
        "again, repeat the call to resume.",
    )


class BlockWriter:
    """Adds members to a store's `done_at` and `checksums`, in order of number.

    A block is only ever replaced by one that has the same finished rows, so the last
    commit's checksums hold whichever of the staged files arrive.
    """

    def __init__(self, store: Store, staged: Transaction):
        self._store = store
        self._staged = staged
        # The latest block that was only partly given, with its rows of each column.
        self._open: tuple[Block, list[np.ndarray]] | None = None
        self._is_staged = True

    def insert(self, chunk: Chunk) -> None:
        store, columns = self._store, self._columns_of(chunk)
        for block, span in store.layout.pieces(chunk.members):
            members, new = chunk.members[span], [x[span] for x in columns]
            if self._open and self._open[0].number != block.number:
                self.flush()
                self._open = None
            if len(members) == store.layout.rows:
                mark_done(store.done_at, members)
                self.stage(block, new)
                continue
            self._open = self._open or (block, self._so_far(block))
            _fill(*self._open, members, new)
            mark_done(store.done_at, members)
            self._is_staged = False

    def flush(self) -> None:
        """Stage what is left, so that the checksums cover every member."""
        if self._open and not self._is_staged:
            self.stage(*self._open)
            self._is_staged = True

    def adopt(self, members: Members, checksums: np.ndarray) -> None:
        """Count members that another process has written, given their `checksums`."""
        self.flush()
        self._open = None
        mark_done(self._store.done_at, members)
        self._make_room()
        self._store.checksums[:, self._numbers(members)] = checksums

    def checksums(self, members: Members) -> np.ndarray:
        """Of the blocks that hold some members."""
        return self._store.checksums[:, self._numbers(members)]

    def replace(self, block: Block, chunks: Sequence[Chunk]) -> None:
        """Stage a block anew, given all its finished members."""
        rows = [column.blank() for column in self._store.columns]
        for chunk in chunks:
            _fill(block, rows, chunk.members, self._columns_of(chunk))
        self.stage(block, rows)

    def stage(self, block: Block, columns: Sequence[np.ndarray]) -> None:
        store, finished = self._store, block.finished(self._store.done_at)
        if block.number >= store.checksums.shape[1]:
            self._make_room()
        for i, (column, rows) in enumerate(zip(store.columns, columns)):
            store.checksums[i, block.number] = column.checksum(rows[finished])
            if self._needs_file(column, block, rows):
                self._staged.put(column.file(block), column.encode(rows))

    def _needs_file(self, column: Column, block: Block, rows: np.ndarray) -> bool:
        if not column.sparse or rows.any():
            return bool(rows.size)
        # A sparse block that exists must be replaced, even by zeros.
        may_exist = str(block.at[0]) in self._had_failures
        return may_exist and self._store.place.read(column.file(block)) is not None

    @functools.cached_property
    def _had_failures(self) -> set[str]:
        """In a bucket, asking for each block would take most of the time."""
        return self._store.place.entries(f"{self._store.columns[-1].name}/c")

    def _make_room(self) -> None:
        store = self._store
        missing = store.layout.count(store.done_at) - store.checksums.shape[1]
        spare = np.zeros((len(store.columns), missing), np.uint32)
        store.checksums = np.concatenate([store.checksums, spare], axis=1)

    def _so_far(self, block: Block) -> list[np.ndarray]:
        store, finished = self._store, block.finished(self._store.done_at)
        columns = [column.blank() for column in store.columns]
        if block.is_begun(store.done_at):
            for i, rows in enumerate(columns):
                rows[finished] = store.rows(i, block)[finished]
        return columns

    def _numbers(self, members: Members) -> list[int]:
        return [block.number for block, _ in self._store.layout.pieces(members)]

    def _columns_of(self, chunk: Chunk) -> list[np.ndarray]:
        store = self._store
        outputs = chunk.outputs if store.manifest["keep"] else []
        ran = [np.ones_like(chunk.failed)] * (len(store.columns) - len(outputs) - 1)
        return [*outputs, *ran, chunk.failed]


def _fill(
    block: Block,
    columns: Sequence[np.ndarray],
    members: Members,
    new: Sequence[np.ndarray],
) -> None:
    at = members.numbers() - block.members.start
    for column, rows in zip(columns, new):
        column[at] = rows
