"""What a process makes of its share of the members, and sends to the others."""

import dataclasses
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..members import Members
from ..results.records import Chunk
from ..results.statistics import Statistics
from ..serialise import archive
from ..serialise.leaves import LeafType, as_bytes

if TYPE_CHECKING:
    from ..store import Deputy


class Written(NamedTuple):
    """Members whose blocks are in the store already, and the checksums of those."""

    members: Members
    checksums: np.ndarray


class Outbox:
    """Takes the chunks of a share, and holds only what must travel.

    That is the statistics, and the rows that no deputy writes. Without `keep` those are
    only the flags of failure, which a store needs even where none is set.
    """

    def __init__(
        self,
        share: Members,
        statistics: Statistics,
        keep: bool,
        deputy: "Deputy | None",
    ):
        self.statistics = statistics
        self._share, self._keep, self._deputy = share, keep, deputy
        self._own = deputy.own(share) if deputy else share.span[:0]
        self._spans: list[tuple[int, int]] = []
        self._arrays: dict[str, np.ndarray] = {}

    def count(self) -> int:
        return self.statistics.done

    def append(self, chunk: Chunk) -> None:
        first = chunk.members.span.start
        start, stop = (max(x - first, 0) for x in (self._own.start, self._own.stop))
        self._hold(_part_of(chunk, slice(start)))
        if self._deputy and (own := _part_of(chunk, slice(start, stop))).members:
            self._deputy.write(own)
        self._hold(_part_of(chunk, slice(stop, None)))
        chunk.add_to(self.statistics)

    def pack(self) -> bytes:
        reached = self._share.span.start + self.statistics.done
        written = range(self._own.start, min(self._own.stop, reached))
        if self._deputy and written:
            members = dataclasses.replace(self._share, span=written)
            self._arrays["checksums"] = self._deputy.receipt(members)
        header = {"spans": self._spans, "written": [written.start, written.stop]}
        return archive.pack(header, self.statistics.to_arrays() | self._arrays)

    def _hold(self, chunk: Chunk) -> None:
        if not (chunk.members and (self._keep or self._deputy or chunk.failed.any())):
            return
        at = f"chunks/{len(self._spans)}"
        self._spans.append((chunk.members.span.start, chunk.members.span.stop))
        flags = zlib.compress(np.packbits(chunk.failed).data, 1)
        self._arrays[f"{at}/failed"] = np.frombuffer(flags, np.uint8)
        for i, rows in enumerate(chunk.outputs if self._keep else ()):
            # A copy lets the rest of the chunk go. NumPy's files know no bfloat16.
            self._arrays[f"{at}/{i}"] = as_bytes(rows).copy()


class Part:
    """What an outbox packed: the first members of a share, or all of them."""

    def __init__(self, content: bytes, members: Members, leaves: Sequence[LeafType]):
        self._header, self._arrays = archive.unpack(content)
        self._leaves = leaves
        self.statistics = Statistics.from_arrays(leaves, self._arrays)
        self._members = members

    def pieces(self) -> Iterator[Chunk | Written]:
        """In order of number."""
        spans: list[tuple[int, int, int | None]]
        spans = [(*span, at) for at, span in enumerate(self._header["spans"])]
        if "checksums" in self._arrays:
            spans.append((*self._header["written"], None))
        for start, stop, at in sorted(spans):
            members = dataclasses.replace(self._members, span=range(start, stop))
            if at is None:
                yield Written(members, self._arrays["checksums"])
            else:
                yield self._chunk(members, f"chunks/{at}")

    def _chunk(self, members: Members, at: str) -> Chunk:
        flags = np.frombuffer(zlib.decompress(self._arrays[f"{at}/failed"].data), "u1")
        failed = np.unpackbits(flags, count=len(members)).view(bool)
        outputs = [
            self._arrays[name].view(leaf.dtype).reshape(len(members), *leaf.data_shape)
            for i, leaf in enumerate(self._leaves)
            if (name := f"{at}/{i}") in self._arrays
        ]
        return Chunk(members, [], outputs, failed)


def _part_of(chunk: Chunk, rows: slice) -> Chunk:
    outputs = [x[rows] for x in chunk.outputs]
    return Chunk(chunk.members[rows], [], outputs, chunk.failed[rows])
