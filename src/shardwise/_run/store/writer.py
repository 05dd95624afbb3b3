"""Creating, checking, repairing and extending a store, one transaction at a time."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..results.records import Chunk
from ..results.statistics import Statistics
from ..serialise import archive, files
from ..serialise.archive import DamagedError
from ..tracing.inputs import pieces
from ..tracing.recipe import Recipe
from . import lock, manifest
from .columns import METADATA, Column
from .input_digests import InputDigests
from .reader import FORMAT, PRIVATE, PROGRESS, Store, find

_GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}
_REMEDY = (
    "The store still holds every chunk that was finished. Once the disk has room and "
    "can be written, repeat the call to resume."
)


@contextlib.contextmanager
def writing(
    path: Path, recipe: Recipe, n: int, keep: bool, force: bool
) -> Iterator["StoreWriter"]:
    """Hold a store's lock, once sure that this call continues the run in it."""
    find(path)  # Refuse a stranger's folder before putting a lock in it.
    private = path / PRIVATE
    with contextlib.ExitStack() as stack:
        with files.explaining_failure(path, _REMEDY):
            private.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock.locked(private))
        store = find(path)
        if store is None:
            stack.callback(_remove_if_unused, private)
            # This finds the folder just made only if the file system ignores case.
            fold = (path / PRIVATE.upper()).exists()
            fresh = manifest.create(recipe, keep, [PRIVATE, METADATA], fold)
            store = Store(path, fresh)
        manifest.check(path, store.manifest, store.version, recipe, keep, force)
        staged = stack.enter_context(contextlib.closing(files.Transaction(private)))
        yield StoreWriter(store, staged, recipe, n, force)


def _remove_if_unused(private: Path) -> None:
    """A first call that fails leaves nothing behind."""
    with contextlib.suppress(OSError):
        if os.listdir(private) == [lock.NATIVE]:
            (private / lock.NATIVE).unlink()
            private.rmdir()


