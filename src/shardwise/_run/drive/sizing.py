"""How many members go in a chunk. Each new size costs a compilation, so use few."""

import math
from collections.abc import Collection

# Chunks aim at this long: short enough for Ctrl-C, long enough to hide their overhead.
SECONDS = 1.0
MOST_MEMBERS = 2**20
MOST_BYTES = 2**26
# A small chunk's time is mostly overhead and noise, so it predicts only so far.
_MOST_GROWTH = 128
# The last members may take up to this many chunks of a size that is already compiled.
_MOST_TAIL_CHUNKS = 16
# If a chunk has a large fixed cost, as of reading compressed inputs or a GPU's latency,
# it aims at this many times that. Only a second size shows that cost, so one is tried
# if enough chunks are still to come.
_FIXED_COSTS = 8
_TRIAL_CHUNKS = 64
# Chunks that are quicker than this are recorded together with the next.
QUICK_SECONDS = 0.1
# About what it costs to wake the threads for a chunk, and to record it.
_HANDOVER_SECONDS = 0.005


class Sizer:
    """Chooses sizes of the form `unit * 2**k` from the time that chunks take."""

    def __init__(self, unit: int, first: int, least: int, row_bytes: int, n: int):
        self._unit = unit
        self.most = self._round(min(MOST_MEMBERS, MOST_BYTES // max(row_bytes, 1)))
        self._least = min(self._round(least), self.most)
        self._quickest = self._least_each = math.inf
        self._tried: set[int] = set()
        self.size = min(self._round(first), self.most, -(-n // unit) * unit)

    def shrink(self) -> bool:
        """Halve a size that does not fit in memory. False if it is the least."""
        before = self.size
        self.size = self.most = self._round(self.size // 2)
        self._least = min(self._least, self.size)
        return self.size < before

    def update(
        self,
        seconds: float,
        remaining: int,
        compiled: Collection[int],
        compile_seconds: float,
    ) -> None:
        """Choose the next size, given how long the last chunk took."""
        self._tried.add(self.size)
        self._quickest = min(self._quickest, seconds)
        self._least_each = min(self._least_each, seconds / self.size)
        fixed = self._quickest - min(self._tried) * self._least_each
        aim = max(SECONDS, _FIXED_COSTS * fixed)
        scale = min(aim / max(seconds, 1e-9), _MOST_GROWTH)
        ideal = self._round(min(self.size * scale, self.most, remaining))
        ideal = max(ideal, self._least)
        ready = [size for size in compiled if size <= self.most]
        if scale < 1 / 3 and ideal < self.size:
            self.size = ideal
        elif remaining < self.size:
            chunks = _MOST_TAIL_CHUNKS if fixed * _MOST_TAIL_CHUNKS < SECONDS else 1
            enough = (s for s in ready if s * chunks >= remaining)
            self.size = min(enough, default=self.size)
        elif ideal >= 4 * self.size:
            near = (s for s in ready if self.size < s <= min(2 * ideal, remaining))
            # The quickest chunk bounds what each costs whatever its size.
            overhead = min(self._quickest + _HANDOVER_SECONDS, seconds)
            pays = overhead * remaining / self.size > compile_seconds
            self.size = max(near, default=ideal if pays else self.size)
        elif len(self._tried) == 1 and remaining >= _TRIAL_CHUNKS * self.size:
            self.size = self._round(min(4 * self.size, self.most))

    def _round(self, members: float) -> int:
        return self._unit << (max(int(members) // self._unit, 1).bit_length() - 1)
