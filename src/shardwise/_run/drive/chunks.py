"""Computing a range of members, a chunk at a time."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from shardwise._jaxpr.types import PyTree
from shardwise._machine import available_cores, available_memory
from shardwise._regions import MemberError

from ..results.records import Chunk
from ..serialise.leaves import as_bytes, blank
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
    return Chunk(chunks[0].start, *_concatenate([chunk[1:] for chunk in chunks]))


def _concatenate(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *rows: np.concatenate(rows), *trees)


class Chunker(NamedTuple):
    """Cuts ranges of members into chunks of `chunk`, or of sizes that it chooses."""

    engine: Engine
    chunk: int | None
    record: bool

    def chunks(self, members: range) -> Iterator[Chunk]:
        """Every process of the engine's team must take the same chunks."""
        if (chunk := self.chunk) is None:
            return self._timed(members)
        size, starts = self._padded(min(chunk, len(members))), range(len(members))
        return (self._compute(members[i : i + chunk], size) for i in starts[::chunk])

    def _timed(self, members: range) -> Iterator[Chunk]:
        engine, code = self.engine, self.engine.code
        leaves = [*engine.recipe.inputs.leaves, *engine.recipe.leaves]
        first = self._agreed(_LANES * max(available_cores(), engine.devices))
        # On lanes, fewer members than fill them all would take just as long.
        least = first if engine.reproducible else 1
        row_bytes = sum(leaf.nbytes for leaf in leaves)
        sizer = Sizer(engine.devices, first, least, row_bytes, len(members))
        budget = available_memory() // 4
        held: list[Chunk] = []
        held_seconds = 0.0
        while members:
            size = engine.size_for(len(members[: sizer.size]), sizer.size)
            too_big = engine.working_memory(size) > budget
            if self._agreed(too_big) and sizer.shrink():
                continue
            start = time.perf_counter()
            held.append(self._compute(members[: sizer.size], sizer.size))
            seconds = time.perf_counter() - start
            members = members[sizer.size :]
            sizer.update(seconds, len(members), code.by_size, code.compile_seconds)
            sizer.size = self._agreed(sizer.size)

            # Recording has a fixed cost, so quick chunks are handed over together.
            held_seconds += seconds
            has_room = members.start - held[0].start + sizer.size <= sizer.most
            may_wait = has_room and held_seconds < QUICK_SECONDS
            if not (members and self._agreed(may_wait)):
                yield join(held)
                held, held_seconds = [], 0.0

    def _agreed(self, value: int) -> int:
        """The leader's value: processes differ in their clocks and their memory."""
        return int(self.engine.team.exchange([value])[0, 0])

    def _compute(self, members: range, size: int) -> Chunk:
        recipe, team = self.engine.recipe, self.engine.team
        with team.together():
            inputs = recipe.inputs.read(members.start, members.stop)
        if inputs:
            team.require_same({"inputs": (as_bytes(x).data for x in inputs)})
        try:
            outputs, valid, raised = self._attempt(members, inputs, size)
        finally:
            recipe.journal.clear()
        if raised.any():
            outputs = [_blanked(rows, raised) for rows in outputs]
        return Chunk(members.start, inputs, outputs, raised | ~valid)

    def _attempt(self, members: range, inputs: list[np.ndarray], size: int) -> Batch:
        engine = self.engine
        if 0 < (rest := engine.left_over(len(members))) < len(members):
            return self._in_parts(members, inputs, len(members) - rest)
        try:
            batch = engine.compute(members, inputs, size)
        except (MemberError, CallbackError):
            # Other processes cannot be told to retry from the middle of a computation.
            if not engine.team.alone:
                raise
            batch = self._isolate(members, inputs)
            if not batch.raised.any():  # No member fails alone, so none is to blame.
                raise
        if batch.raised.any() and not self.record:
            at = int(batch.raised.argmax())
            self._raise(members[at], [x[at : at + 1] for x in inputs])
        return batch

    def _isolate(self, members: range, inputs: list[np.ndarray]) -> Batch:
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

    def _in_parts(self, members: range, inputs: list[np.ndarray], step: int) -> Batch:
        spans = [slice(at, at + step) for at in range(0, len(members), step)]
        parts = [
            self._attempt(members[span], [x[span] for x in inputs], self._padded(step))
            for span in spans
        ]
        return _concatenate(parts)

    def _padded(self, members: int) -> int:
        return -(-members // self.engine.devices) * self.engine.devices

    def _raise(self, index: int, row: list[np.ndarray]) -> None:
        remedy = 'To list such members in `failed` and go on, pass on_error="record".'
        self.engine.recipe.journal.rewind()
        try:
            self.engine.alone(index, row)
        except RuntimeError as error:
            raise RuntimeError(f"{error}\n{remedy}") from error.__cause__
        # Off the lanes, a member alone may round differently, and succeed.
        raise RuntimeError(f"In this run, member {index} raised an error. {remedy}")


def _blanked(rows: np.ndarray, raised: np.ndarray) -> np.ndarray:
    """What a member computes after its error means nothing, so do not keep it."""
    rows = rows.copy()
    rows[raised] = blank(rows.dtype)
    return rows
