"""The memory that a run needs, and a run that is kept there."""

import math
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from shardwise._machine import available_memory

from ..serialise.leaves import LeafType
from .records import Chunk, Rows
from .statistics import Statistics


def require_room(
    inputs: Sequence[LeafType],
    outputs: Sequence[LeafType],
    n: int,
    devices: int,
    keep: bool,
) -> None:
    """Refuse a run that cannot fit in memory, from its shapes alone."""
    row = sum(leaf.nbytes for leaf in outputs)
    chunk = devices * (row + sum(leaf.nbytes for leaf in inputs)) * min(n, 1)
    # In float64: a mean, a variance, an error, and two sums at each level of the tree.
    values = sum(math.prod(leaf.shape) for leaf in outputs if not leaf.is_key)
    statistics = 8 * values * (3 + 2 * n.bit_length()) + 4 * row
    limit = available_memory() * 0.9
    if chunk + statistics > limit:
        raise MemoryError(
            "One member's inputs and outputs, with the statistics of those outputs, "
            f"need {(chunk + statistics) / 2**30:,.1f} GiB, which is more memory than "
            "this process can have. Make `member` take or return less, or use "
            "`ensemble`, which keeps no statistics."
        )
    if keep and chunk + statistics + n * row > limit:
        raise _too_many(n, row)


class MemoryRecord:
    """The statistics, failures and outputs of a run that has no store."""

    def __init__(self, leaves: Sequence[LeafType], n: int, keep: bool):
        self.statistics = Statistics(leaves)
        self._leaves = leaves
        self._rows = _allocate(leaves, n) if keep else None
        # Compressed bitmaps stay small whether failures are rare or the rule.
        self._failures: list[tuple[int, bytes]] = []

    def append(self, chunk: Chunk) -> None:
        for kept, rows in zip(self._rows or (), chunk.outputs):
            kept[chunk.start : chunk.start + len(rows)] = rows
        if chunk.failed.any():
            bitmap = zlib.compress(np.packbits(chunk.failed).data, 1)
            self._failures.append((chunk.start, bitmap))
        self.statistics.add(chunk.outputs, chunk.failed)

    def outputs(self) -> list[Rows] | None:
        if self._rows is None:
            return None
        done = self.statistics.done
        return [leaf.wrap(rows[:done]) for leaf, rows in zip(self._leaves, self._rows)]

    def failures(self) -> Iterator[np.ndarray]:
        for start, bitmap in self._failures:
            bits = np.unpackbits(np.frombuffer(zlib.decompress(bitmap), np.uint8))
            yield start + np.flatnonzero(bits)


def _allocate(leaves: Sequence[LeafType], n: int) -> list[np.ndarray]:
    try:
        return [np.empty((n, *leaf.data_shape), leaf.dtype) for leaf in leaves]
    except MemoryError:
        raise _too_many(n, sum(leaf.nbytes for leaf in leaves)) from None


def _too_many(n: int, row_bytes: int) -> MemoryError:
    return MemoryError(
        f"The outputs of {n:,} members need {n * row_bytes / 2**30:,.1f} GiB, which is "
        "more memory than this process can have. Pass keep=False to keep only the "
        "statistics, or store=PATH to write the outputs to disk."
    )
