"""Creating, checking, repairing and extending a store, one transaction at a time."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from shardwise._run import archive, files
from shardwise._run.archive import DamagedError
from shardwise._run.chunks import Chunk
from shardwise._run.inputs import Inputs
from shardwise._run.program import Program
from shardwise._run.statistics import Statistics
from shardwise._run.store import manifest
from shardwise._run.store.columns import METADATA
from shardwise._run.store.input_digests import InputDigests, pieces
from shardwise._run.store.reader import FORMAT, PRIVATE, PROGRESS, Store, read_manifest

_GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}
_LOCK = "lock"
_READ_BYTES = 2**26
_REMEDY = (
    "The store still holds every chunk that was finished. Once the disk has room and "
    "can be written, repeat the call to resume."
)


@contextlib.contextmanager
def writing(
    path: Path, program: Program, n: int, keep: bool, force: bool
) -> Iterator["Writer"]:
    """Hold a store's lock, once sure that this call continues the run in it."""
    read_manifest(path)  # Refuse a stranger's folder before putting a lock in it.
    with _locked(path):
        stored = read_manifest(path)
        if stored is None:
            # Left by a store that was partly deleted, this describes another run.
            (path / PRIVATE / PROGRESS).unlink(missing_ok=True)
            ignores_case = (path / PRIVATE.upper()).exists()
            stored = manifest.create(program, keep, [PRIVATE, METADATA], ignores_case)
        manifest.check(path, stored, manifest.identify(program, keep), force)
        yield Writer(Store(path, stored), program, n)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    # The system releases this lock when its holder dies, so it never goes stale.
    lock = filelock.FileLock(path / PRIVATE / _LOCK)
    with files.explaining_failure(path, _REMEDY), contextlib.suppress(filelock.Timeout):
        (path / PRIVATE).mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    if not lock.is_locked:
        raise RuntimeError(
            f"Another writer holds the lock on the store at {path}. Wait for that run "
            "to end, or choose another `store`. `open_run` can read it meanwhile."
        )
    try:
        yield
    finally:
        if not (path / METADATA).exists():
            shutil.rmtree(path / PRIVATE, ignore_errors=True)
        lock.release()


