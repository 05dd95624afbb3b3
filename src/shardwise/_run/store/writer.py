"""Creating, checking, repairing and extending a store, one transaction at a time."""

import contextlib
import time
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from ..members import Members
from ..places import PRIVATE, Place, Transaction
from ..results.goal import Goal
from ..results.records import Chunk
from ..results.statistics import Statistics
from ..serialise import archive
from ..serialise.archive import DamagedError
from ..tracing.recipe import Recipe
from . import deputy, manifest, recovery
from .blocks import BlockWriter, explaining_failure
from .columns import METADATA
from .input_digests import InputDigests
from .layout import Block
from .publishing import Publisher
from .reader import PROGRESS, Store, find

# A record of progress that is larger than this, as with many points or sketches, is not
# written for each chunk, but so that it takes this part of the time.
LARGE_PROGRESS = 2**22
_COMMITTING = 0.1


@contextlib.contextmanager
def writing(
    place: Place,
    recipe: Recipe,
    goal: Goal,
    *,
    keep: bool,
    quantiles: bool,
    force: bool,
) -> Iterator["StoreWriter"]:
    """Hold a store's lock, once sure that this call continues the run in it."""

    def found() -> Store | None:
        if store := find(place):
            stored = store.manifest
            manifest.check(place, stored, store.version, recipe, keep, force)
            manifest.check_growth(place, stored, goal.n, quantiles)
        return store

    found()  # Refuse a stranger's folder, or another run, before touching its lock.
    with contextlib.ExitStack() as stack:
        with explaining_failure(place):
            token = stack.enter_context(place.claim())
        if (store := found()) is None:
            reserved, fold = [PRIVATE, METADATA], place.ignores_case()
            store = Store(place, manifest.create(recipe, keep, reserved, fold))
        if quantiles:
            store.manifest["quantiles"] = True
        staged = stack.enter_context(contextlib.closing(place.transaction(token)))
        writer = StoreWriter(store, staged, token, recipe, goal, force)
        stack.callback(writer.finish)
        yield writer


