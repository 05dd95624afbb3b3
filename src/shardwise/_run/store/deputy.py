"""Writing some blocks of a store for the process that holds its lock."""

import numpy as np

from ..members import Members
from ..places import Place
from ..results.records import Chunk
from ..serialise import archive
from .blocks import BlockWriter, explaining_failure
from .reader import Store


def brief(store: Store, token: str | None, members: Members) -> archive.Contents:
    """All that a deputy must know, as its own view of the files may lag."""
    first = min(store.layout.first_block(members).number, store.checksums.shape[1])
    header = {"manifest": store.manifest, "token": token, "first": first}
    return header, {"done": store.done_at, "checksums": store.checksums[:, first:]}


class Deputy:
    """Writes blocks that no other process has members of. They count once adopted."""

    def __init__(self, place: Place, brief: archive.Contents):
        header, arrays = brief
        self._store = store = Store(place, header["manifest"])
        store.done_at = arrays["done"].copy()
        store.checksums = np.pad(arrays["checksums"], [(0, 0), (header["first"], 0)])
        self.no_statistics = store.no_statistics
        token = header["token"]
        self._staged = place.transaction(token or "")
        self._blocks = BlockWriter(store, self._staged)
        # A process that may only read the store leaves the writing to the leader.
        self.may_write = token is not None and place.accepts(token)

    def own(self, share: Members) -> range:
        """The positions in a share of the members that this one should write."""
        return self._store.layout.interior(share) if self.may_write else share.span[:0]

    def write(self, chunk: Chunk) -> None:
        with explaining_failure(self._store.place):
            self._blocks.insert(chunk)
            self._staged.commit()

    def receipt(self, members: Members) -> np.ndarray:
        """Finish writing some members, and give what the leader needs to adopt them."""
        with explaining_failure(self._store.place):
            self._blocks.flush()
            self._staged.commit()
        return self._blocks.checksums(members)

    def close(self) -> None:
        self._staged.close()
