"""Digests of the inputs that a run has used, one for each block of rows."""

import hashlib
from collections.abc import Sequence

import numpy as np

from ..serialise.leaves import as_bytes
from ..tracing.inputs import pieces

SIZE = 16


class InputDigests:
    """Takes rows in order, in pieces of any size. The last block may be unfinished."""

    def __init__(self, block: int):
        self._block = block
        self._done = 0
        self._states = []
        self._digests = bytearray()

    def add(self, rows: Sequence[np.ndarray]) -> None:
        count = len(rows[0]) if rows else 0
        for index, span in pieces(self._done, self._done + count, self._block):
            if index * SIZE == len(self._digests):
                self._states = [hashlib.sha256() for _ in rows]
            for state, leaf in zip(self._states, rows):
                state.update(as_bytes(leaf[span]).data)
            # Each leaf has its own state, so the digest does not depend on the pieces.
            joined = b"".join(state.digest() for state in self._states)
            self._digests[index * SIZE :] = hashlib.sha256(joined).digest()[:SIZE]
        self._done += count

    def to_array(self) -> np.ndarray:
        return np.array(self._digests, np.uint8).reshape(-1, SIZE)
