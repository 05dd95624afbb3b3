"""A run on several processes. Each computes a share alone, and then all are merged."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..members import Members
from ..places import Place
from ..results.goal import Goal
from ..results.memory import MemoryRecord
from ..results.records import Chunk
from ..results.statistics import Statistics
from ..serialise import archive
from ..serialise.leaves import as_bytes
from .chunks import Chunker
from .overlap import overlap
from .parts import Outbox, Part
from .progress import Interrupt, Show
from .pulse import Pulse
from .shares import Dealer
from .sizing import MOST_BYTES

if TYPE_CHECKING:
    from ..store import Deputy, StoreWriter

_Note = Callable[[list[np.ndarray]], None]


class _Taker(NamedTuple):
    """What rounds need of a record. `note` gets inputs, and then `take` their parts."""

    no_statistics: Callable[[], Statistics]
    deputy: "Deputy | None"
    note: _Note | None
    take: Callable[[Iterable[Part]], None]


class Rounds:
    """Every process of the team makes one, and calls the same one of its methods.

    Those return whether any process had Ctrl-C.
    """

    def __init__(
        self,
        chunker: Chunker,
        goal: Goal,
        keep: bool,
        interrupt: Interrupt,
        show: Show,
    ):
        self._chunker, self._goal, self._keep = chunker, goal, keep
        self._interrupt, self._show = interrupt, show
        self._recipe, self._team = chunker.engine.recipe, chunker.engine.team
        self._done = 0

    def into_memory(self, record: MemoryRecord) -> bool:
        """Each process gets the whole record."""
        statistics, dealer = record.statistics, self._dealer(timed=self._keep)

        def take(parts: Iterable[Part]) -> None:
            for part in parts:
                for chunk in part.pieces():
                    assert isinstance(chunk, Chunk)
                    record.insert(chunk)
                statistics.merge(part.statistics)
            self._show(statistics)

        while not self._is_stopped() and (members := self._goal.next(statistics)):
            self._run(members, dealer, _Taker(statistics.empty, None, None, take))
        return self._is_stopped()

    def into_store(self, place: Place, writer: "StoreWriter | None") -> bool:
        """Each process writes its own rows. The leader has the writer, and commits."""
        from ..store import Deputy

        team, dealer = self._team, self._dealer(timed=True)
        self._done = writer.statistics.done if writer else 0
        committing: list[Future[None]] = []

        def wait() -> None:
            while committing:
                committing.pop().result()

        def note(rows: list[np.ndarray]) -> None:
            if writer:
                wait()
                writer.note_inputs(rows)

        def take(parts: Iterable[Part]) -> None:
            if writer:
                wait()
                _hand_in(parts, writer)
                self._show(writer.statistics)
                committing.append(pool.submit(writer.checkpoint))

        with ThreadPoolExecutor(1, "shardwise") as pool:
            while not self._is_stopped() and (lot := self._next_lot(writer)):
                members, brief = lot
                with contextlib.ExitStack() as stack:
                    with team.together():
                        deputy = Deputy(place, brief)
                        stack.callback(deputy.close)
                    taker = _Taker(deputy.no_statistics, deputy, note, take)
                    self._run(members, dealer, taker)
                with team.together():
                    wait()
        return self._is_stopped()

    def _is_stopped(self) -> bool:
        return bool(self._team.exchange([self._interrupt.is_set()]).any())

    def _dealer(self, *, timed: bool) -> Dealer:
        chunker, total = self._chunker, self._goal.n * self._recipe.grid.points
        least = int(self._team.exchange([chunker.chunk or chunker.filling]).max())
        # All are compared after their round, but most mistakes show in the first rows.
        self._compare_inputs(range(min(least, total)), lambda first, rows: None)
        # Members that differ only in their keys cost alike.
        alike = self._recipe.grid.replicated and not self._recipe.inputs.given
        return Dealer(self._team.weights, total, least, alike=alike, timed=timed)

    def _next_lot(
        self, writer: "StoreWriter | None"
    ) -> tuple[Members, archive.Contents] | None:
        """The leader's next members, and its brief: only it has the statistics."""
        content = b""
        with self._team.together():
            if writer and (members := writer.next()):
                header, arrays = writer.brief(members)
                takes_part = np.zeros(members.total, bool)
                takes_part[members.points] = True
                header = header | {"span": [members.span.start, members.span.stop]}
                content = archive.pack(header, arrays | {"points": takes_part})
                content = zlib.compress(content, 1)
        if not (content := self._team.share(content)[0]):
            return None
        header, arrays = archive.unpack(zlib.decompress(content))
        points, total = np.flatnonzero(arrays["points"]), len(arrays["points"])
        none = Members.of(points, range(0), total)
        return Members(range(*header["span"]), none.points, total), (header, arrays)

    def _run(self, members: Members, dealer: Dealer, taker: _Taker) -> None:
        team, leaves, deputy = self._team, self._recipe.leaves, taker.deputy
        all_write = deputy and team.exchange([deputy.may_write]).all()
        row_bytes = sum(x.nbytes for x in leaves) if self._keep and not all_write else 0
        finished: list[tuple[bytes, Members]] = []

        def take() -> None:
            if finished:
                taker.take(Part(*each, leaves) for each in finished)
                finished.clear()

        def work(share: Members, outbox: Outbox, pulse: Pulse) -> bytes:
            take()  # Here, the others hear of an error without one more exchange.
            return self._compute(share, outbox, pulse)

        while members:
            shares = dealer.deal(members, row_bytes)
            own = shares[team.rank]
            outbox = Outbox(own, taker.no_statistics(), self._keep, deputy)
            pulse = Pulse(team, self._interrupt, outbox.count)
            contents = pulse.share(functools.partial(work, own, outbox, pulse))
            for content, share, done in zip(contents, shares, pulse.done):
                finished.append((content, share[:done]))
                if done < len(share):  # What follows a gap is lost.
                    break
            count = sum(len(share) for _, share in finished)
            self._take_inputs(members.span[:count], taker.note)
            self._done += count
            if pulse.is_stopped:
                break
            dealer.update(shares, pulse.seconds)
            members = members[count:]
        with team.together():
            take()

    def _compute(self, share: Members, outbox: Outbox, pulse: Pulse) -> bytes:
        def record(chunk: Chunk) -> None:
            outbox.append(chunk)
            done = self._done + outbox.count() + sum(pulse.done[1:])
            # Until the first merge, the best estimate at hand is this process's own.
            self._show(None if self._done else outbox.statistics, done)

        if share:
            chunks = self._interrupt.cutting(self._chunker.chunks(share))
            overlap(chunks, record, pulse.should_stop)
        return outbox.pack()

    def _take_inputs(self, span: range, also: _Note | None) -> None:
        """Every process reads all the rows, so that it can replay any member."""

        def note(first: int, rows: list[np.ndarray]) -> None:
            self._recipe.inputs.remember(first, rows)
            if also:
                also(rows)

        self._compare_inputs(span, note)

    def _compare_inputs(
        self, span: range, note: Callable[[int, list[np.ndarray]], None]
    ) -> None:
        inputs, checksum = self._recipe.inputs, 0
        if not inputs.leaves:
            return
        step = max(MOST_BYTES // max(sum(x.nbytes for x in inputs.leaves), 1), 1)
        with self._team.together():
            for first in span[::step]:
                note(first, rows := inputs.read(first, min(first + step, span.stop)))
                for leaf in rows:
                    checksum = zlib.crc32(as_bytes(leaf).data, checksum)
        self._team.require_same({"inputs": [checksum.to_bytes(4)]})


def _hand_in(parts: Iterable[Part], writer: "StoreWriter") -> None:
    for part in parts:
        for piece in part.pieces():
            if isinstance(piece, Chunk):
                writer.insert(piece)
            else:
                writer.adopt(*piece)
        writer.statistics.merge(part.statistics)