class StoreWriter:
    """The only writer of a store. Call `repair` on what is `damaged`, then `begin`.

    If the record of progress is lost or behind, members that the store has are run
    again. Nothing is committed until those have caught up, so the store never shrinks.
    """

    def __init__(
        self,
        store: Store,
        staged: files.Transaction,
        recipe: Recipe,
        n: int,
        force: bool,
    ):
        self._store = store
        self._staged = staged
        self._recipe = recipe
        self._n = n
        self.lost_progress = False
        try:
            store.load_progress()
        except DamagedError:
            self.lost_progress = True
        # How many members the store has, whatever its record of progress says.
        self._length = max(store.done, store.manifest["done"])
        if n < self._length:
            raise ValueError(
                f"The store at {store.path} has {self._length} members already, but "
                f"n={n}. A run can only grow. To read it, use `open_run`."
            )
        # The rows of each column's unfinished block, which every commit rewrites.
        self._tails: list[np.ndarray] = []
        self._rows_changed = False
        self._is_recorded = store.done == self._length
        digests = store.manifest.get("digests")
        # Format 1 has no second record of the inputs, so only the rows can vouch.
        self._compares_rows = recipe.inputs.given and not (digests or force)
        if not (digests and store.done < self._length and self._recover(digests)):
            self._input_digests = self._check_inputs()

    @property
    def statistics(self) -> Statistics:
        return self._store.statistics

    def damaged(self) -> list[range]:
        """The members of each block that is missing or fails its checksum."""
        found = []
        for index, members in self._store.spans():
            try:
                self._read_block(index)
            except DamagedError:
                found.append(members)
        return found

    def repair(self, block: Chunk) -> None:
        """Rewrite one of the blocks that were `damaged`."""
        store, columns = self._store, self._columns_of(block)
        index = block.start // store.block
        with files.explaining_failure(store.path, _REMEDY):
            for column, known, rows in zip(store.columns, store.checksums, columns):
                checksum = column.stage(self._staged, index, rows)
                # Until `begin` commits the new checksum, the block counts as damaged.
                self._rows_changed |= checksum != known[index]
                known[index] = checksum
            self._staged.commit()

    def begin(self, reproducible: bool) -> None:
        """Record this call in the store, unless the store has all that it asks for."""
        store = self._store
        if self._rows_changed:
            self._recount()
        index, rows = divmod(store.done, store.block)
        self._tails = self._read_block(index) if rows else []

        # `function` changes with `force`, so progress is tied to the first one.
        store.manifest.setdefault("origin", store.manifest["function"])
        store.manifest |= manifest.identify(self._recipe, store.manifest["keep"])
        store.manifest["n"] = self._n
        if store.done < self._n or self._rows_changed:
            history = store.manifest["history"] if store.done else []
            entry = manifest.history_entry(self._recipe, reproducible)
            if not history or history[-1] | entry != history[-1]:
                history = [*history, {"from": store.done} | entry]
            store.manifest["history"] = history
        for leftover in (store.path / PRIVATE).glob(f".*{files.STAGED_SUFFIX}"):
            leftover.unlink()
        is_stale = self._rows_changed or not self._is_recorded
        if store.done >= self._length and (is_stale or not self._is_published()):
            with files.explaining_failure(store.path, _REMEDY):
                self._commit()

    def append(self, chunk: Chunk) -> None:
        """Add the next members. They count once the store has no others."""
        store, columns = self._store, self._columns_of(chunk)
        stop = chunk.start + len(chunk.failed)
        caught_up = stop >= self._length
        with files.explaining_failure(store.path, _REMEDY):
            for index, span in pieces(chunk.start, stop, store.block):
                block = [rows[span] for rows in columns]
                if self._tails:
                    block = [np.concatenate(pair) for pair in zip(self._tails, block)]
                unfinished = len(block[-1]) < store.block
                self._tails = [rows.copy() for rows in block if unfinished]
                if caught_up or not unfinished:
                    for column, known, x in zip(store.columns, store.checksums, block):
                        known[index:] = [self._stage_block(column, index, x, chunk)]
            self._input_digests.add(chunk.inputs)
            store.statistics.add(chunk.outputs, chunk.failed)
            if caught_up:
                self._commit()

    def _stage_block(
        self, column: Column, index: int, rows: np.ndarray, chunk: Chunk
    ) -> int:
        """Stage a block unless the store has it, and return its checksum."""
        first = index * column.block
        held = min(self._length - first, len(rows)) if chunk.start < self._length else 0
        if held > 0 and (found := column.find(index, held)) is not None:
            if column.checksum(found) == (checksum := column.checksum(rows[:held])):
                if held == len(rows):
                    return checksum
            elif self._compares_rows and not column.sparse:
                raise ValueError(
                    f"The store at {self._store.path} has no record of the inputs of "
                    f"members {first} to {first + held - 1}, and this call gives them "
                    "other outputs than the stored ones. If its inputs are the same, "
                    "pass force=True, which replaces those outputs."
                )
        return column.stage(self._staged, index, rows)

    def _columns_of(self, chunk: Chunk) -> list[np.ndarray]:
        return [*(chunk.outputs if self._store.manifest["keep"] else ()), chunk.failed]

    def _read_block(self, index: int) -> list[np.ndarray]:
        return [self._store.read(i, index) for i in range(len(self._store.columns))]

    def _recover(self, digests: dict[str, str]) -> bool:
        """Make the record of progress again, if the manifest and the blocks suffice."""
        store, inputs = self._store, self._digest_inputs(self._length)
        if _sha256(inputs.to_array()) != digests["inputs"]:
            raise self._other_inputs(0, self._length)
        checksums = store.manifest["keep"] and self._survey(digests["rows"])
        if checksums:
            store.checksums, self._input_digests = checksums, inputs
            store.statistics = self._count(self._length)
        return bool(checksums)

    def _survey(self, digest: str) -> list[list[int]] | None:
        """The checksums of the blocks, if all are those that the manifest describes."""
        checksums: list[list[int]] = [[] for _ in self._store.columns]
        for index, members in self._store.spans(self._length):
            for column, known in zip(self._store.columns, checksums):
                if (rows := column.find(index, len(members))) is None:
                    return None
                known.append(column.checksum(rows))
        return checksums if _sha256(np.array(checksums, "<u4")) == digest else None

    def _check_inputs(self) -> InputDigests:
        store, digests = self._store, self._digest_inputs(self._store.done)
        if self._recipe.inputs.leaves and store.done:
            differs = (digests.to_array() != store.input_digests).any(axis=1)
            if differs.any():
                first = int(differs.argmax()) * store.block
                raise self._other_inputs(first, min(first + store.block, store.done))
        return digests

    def _digest_inputs(self, stop: int) -> InputDigests:
        digests = InputDigests(self._store.block)
        for rows in self._recipe.inputs.scan(stop):
            digests.add(rows)
        return digests

    def _other_inputs(self, start: int, stop: int) -> ValueError:
        return ValueError(
            f"The store at {self._store.path} was made with other inputs: rows {start} "
            f"to {stop - 1} are not all the same. {manifest.ELSEWHERE}"
        )

    def _recount(self) -> None:
        """Off the lanes, a recomputed block may differ from the one that was lost."""
        store = self._store
        if store.manifest["keep"]:
            store.statistics = self._count(store.done)
        else:  # There are no rows to count, so every member runs again.
            store.reset()
            self._input_digests = InputDigests(store.block)

    def _count(self, length: int) -> Statistics:
        store, statistics = self._store, Statistics(self._store.leaves)
        for index, members in store.spans(length):
            *outputs, failed = (
                column.read(index, len(members), known[index])
                for column, known in zip(store.columns, store.checksums)
            )
            statistics.add(outputs, failed)
        return statistics

    def _metadata(self) -> dict[Path, bytes]:
        """Zarr's metadata files. The root's is first, as it makes a folder a store."""
        store = self._store
        arrays = {c.folder.name: c.metadata(store.done) for c in store.columns}
        digests = {
            "rows": _sha256(np.array(store.checksums, "<u4")),
            "inputs": _sha256(self._input_digests.to_array()),
        }
        state = store.manifest | {"done": store.done, "digests": digests}
        root = _GROUP | {
            "attributes": {
                "shardwise_format": FORMAT,
                "shardwise": state,
                "shardwise_checksum": manifest.checksum([FORMAT, state]),
            },
            "consolidated_metadata": {
                "kind": "inline",
                "must_understand": False,
                "metadata": arrays,
            },
        }
        nodes = {"": root, PRIVATE: _GROUP} | arrays
        return {store.path / name / METADATA: _encode(x) for name, x in nodes.items()}

    def _is_published(self) -> bool:
        """Whether other readers of Zarr see the members that are done."""
        return all(files.contents(at) == x for at, x in self._metadata().items())

    def _commit(self) -> None:
        store = self._store
        for path, content in self._metadata().items():
            if path.parent.name != PRIVATE or files.contents(path) != content:
                with self._staged.open(path) as file:
                    file.write(content)
        arrays = store.statistics.to_arrays() | {
            "checksums": np.array(store.checksums, np.uint32),
            "inputs": self._input_digests.to_array(),
        }
        # Staged last, so moved last: this file is the commit.
        with self._staged.open(store.path / PRIVATE / PROGRESS) as file:
            archive.write(file, {"run": store.name}, arrays)
        self._staged.commit()


def _sha256(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()


def _encode(content: object) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
