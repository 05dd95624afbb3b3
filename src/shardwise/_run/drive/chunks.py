"""Computing some members, a chunk at a time."""

import dataclasses
import functools
import time
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from shardwise._jaxpr.types import PyTree
from shardwise._machine import available_cores, available_memory
from shardwise._regions import MemberError

from ..members import Members
from ..results.records import Chunk
from ..serialise.leaves import blank
from .engine import Batch, CallbackError, Engine
from .sizing import QUICK_SECONDS, Sizer

# The most members that one core runs side by side.
_LANES = 32
# A chunk that failed is retried in parts whose size is a power of this, since each
# size costs a compilation.
_RETRY_PARTS = 16


def join(chunks: Sequence[Chunk]) -> Chunk:
    """One chunk from several that follow each other."""
    if len(chunks) == 1:
        return chunks[0]
    first, last = chunks[0].members, chunks[-1].members
    members = dataclasses.replace(first, span=range(first.span.start, last.span.stop))
    return Chunk(members, *_concatenate([chunk[1:] for chunk in chunks]))


def _concatenate(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *rows: np.concatenate(rows), *trees)


class Chunker:
    """Cuts members into chunks of `chunk`, or of sizes that it chooses.

    With `staged`, members come in many lots of any length, which share a few sizes.
    """

    def __init__(
        self, engine: Engine, chunk: int | None, *, record: bool, staged: bool
    ):
        self.engine, self.chunk = engine, chunk
        self.record, self.staged = record, staged
        self._working_memory = functools.cache(engine.working_memory)
        self._budget = available_memory() // 4
        self._sizer: Sizer | None = None

    @property
    def filling(self) -> int:
        """How many members fill every core's lanes."""
        return _LANES * max(available_cores(), self.engine.devices)

    def chunks(self, members: Members) -> Iterator[Chunk]:
        if self.chunk is None:
            return self._timed(members)
        return self._fixed(members, self.chunk)

    def _fixed(self, members: Members, chunk: int) -> Iterator[Chunk]:
        size = self._padded(self._reusable(len(members), chunk))
        while members:
            count = self._count(len(members), chunk)
            yield self._compute(members[:count], size)
            members = members[count:]

    def _timed(self, members: Members) -> Iterator[Chunk]:
        engine, code = self.engine, self.engine.code
        if self._sizer is None:
            sizer = self._sizer = self._new_sizer(len(members))
        else:
            sizer = self._sizer
            sizer.resume(len(members), code.by_size, code.compile_seconds)
        held: list[Chunk] = []
        held_seconds = 0.0
        while members:
            count = self._count(len(members), sizer.size)
            ran = engine.size_for(count, sizer.size)
            if self._working_memory(ran) > self._budget and sizer.shrink():
                continue
            start = time.perf_counter()
            try:
                held.append(self._compute(members[:count], sizer.size))
            except KeyboardInterrupt:  # Only the chunk in flight is lost.
                if held:
                    yield join(held)
                raise
            seconds = time.perf_counter() - start
            members = members[count:]
            sizer.update(seconds, len(members), code.by_size, code.compile_seconds, ran)

            # Recording has a fixed cost, so quick chunks are handed over together.
            held_seconds += seconds
            waiting = members.span.start - held[0].members.span.start
            has_room = waiting + sizer.size <= sizer.most
            if not (members and has_room and held_seconds < QUICK_SECONDS):
                yield join(held)
                held, held_seconds = [], 0.0

    def _new_sizer(self, members: int) -> Sizer:
        engine = self.engine
        leaves = [*engine.recipe.inputs.leaves, *engine.recipe.leaves]
        first = self.filling
        # On lanes, fewer members than fill them all would take just as long.
        least = first if engine.reproducible else 1
        row_bytes = sum(leaf.nbytes for leaf in leaves)
        expected = max(members, first) if self.staged else members
        return Sizer(engine.devices, first, least, row_bytes, expected)

    def _reusable(self, members: int, chunk: int) -> int:
        """The size at which to run a lot in chunks of at most `chunk`."""
        return min(chunk, 1 << (members - 1).bit_length() if self.staged else members)

    def _count(self, left: int, size: int) -> int:
        """How many members go in the next chunk."""
        # Members with effects cannot be padded, so each count would be compiled.
        if left < size and self.staged and self.engine.recipe.has_effects:
            return 1 << (left.bit_length() - 1)
        return min(left, size)

    def _compute(self, members: Members, size: int) -> Chunk:
        recipe = self.engine.recipe
        inputs = recipe.inputs.read(members.span.start, members.span.stop)
        try:
            outputs, valid, raised = self._attempt(members, inputs, size)
        finally:
            recipe.journal.clear()
        if raised.any():
            outputs = [_blanked(rows, raised) for rows in outputs]
        return Chunk(members, inputs, outputs, raised | ~valid)

    def _attempt(self, members: Members, inputs: list[np.ndarray], size: int) -> Batch:
        engine = self.engine
        if 0 < (rest := engine.left_over(len(members))) < len(members):
            return self._in_parts(members, inputs, len(members) - rest)
        try:
            batch = engine.compute(members, inputs, size)
        except (MemberError, CallbackError):
            batch = self._isolate(members, inputs)
            if not batch.raised.any():  # No member fails alone, so none is to blame.
                raise
        if batch.raised.any() and not self.record:
            at = int(batch.raised.argmax())
            self._raise(members[at : at + 1], [x[at : at + 1] for x in inputs])
        return batch

    def _isolate(self, members: Members, inputs: list[np.ndarray]) -> Batch:
        """A host callback that raises ends its whole batch, so retry that in parts."""
        if len(members) == 1:
            leaves = self.engine.recipe.leaves
            outputs = [np.zeros((1, *x.data_shape), x.dtype) for x in leaves]
            return Batch(outputs, valid=np.zeros(1, bool), raised=np.ones(1, bool))
        self.engine.recipe.journal.rewind()
        step = 1
        while step * _RETRY_PARTS < len(members):
            step *= _RETRY_PARTS
        return self._in_parts(members, inputs, step)

    def _in_parts(self, members: Members, inputs: list[np.ndarray], step: int) -> Batch:
        spans = [slice(at, at + step) for at in range(0, len(members), step)]
        parts = [
            self._attempt(members[span], [x[span] for x in inputs], self._padded(step))
            for span in spans
        ]
        return _concatenate(parts)

    def _padded(self, members: int) -> int:
        return -(-members // self.engine.devices) * self.engine.devices

    def _raise(self, member: Members, row: list[np.ndarray]) -> None:
        remedy = 'To list such members in `failed` and go on, pass on_error="record".'
        self.engine.recipe.journal.rewind()
        try:
            self.engine.alone(member, row)
        except RuntimeError as error:
            raise RuntimeError(f"{error}\n{remedy}") from error.__cause__
        # Off the lanes, a member alone may round differently, and succeed.
        index = self.engine.recipe.grid.show_member(*member.first)
        raise RuntimeError(f"In this run, member {index} raised an error. {remedy}")


def _blanked(rows: np.ndarray, raised: np.ndarray) -> np.ndarray:
    """What a member computes after its error means nothing, so do not keep it."""
    rows = rows.copy()
    rows[raised] = blank(rows.dtype)
    return rows
