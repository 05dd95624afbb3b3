"""A run on several processes. Each computes a share alone, and then all are merged."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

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
from .shares import ROUNDS, Dealer
from .sizing import MOST_BYTES

if TYPE_CHECKING:
    from ..store import Deputy, StoreWriter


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
        recipe, statistics = self._recipe, record.statistics
        # Members that differ only in their keys cost alike, so one round will do.
        are_alike = recipe.grid.replicated and not recipe.inputs.given
        rounds = 1 if are_alike and not self._keep else ROUNDS
        dealer = self._dealer(rounds, timed=self._keep)
        while not self._is_stopped() and (members := self._goal.next(statistics)):
            for parts in self._rounds(members, dealer, statistics.empty, None):
                self._take_inputs(parts, None)
                with self._team.together():
                    for part in parts:
                        for chunk in part.pieces():
                            assert isinstance(chunk, Chunk)
                            record.insert(chunk)
                        statistics.merge(part.statistics)
                    self._show(statistics)
        return self._is_stopped()

    def into_store(self, place: Place, writer: "StoreWriter | None") -> bool:
        """Each process writes its own rows. The leader has the writer, and commits."""
        from ..store import Deputy

        team, dealer = self._team, self._dealer(ROUNDS, timed=True)
        self._done = writer.statistics.done if writer else 0
        while not self._is_stopped() and (lot := self._next_lot(writer)):
            members, brief = lot
            with contextlib.ExitStack() as stack:
                with team.together():
                    deputy = stack.enter_context(
                        contextlib.closing(Deputy(place, brief))
                    )
                pool = stack.enter_context(ThreadPoolExecutor(1, "shardwise"))
                committing = pool.submit(lambda: None)
                for parts in self._rounds(
                    members, dealer, deputy.no_statistics, deputy
                ):
                    with team.together():
                        committing.result()
                    self._take_inputs(parts, writer)
                    with team.together():
                        if writer:
                            _hand_in(parts, writer)
                            self._show(writer.statistics)
                            committing = pool.submit(writer.checkpoint)
                with team.together():
                    committing.result()
        return self._is_stopped()

    def _is_stopped(self) -> bool:
        return bool(self._team.exchange([self._interrupt.is_set()]).any())

    def _dealer(self, rounds: int, *, timed: bool) -> Dealer:
        chunker, total = self._chunker, self._goal.n * self._recipe.grid.points
        least = int(self._team.exchange([chunker.chunk or chunker.filling]).max())
        # All are compared after their round, but most mistakes show in the first rows.
        self._compare_inputs(range(min(least, total)), lambda first, rows: None)
        return Dealer(self._team.weights, total, least, rounds, timed)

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

    def _rounds(
        self,
        members: Members,
        dealer: Dealer,
        no_statistics: Callable[[], Statistics],
        deputy: "Deputy | None",
    ) -> Iterator[list[Part]]:
        """What each round has finished: consecutive members, from all processes."""
        team, leaves = self._team, self._recipe.leaves
        all_write = team.exchange([bool(deputy and deputy.may_write)]).all()
        row_bytes = sum(x.nbytes for x in leaves) if self._keep and not all_write else 0
        while members:
            shares = dealer.deal(members, row_bytes)
            outbox = Outbox(shares[team.rank], no_statistics(), self._keep, deputy)
            pulse = Pulse(team, self._interrupt)
            with team.together():
                content = self._compute(shares[team.rank], outbox, pulse)
            parts, contents = [], team.share(content)
            with team.together():
                for share, content in zip(shares, contents):
                    parts.append(part := Part(content, share, leaves))
                    if len(part.members) < len(share):  # What follows a gap is lost.
                        break
            yield parts
            self._done += sum(len(part.members) for part in parts)
            if pulse.is_stopped:
                return
            dealer.update(shares, pulse.seconds)
            members = members[sum(map(len, shares)) :]

    def _compute(self, share: Members, outbox: Outbox, pulse: Pulse) -> bytes:
        own = outbox.statistics

        def record(chunk: Chunk) -> None:
            outbox.append(chunk)
            # Until the first merge, the best estimate at hand is this process's own.
            self._show(
                None if self._done else own, self._done + own.done + pulse.others
            )

        try:
            if share:
                chunks = self._interrupt.cutting(self._chunker.chunks(share))
                overlap(chunks, record, lambda: pulse.should_stop(own.done))
            content = outbox.pack()
        except Exception:
            pulse.finish(own.done, has_failed=True)
            raise
        pulse.finish(own.done, has_failed=False)
        return content

    def _take_inputs(self, parts: Sequence[Part], writer: "StoreWriter | None") -> None:
        """Every process reads all the rows, so that it can replay any member."""

        def note(first: int, rows: list[np.ndarray]) -> None:
            self._recipe.inputs.remember(first, rows)
            if writer:
                writer.note_inputs(rows)

        first, last = parts[0].members.span, parts[-1].members.span
        self._compare_inputs(range(first.start, last.stop), note)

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


def _hand_in(parts: Sequence[Part], writer: "StoreWriter") -> None:
    for part in parts:
        for piece in part.pieces():
            if isinstance(piece, Chunk):
                writer.insert(piece)
            else:
                writer.adopt(*piece)
        writer.statistics.merge(part.statistics)
