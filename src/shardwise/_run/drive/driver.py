"""The loop over chunks, in which recording one overlaps computing the next."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..results.records import Chunk, Sink
from ..team import Team
from .chunks import Chunker, join
from .progress import deferred_interrupt, progress_bar

if TYPE_CHECKING:
    from ..store import StoreWriter


class Driver(NamedTuple):
    """One call of `run`. Its methods return whether Ctrl-C was pressed."""

    chunker: Chunker
    n: int
    progress: bool

    def into(self, sink: Sink | None, done: int = 0) -> bool:
        """Run the members from `done` on. A process with no sink only computes."""
        recipe, team = self.chunker.engine.recipe, self.chunker.engine.team
        with progress_bar(recipe, done, self.n, self.progress and team.leads) as show:

            def record(chunk: Chunk) -> None:
                recipe.inputs.remember(chunk.start, chunk.inputs)
                if sink is not None:
                    sink.append(chunk)
                    show(sink.statistics)

            chunks = self.chunker.chunks(range(done, self.n))
            return _overlap(chunks, record, team)

    def into_store(self, path: Path, *, keep: bool, force: bool) -> bool:
        """Repair and continue the run in a store. Only the leader touches it."""
        from .. import store

        engine, writer = self.chunker.engine, None
        recipe, team = engine.recipe, engine.team
        with contextlib.ExitStack() as stack:
            with team.together():
                if team.leads:
                    writing = store.writing(path, recipe, self.n, keep, force)
                    writer = stack.enter_context(writing)
                damaged = writer.damaged() if writer else []
            self._repair(writer, damaged)
            with team.together():
                if writer:
                    writer.begin(engine.reproducible)
            (done,) = team.broadcast([writer.statistics.done if writer else 0])
            with team.together():
                if not writer:  # The leader has read these, to check them.
                    collections.deque(recipe.inputs.scan(done), maxlen=0)
            interrupted = self.into(writer, done)
        if writer and (damaged or writer.lost_progress) and not interrupted:
            what = (
                f"{len(damaged)} of its chunks" if damaged else "its record of progress"
            )
            message = f"The store at {path} was damaged. This run recomputed {what}."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return interrupted

    def _repair(self, writer: "StoreWriter | None", damaged: list[range]) -> None:
        team = self.chunker.engine.team
        bounds = team.broadcast([x for r in damaged for x in (r.start, r.stop)])
        for start, stop in zip(bounds[::2], bounds[1::2]):
            block = join(list(self.chunker.chunks(range(start, stop))))
            with team.together():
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
