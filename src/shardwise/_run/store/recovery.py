"""Making a store's record of progress again, from its blocks or by running members."""

import hashlib

import numpy as np

from ..members import Members
from ..places import Transaction
from ..results.statistics import Statistics
from .blocks import BlockWriter
from .columns import Column
from .layout import Block
from .reader import Store


def sha256(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()


def survey(store: Store, done: np.ndarray, digest: str) -> np.ndarray | None:
    """The checksums of the blocks, if all are those that the manifest describes."""
    checksums = np.zeros((len(store.columns), store.layout.count(done)), "<u4")

    def is_sound(block: Block) -> bool:
        for i, column in enumerate(store.columns):
            if (rows := column.find(store.place, block)) is None:
                return False
            checksums[i, block.number] = column.checksum(rows[block.finished(done)])
        return True

    is_whole = all(store.each(is_sound, store.layout.begun(done)))
    return checksums if is_whole and sha256(checksums) == digest else None


def recount(store: Store) -> Statistics:
    """The statistics of the stored rows."""
    statistics, columns = store.no_statistics(), [*range(len(store.leaves)), -1]

    def read(block: Block) -> tuple[Block, list[np.ndarray]]:
        return block, [store.rows(i, block) for i in columns]

    for block, found in store.each(read, store.layout.begun(store.done_at)):
        shape = len(block.replicates), len(block.points)
        for points, replicates in block.tiles(store.done_at):
            at = slice(len(replicates)), points - block.points.start
            *outputs, failed = (
                x[: len(block.members)]
                .reshape(shape + x.shape[1:])[at]
                .astype(store.columns[i].leaf.dtype, copy=False)
                for i, x in zip(columns, found)
            )
            statistics.add_block(outputs, failed, replicates.start, points)
    return statistics


def lacking(done: np.ndarray, held: np.ndarray) -> Members | None:
    """The next members to run, in order of number, until `done` has reached `held`."""
    if not (behind := done < held).any():
        return None
    start = int(done[behind].min())
    stops = np.concatenate([done[behind], held[behind]])
    points = np.flatnonzero(behind & (done == start))
    return Members.of(points, range(start, int(stops[stops > start].min())), len(done))


class CatchingUp(BlockWriter):
    """For members that the store has, though its record of progress lacks them."""

    def __init__(
        self, store: Store, staged: Transaction, held: np.ndarray, *, strict: bool
    ):
        """With `strict`, only the rows can tell that the inputs are the same."""
        super().__init__(store, staged)
        self._held, self._strict = held, strict

    def _needs_file(self, column: Column, block: Block, rows: np.ndarray) -> bool:
        if (found := column.find(self._store.place, block)) is not None:
            held = block.finished(self._held)
            if column.checksum(found[held]) == column.checksum(rows[held]):
                return False
            if self._strict and not column.sparse:
                members = np.asarray(block.members)[held]
                raise ValueError(
                    f"The store at {self._store.place} has no record of the inputs of "
                    f"members {members[0]} to {members[-1]}, and this call gives them "
                    "other outputs than the stored ones. If its inputs are the same, "
                    "pass force=True, which replaces those outputs."
                )
        return super()._needs_file(column, block, rows)
