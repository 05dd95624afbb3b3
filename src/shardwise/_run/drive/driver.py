"""The loop over chunks, in which recording one overlaps computing the next."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from ..results.records import Chunk, Sink
from ..team import Team
from .chunks import Chunker, join
from .engine import Engine
from .progress import deferred_interrupt, progress_bar

if TYPE_CHECKING:
    from ..store import StoreWriter


class Driver:
    """One call of `run`. Its methods return whether Ctrl-C was pressed."""

    def __init__(self, engine: Engine, chunker: Chunker, n: int, progress: bool):
        self._recipe = engine.recipe
        self._engine = engine
        self._team = engine.team
        self._chunker = chunker
        self._n = n
        self._progress = progress and engine.team.leads

    def into(self, sink: Sink | None, done: int = 0) -> bool:
        """Run the members from `done` on. A process with no sink only computes."""
        with progress_bar(self._recipe, done, self._n, self._progress) as show:

            def record(chunk: Chunk) -> None:
                self._recipe.inputs.remember(chunk.start, chunk.inputs)
                if sink is not None:
                    sink.append(chunk)
                    show(sink.statistics)

            chunks = self._chunker.chunks(range(done, self._n))
            return _overlap(chunks, record, self._team)

    def into_store(self, path: Path, *, keep: bool, force: bool) -> bool:
        """Repair and continue the run in a store. Only the leader touches it."""
        from .. import store

        team, writer = self._team, None
        with contextlib.ExitStack() as stack:
            with team.together():
                if team.leads:
                    writing = store.writing(path, self._recipe, self._n, keep, force)
                    writer = stack.enter_context(writing)
                damaged = writer.damaged() if writer else []
            self._repair(writer, damaged)
            with team.together():
                if writer:
                    writer.begin(self._engine.reproducible)
            (done,) = team.broadcast([writer.statistics.done if writer else 0])
            with team.together():
                if not writer:  # The leader has read these, to check them.
                    collections.deque(self._recipe.inputs.scan(done), maxlen=0)
            interrupted = self.into(writer, done)
        if writer and (damaged or writer.lost_progress) and not interrupted:
            what = (
                f"{len(damaged)} of its chunks" if damaged else "its record of progress"
            )
            message = f"The store at {path} was damaged. This run recomputed {what}."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return interrupted

    def _repair(self, writer: "StoreWriter | None", damaged: list[range]) -> None:
        bounds = self._team.broadcast([x for r in damaged for x in (r.start, r.stop)])
        for start, stop in zip(bounds[::2], bounds[1::2]):
            block = join(list(self._chunker.chunks(range(start, stop))))
            with self._team.together():
                if writer:
                    writer.repair(block)


def _overlap(
    chunks: Iterator[Chunk], record: Callable[[Chunk], None], team: Team
) -> bool:
    with deferred_interrupt() as interrupt, ThreadPoolExecutor(1, "shardwise") as pool:

        def stop_requested() -> bool:
            # All must stop at the same chunk, whichever process had the signal.
            return bool(team.exchange([interrupt.is_set()]).any())

        pending = pool.submit(lambda: None)
        for chunk in chunks:
            # Waiting here keeps at most two chunks in memory, however slow the disk.
            with team.together():
                pending.result()
            pending = pool.submit(record, chunk)
            if stop_requested():
                break
        with team.together():
            pending.result()
    return stop_requested()