class Writer:
    """The only writer of a store. Call `repair` on what is `damaged`, then `begin`."""

    def __init__(self, store: Store, program: Program, n: int):
        self._store = store
        self._program = program
        self._n = n
        self.lost_progress = False
        try:
            store.load_progress()
        except DamagedError:
            self.lost_progress = True
        if n < store.done:
            raise ValueError(
                f"The store at {store.path} has {store.done} members already, but "
                f"n={n}. A run can only grow. To read it, use `open_run`."
            )
        self._input_digests = self._check_inputs(program.inputs)
        self._tails: list[np.ndarray] = []
        self._rows_changed = False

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
        with self._transaction() as staged:
            for column, known, rows in zip(store.columns, store.checksums, columns):
                checksum = column.stage(staged, index, rows)
                # Until `begin` commits the new checksum, the block counts as damaged.
                self._rows_changed |= checksum != known[index]
                known[index] = checksum

    def begin(self, reproducible: bool) -> None:
        """Record this call in the store, unless the store has all that it asks for."""
        store = self._store
        if self._rows_changed:
            self._recount()
        index, rows = divmod(store.done, store.block)
        self._tails = self._read_block(index) if rows else []

        before = dict(store.manifest)
        store.manifest |= manifest.identify(self._program, before["keep"])
        store.manifest |= {"n": self._n, "done": store.done}
        if store.done < self._n or self._rows_changed:
            history = before["history"] if store.done else []
            entry = manifest.history_entry(self._program, reproducible)
            if not history or history[-1] | entry != history[-1]:
                history = [*history, {"from": store.done} | entry]
            store.manifest["history"] = history
        if self._rows_changed or store.manifest != before or not self._is_published():
            with self._transaction() as staged:
                staged.write(store.path / PRIVATE / METADATA, _encode(_GROUP))
                self._stage_state(staged)
        for leftover in (store.path / PRIVATE).glob(f".*{files.STAGED_SUFFIX}"):
            leftover.unlink()

    def append(self, chunk: Chunk) -> None:
        """Add the next members. They count once this returns."""
        store, columns = self._store, self._columns_of(chunk)
        with self._transaction() as staged:
            stop = chunk.start + len(chunk.failed)
            for index, span in pieces(chunk.start, stop, store.block):
                block = [rows[span] for rows in columns]
                if self._tails:
                    block = [np.concatenate(pair) for pair in zip(self._tails, block)]
                for column, known, rows in zip(store.columns, store.checksums, block):
                    known[index:] = [column.stage(staged, index, rows)]
                unfinished = len(block[-1]) < store.block
                self._tails = [rows.copy() for rows in block if unfinished]
            self._input_digests.add(chunk.inputs)
            store.statistics.add(chunk.outputs, chunk.failed)
            self._stage_state(staged)

    def _columns_of(self, chunk: Chunk) -> list[np.ndarray]:
        return [*(chunk.outputs if self._store.manifest["keep"] else ()), chunk.failed]

    def _read_block(self, index: int) -> list[np.ndarray]:
        return [self._store.read(i, index) for i in range(len(self._store.columns))]

    def _check_inputs(self, inputs: Inputs) -> InputDigests:
        store = self._store
        digests = InputDigests(store.block)
        if not (inputs.leaves and store.done):
            return digests
        step = max(_READ_BYTES // max(sum(x.nbytes for x in inputs.leaves), 1), 1)
        for start in range(0, store.done, step):
            digests.add(inputs.read(start, min(start + step, store.done)))
        differs = (digests.to_array() != store.input_digests).any(axis=1)
        if differs.any():
            first = int(differs.argmax()) * store.block
            raise ValueError(
                f"The store at {store.path} was made with other inputs: rows {first} "
                f"to {min(first + store.block, store.done) - 1} are not all the same. "
                "To start afresh, choose another `store` or delete this one."
            )
        return digests

    def _recount(self) -> None:
        """Off the lanes, a recomputed block may differ from the one that was lost."""
        store = self._store
        if not store.manifest["keep"]:
            store.reset()
            self._input_digests = InputDigests(store.block)
            return
        statistics = Statistics(store.leaves)
        for index, _ in store.spans():
            *outputs, failed = self._read_block(index)
            statistics.add(outputs, failed)
        store.statistics = statistics

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[files.Transaction]:
        path = self._store.path
        with (
            files.explaining_failure(path, _REMEDY),
            files.transaction(path / PRIVATE) as staged,
        ):
            yield staged

    def _metadata(self) -> dict[Path, Any]:
        """Zarr's metadata files. The root's is first, as it makes a folder a store."""
        store = self._store
        arrays = {c.folder.name: c.metadata(store.done) for c in store.columns}
        state = store.manifest | {"done": store.done}
        root = _GROUP | {
            "attributes": {"shardwise_format": FORMAT, "shardwise": state},
            "consolidated_metadata": {
                "kind": "inline",
                "must_understand": False,
                "metadata": arrays,
            },
        }
        return {store.path / METADATA: root} | {
            store.path / name / METADATA: array for name, array in arrays.items()
        }

    def _is_published(self) -> bool:
        """Whether other readers of Zarr see the members that are done."""
        try:
            return all(
                json.loads(path.read_bytes()).get("shape") == content.get("shape")
                for path, content in self._metadata().items()
            )
        except (FileNotFoundError, ValueError):
            return False

    def _stage_state(self, staged: files.Transaction) -> None:
        store = self._store
        for path, content in self._metadata().items():
            staged.write(path, _encode(content))
        arrays = store.statistics.to_arrays() | {
            "checksums": np.array(store.checksums, np.uint32),
            "inputs": self._input_digests.to_array(),
        }
        # Staged last, so moved last: this file is the commit.
        with staged.open(store.path / PRIVATE / PROGRESS) as file:
            archive.write(file, {}, arrays)


def _encode(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
