"""The loop over chunks, in which recording one overlaps computing the next."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..members import Members
from ..results.goal import Goal
from ..results.records import Chunk, Sink
from ..team import Team
from .chunks import Chunker, join
from .progress import deferred_interrupt, progress_bar

if TYPE_CHECKING:
    from ..store import StoreWriter


class Driver(NamedTuple):
    """One call of `run` or `sweep`. Its methods return whether Ctrl-C was pressed."""

    chunker: Chunker
    goal: Goal
    progress: bool

    def into(self, sink: Sink | None) -> bool:
        """Run what a sink lacks of the goal. A process with no sink only computes."""
        recipe, team = self.chunker.engine.recipe, self.chunker.engine.team
        done = sink.statistics.done if sink else 0
        most = self.goal.n * recipe.grid.points
        with (
            progress_bar(recipe, done, most, self.progress and team.leads) as show,
            deferred_interrupt() as interrupt,
        ):

            def record(chunk: Chunk) -> None:
                recipe.inputs.remember(chunk.start, chunk.inputs)
                if sink is not None:
                    sink.append(chunk)
                    show(sink.statistics)

            def stop_requested() -> bool:
                # All must stop at the same chunk, whichever process had the signal.
                return bool(team.exchange([interrupt.is_set()]).any())

            while not stop_requested() and (members := self._next(sink)):
                _overlap(self.chunker.chunks(members), record, stop_requested, team)
        return stop_requested()

    def _next(self, sink: Sink | None) -> Members | None:
        """The leader's next members, as only it is sure to have the statistics."""
        team = self.chunker.engine.team
        members = self.goal.next(sink.statistics) if sink else None
        if team.alone:
            return members
        span = members.span if members else range(0)
        start, stop, *points = team.broadcast(
            [span.start, span.stop, *(members.points if members else ())]
        )
        total = self.chunker.engine.recipe.grid.points
        return Members(range(start, stop), np.array(points), total) if points else None

    def into_store(self, path: Path, *, keep: bool, force: bool) -> bool:
        """Repair and continue the run in a store. Only the leader touches it."""
        from .. import store

        engine, writer = self.chunker.engine, None
        recipe, team = engine.recipe, engine.team
        with contextlib.ExitStack() as stack:
            with team.together():
                if team.leads:
                    writing = store.writing(path, recipe, self.goal.n, keep, force)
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
            interrupted = self.into(writer)
        if writer and (damaged or writer.lost_progress) and not interrupted:
            what = (
                f"{len(damaged)} of its chunks" if damaged else "its record of progress"
            )
            message = f"The store at {path} was damaged. This run recomputed {what}."
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return interrupted

    def _repair(self, writer: "StoreWriter | None", damaged: list[range]) -> None:
        team = self.chunker.engine.team
        bounds = team.broadcast([x for r in damaged for x in (r.start, r.stop)])
        for start, stop in zip(bounds[::2], bounds[1::2]):
            block = join(list(self.chunker.chunks(Members(range(start, stop)))))
            with team.together():
                if writer:
                    writer.repair(block)


def _overlap(
    chunks: Iterator[Chunk],
    record: Callable[[Chunk], None],
    stop_requested: Callable[[], bool],
    team: Team,
) -> None:
    with ThreadPoolExecutor(1, "shardwise") as pool:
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