class StoreWriter:
    """The only writer of a store. Call `repair` on what `inspect` finds, then `begin`.

    If the record of progress is lost or behind, members that the store has are run
    again. Nothing is committed until those have caught up, so the store never shrinks.
    """

    def __init__(
        self,
        store: Store,
        staged: Transaction,
        token: str,
        recipe: Recipe,
        goal: Goal,
        force: bool,
    ):
        self._store, self._staged, self.token = store, staged, token
        self._recipe, self._goal = recipe, goal
        self._publisher = Publisher(store, recipe.grid)
        self._blocks = BlockWriter(store, staged)
        self.lost_progress = False
        try:
            store.load_progress()
        except DamagedError:
            self.lost_progress = True
        # The members that the store has, whatever its record of progress says.
        self._held = np.maximum(store.done_at, manifest.done_at(store.manifest))
        manifest.check_count(store.place, store.manifest, int(self._held.max()), goal.n)
        self._rows_changed = False
        self._is_recorded = not self._is_behind
        self._is_put_off, self._due = False, 0.0
        digests = store.manifest.get("digests")
        # Format 1 has no second record of the inputs, so only the rows can vouch.
        self._compares_rows = recipe.inputs.given and not (digests or force)
        if not (digests and self._is_behind and self._recover(digests)):
            self._input_digests = self._check_inputs()

    @property
    def statistics(self) -> Statistics:
        return self._store.statistics

    def inspect(self) -> Generator[Block | None, None, None]:
        """For each block: itself if it is missing or fails its checksum, else None."""
        store = self._store

        def if_damaged(block: Block) -> Block | None:
            try:
                for column in range(len(store.columns)):
                    store.rows(column, block)
            except DamagedError:
                return block
            return None

        yield from store.each(if_damaged, store.layout.begun(store.done_at))

    def members_of(self, block: Block) -> list[Members]:
        tiles = block.tiles(self._store.done_at)
        return [Members.of(*tile, block.total) for tile in tiles]

    def repair(self, block: Block, chunks: Sequence[Chunk]) -> None:
        """Rewrite a block that was damaged, given the `members_of` it."""
        store, known = self._store, self._store.checksums[:, block.number].copy()
        with explaining_failure(store.place):
            self._blocks.replace(block, chunks)
            self._staged.commit()
        # Until `begin` commits the new checksums, the block counts as damaged.
        self._rows_changed |= bool((store.checksums[:, block.number] != known).any())

    def begin(self, reproducible: bool) -> None:
        """Record this call in the store, unless the store has all that it asks for."""
        store, stored = self._store, self._store.manifest
        lacks_sketch = stored.get("quantiles") and not store.statistics.quantiles
        if is_stale := bool(self._rows_changed or lacks_sketch):
            self._recount()
        if self._is_behind:
            self._blocks = recovery.CatchingUp(
                store, self._staged, self._held, strict=self._compares_rows
            )

        # `function` changes with `force`, so progress is tied to the first one.
        stored.setdefault("origin", stored["function"])
        stored |= manifest.identify(self._recipe, stored["keep"])
        stored["n"] = self._goal.n
        stored["until_stderr"] = self._goal.to_json()
        if stored["until_stderr"] is None:
            del stored["until_stderr"]
        if self.next() or self._rows_changed:
            history = stored["history"] if store.statistics.done else []
            entry = manifest.history_entry(self._recipe, reproducible)
            if not history or history[-1] | entry != history[-1]:
                history = [*history, {"from": store.statistics.done} | entry]
            stored["history"] = history
        if not self._is_behind and (
            is_stale
            or not self._is_recorded
            or not self._publisher.is_current(self._digests())
        ):
            self._commit()

    def next(self) -> Members | None:
        """The members to add before asking again."""
        lacking = recovery.lacking(self._store.done_at, self._held)
        return lacking or self._goal.next(self.statistics)

    def append(self, chunk: Chunk) -> None:
        """Add the next members. They count once the store has no others."""
        self.insert(chunk)
        self.note_inputs(chunk.inputs)
        chunk.add_to(self.statistics)
        self.checkpoint()

    def insert(self, chunk: Chunk) -> None:
        """Take the rows of the next members, but not their statistics."""
        self._is_put_off = False
        with explaining_failure(self._store.place):
            self._blocks.insert(chunk)

    def adopt(self, members: Members, checksums: np.ndarray) -> None:
        """The same for members that a deputy has written."""
        self._is_put_off = False
        with explaining_failure(self._store.place):
            self._blocks.adopt(members, checksums)

    def note_inputs(self, rows: Sequence[np.ndarray]) -> None:
        self._is_put_off = False
        self._input_digests.add(rows)

    def checkpoint(self) -> None:
        """Say that rows, inputs and statistics are now of the same members."""
        if self._is_behind:
            return
        self._is_put_off = True
        is_catching_up = isinstance(self._blocks, recovery.CatchingUp)
        if is_catching_up or time.monotonic() >= self._due:
            self.finish()
        if is_catching_up:
            self._blocks = BlockWriter(self._store, self._staged)

    def finish(self) -> None:
        """Commit the last checkpoint, if it was put off and nothing came since."""
        if self._is_put_off:
            self._is_put_off = False
            self._commit()

    def brief(self, members: Members) -> archive.Contents:
        """What lets any process be a `Deputy` for some of the next members."""
        # Rows that replace stored ones must not arrive before the others have.
        token = None if self._is_behind else self.token
        return deputy.brief(self._store, token, members)

    @property
    def _is_behind(self) -> bool:
        return bool((self._store.done_at < self._held).any())

    def _recover(self, digests: dict[str, str]) -> bool:
        """Make the record of progress again, if the manifest and the blocks suffice."""
        store, length = self._store, int(self._held.max())
        inputs = self._digest_inputs(length)
        if recovery.sha256(inputs.to_array()) != digests["inputs"]:
            raise self._other_inputs(0, length)
        if not store.manifest["keep"]:
            return False
        if (checksums := recovery.survey(store, self._held, digests["rows"])) is None:
            return False
        store.checksums, store.done_at = checksums, self._held.copy()
        store.statistics, self._input_digests = recovery.recount(store), inputs
        return True

    def _check_inputs(self) -> InputDigests:
        store, done = self._store, self.statistics.done
        digests = self._digest_inputs(done)
        if self._recipe.inputs.leaves and done:
            differs = (digests.to_array() != store.input_digests).any(axis=1)
            if differs.any():
                first = int(differs.argmax()) * store.layout.rows
                raise self._other_inputs(first, min(first + store.layout.rows, done))
        return digests

    def _digest_inputs(self, stop: int) -> InputDigests:
        digests = InputDigests(self._store.layout.rows)
        for rows in self._recipe.inputs.scan(stop):
            digests.add(rows)
        return digests

    def _other_inputs(self, start: int, stop: int) -> ValueError:
        return ValueError(
            f"The store at {self._store.place} was made with other inputs: rows "
            f"{start} to {stop - 1} are not all the same. {manifest.ELSEWHERE}"
        )

    def _recount(self) -> None:
        """Off the lanes, a recomputed block may differ from the one that was lost."""
        store = self._store
        if store.manifest["keep"]:
            store.statistics = recovery.recount(store)
        else:  # There are no rows to count, so every member runs again.
            store.reset()
            self._input_digests = InputDigests(store.layout.rows)

    def _digests(self) -> dict[str, str]:
        return {
            "rows": recovery.sha256(self._store.checksums.astype("<u4")),
            "inputs": recovery.sha256(self._input_digests.to_array()),
        }

    def _commit(self) -> None:
        store, start = self._store, time.monotonic()
        arrays = store.statistics.to_arrays()
        with explaining_failure(store.place):
            self._blocks.flush()
            self._staged.barrier()
            self._publisher.stage(self._staged, self._digests())
            arrays["checksums"] = store.checksums
            arrays["inputs"] = self._input_digests.to_array()
            progress = archive.pack({"run": store.name}, arrays)
            # It arrives last: this file is the commit.
            self._staged.put(f"{PRIVATE}/{PROGRESS}", [progress])
            self._staged.commit()
        if len(progress) > LARGE_PROGRESS:
            self._due = start + (time.monotonic() - start) / _COMMITTING
