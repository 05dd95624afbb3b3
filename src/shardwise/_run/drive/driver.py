"""One call's members, from its chunker into its record."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..members import Members
from ..places import Place
from ..results.goal import Goal
from ..results.memory import MemoryRecord
from ..results.records import Chunk, Sink
from .chunks import Chunker
from .overlap import overlap
from .progress import Interrupt, Show, deferred_interrupt, progress_bar
from .rounds import Rounds

if TYPE_CHECKING:
    from ..store import Block, StoreWriter


class Driver(NamedTuple):
    """One call of `run` or `sweep`. Its methods return whether Ctrl-C was pressed."""

    chunker: Chunker
    goal: Goal
    keep: bool
    progress: bool

    def into(self, record: MemoryRecord) -> bool:
        with self._watching(0) as watch:
            if self.chunker.engine.team.alone:
                more = lambda: self.goal.next(record.statistics)
                return self._alone(record, more, *watch)
            return Rounds(self.chunker, self.goal, self.keep, *watch).into_memory(
                record
            )

    def into_store(self, place: Place, *, quantiles: bool, force: bool) -> bool:
        """Repair and continue what is in a store. Only the leader takes its lock."""
        from .. import store

        engine, writer = self.chunker.engine, None
        recipe, team = engine.recipe, engine.team
        with contextlib.ExitStack() as stack:
            with team.together():
                if team.leads:
                    options = {
                        "keep": self.keep,
                        "quantiles": quantiles,
                        "force": force,
                    }
                    writing = store.writing(place, recipe, self.goal, **options)
                    writer = stack.enter_context(writing)
                damaged = writer.damaged() if writer else []
            self._repair(writer, damaged)
            with team.together():
                if writer:
                    writer.begin(engine.reproducible)
            done = int(team.exchange([writer.statistics.done if writer else 0])[0, 0])
            with team.together():
                if not writer:  # The leader has read these, to check them.
                    collections.deque(recipe.inputs.scan(done), maxlen=0)
            with self._watching(done) as watch:
                if writer and team.alone:
                    interrupted = self._alone(writer, writer.next, *watch)
                else:
                    rounds = Rounds(self.chunker, self.goal, self.keep, *watch)
                    interrupted = rounds.into_store(place, writer)
            with team.together():
                stack.close()  # The last commit may be made here.
        if writer and (damaged or writer.lost_progress) and not interrupted:
            what = (
                f"{len(damaged)} of its chunks" if damaged else "its record of progress"
            )
            message = f"The store at {place} was damaged. This run recomputed {what}."
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return interrupted

    @contextlib.contextmanager
    def _watching(self, done: int) -> Iterator[tuple[Interrupt, Show]]:
        recipe, team = self.chunker.engine.recipe, self.chunker.engine.team
        most = self.goal.n * recipe.grid.points
        with (
            progress_bar(recipe, done, most, self.progress and team.leads) as show,
            deferred_interrupt() as interrupt,
        ):
            yield interrupt, show

    def _alone(
        self,
        sink: Sink,
        more: Callable[[], Members | None],
        interrupt: Interrupt,
        show: Show,
    ) -> bool:
        def record(chunk: Chunk) -> None:
            self.chunker.engine.recipe.inputs.remember(chunk.start, chunk.inputs)
            sink.append(chunk)
            show(sink.statistics)

        while not interrupt.is_set() and (members := more()):
            chunks = interrupt.cutting(self.chunker.chunks(members))
            overlap(chunks, record, interrupt.is_set)
        return interrupt.is_set()

    def _repair(self, writer: "StoreWriter | None", damaged: Sequence["Block"]) -> None:
        """The leader does it alone. The others wait a block at a time, never long."""
        team = self.chunker.engine.team
        for i in range(team.exchange([len(damaged)])[0, 0]):
            with team.together():
                if writer:
                    lots = writer.members_of(damaged[i])
                    chunks = [x for lot in lots for x in self.chunker.chunks(lot)]
                    writer.repair(damaged[i], chunks)
