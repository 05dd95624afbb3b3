"""One call's members, from its chunker into its record."""

import collections
import contextlib
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..members import Members
from ..places import Place
from ..results.goal import Goal
from ..results.memory import MemoryRecord
from ..results.records import Chunk, Sink
from . import views
from .chunks import Chunker
from .overlap import overlap
from .progress import Interrupt, Show, deferred_interrupt, progress_bar
from .rounds import Rounds

if TYPE_CHECKING:
    from ..store import Block, Store, StoreWriter

_INSPECTING_SECONDS = 1.0


class Driver(NamedTuple):
    """One call of `run` or `sweep`.

    Several processes must agree on where to stop, so theirs has its `interrupt` from
    the start of the call. One that is alone defers Ctrl-C only while members run.
    """

    chunker: Chunker
    goal: Goal
    keep: bool
    progress: bool
    interrupt: Interrupt | None

    def into(self, record: MemoryRecord) -> bool:
        """Whether Ctrl-C was pressed."""
        with self._watching(0) as watch:
            if self.chunker.engine.team.alone:
                more = lambda: self.goal.next(record.statistics)
                return self._alone(record, more, *watch)
            return Rounds(self.chunker, self.goal, self.keep, *watch).into_memory(
                record
            )

    def into_store(self, place: Place, *, quantiles: bool, force: bool) -> "Store":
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
            views.require_same_place(team, place, writer.token if writer else "")
            self._compare_used_inputs()
            damaged = self._inspect(place, writer)
            self._repair(place, writer, damaged)
            with team.together():
                if writer:
                    writer.begin(engine.reproducible)
            done = int(team.exchange([writer.statistics.done if writer else 0])[0, 0])
            with self._watching(done) as watch:
                if writer and team.alone:
                    interrupted = self._alone(writer, writer.next, *watch)
                else:
                    rounds = Rounds(self.chunker, self.goal, self.keep, *watch)
                    interrupted = rounds.into_store(place, writer)
            with team.together():
                if writer:
                    writer.finish()
            self._stop_if_interrupted(place, interrupted)
            # Once the lock is free, another call may take the store further.
            record = views.open_store(team, place)
            with team.together():
                stack.close()
        self._stop_if_interrupted(place)
        if writer and (damaged or writer.lost_progress):
            what = (
                f"{len(damaged)} of its chunks" if damaged else "its record of progress"
            )
            message = f"The store at {place} was damaged. This run recomputed {what}."
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return record

    def _stop_if_interrupted(self, place: Place, is_known: bool = False) -> None:
        is_set = is_known or bool(self.interrupt and self.interrupt.is_set())
        if self.chunker.engine.team.exchange([is_set]).any():
            raise KeyboardInterrupt(f"Repeat the call to resume from {place}.")

    @contextlib.contextmanager
    def _watching(self, done: int) -> Iterator[tuple[Interrupt, Show]]:
        recipe, team = self.chunker.engine.recipe, self.chunker.engine.team
        most = self.goal.n * recipe.grid.points
        with (
            progress_bar(recipe, done, most, self.progress and team.leads) as show,
            deferred_interrupt() as own,
        ):
            yield self.interrupt or own, show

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

    def _compare_used_inputs(self) -> None:
        """The leader has checked them against the store, but any process may replay."""
        inputs, team = self.chunker.engine.recipe.inputs, self.chunker.engine.team
        used = int(team.exchange([inputs.remembered[0]])[0, 0])
        with team.together():
            if not team.leads:
                collections.deque(inputs.scan(used), maxlen=0)
        team.require_same({"inputs": inputs.remembered[1]})

    def _inspect(self, place: Place, writer: "StoreWriter | None") -> list["Block"]:
        """The damaged blocks. Reading all may take longer than a process can wait."""
        team, damaged = self.chunker.engine.team, []
        with contextlib.ExitStack() as stack:
            found = writer and stack.enter_context(contextlib.closing(writer.inspect()))
            while team.exchange([found is not None]).any():
                with team.together():
                    due = time.monotonic() + _INSPECTING_SECONDS
                    for block in found or ():
                        damaged += [block] if block else []
                        if time.monotonic() >= due:
                            break
                    else:
                        found = None
                self._stop_if_interrupted(place)
        return damaged

    def _repair(
        self, place: Place, writer: "StoreWriter | None", damaged: Sequence["Block"]
    ) -> None:
        """The leader does it alone. The others wait a block at a time, never long."""
        team = self.chunker.engine.team
        for i in range(team.exchange([len(damaged)])[0, 0]):
            with team.together():
                if writer:
                    lots = writer.members_of(damaged[i])
                    chunks = [x for lot in lots for x in self.chunker.chunks(lot)]
                    writer.repair(damaged[i], chunks)
            self._stop_if_interrupted(place)
