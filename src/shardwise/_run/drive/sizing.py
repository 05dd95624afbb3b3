"""How many members go in a chunk. Each new size costs a compilation, so use few."""

import math
from collections.abc import Collection

# Chunks aim at this long: short enough for Ctrl-C, long enough to hide their overhead.
SECONDS = 1.0
MOST_MEMBERS = 2**20
MOST_BYTES = 2**26
# A small chunk's time is mostly overhead and noise, so it predicts only so far.
_MOST_GROWTH = 128
# The last chunk is padded, and is recorded while nothing runs. So even a short run has
# about this many, unless they would be very quick.
_LEAST_CHUNKS = 8
# About the least that any chunk costs, in Python and dispatch.
_CALL_SECONDS = 0.0003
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
        self._latest_each = 0.0
        self._since_growth = 0
        self._tried: set[int] = set()
        self.size = min(self._round(first), self.most, -(-n // unit) * unit)
        # The size while members are plenty.
        self._usual = self.size

    def shrink(self) -> bool:
        """Halve a size that does not fit in memory. False if it is the least."""
        before = self.size
        self.size = self._usual = self.most = self._round(self.size // 2)
        self._least = min(self._least, self.size)
        return self.size < before

    def update(
        self,
        seconds: float,
        remaining: int,
        compiled: Collection[int],
        compile_seconds: float,
        ran: int | None = None,
    ) -> None:
        """Choose the next size, given how long the last chunk took, at size `ran`."""
        ran = ran or self.size
        self._tried.add(ran)
        self._since_growth += ran
        self._quickest = min(self._quickest, seconds)
        self._least_each = min(self._least_each, seconds / ran)
        self._latest_each = max((seconds - self._quickest) / ran, self._least_each)
        seconds = seconds if ran == self.size else self._seconds(self.size)
        self._choose(seconds, remaining, compiled, compile_seconds)

    def resume(
        self, remaining: int, compiled: Collection[int], compile_seconds: float
    ) -> None:
        """Choose the first size for a further lot of members."""
        self.size = self._usual
        self._choose(self._seconds(self.size), remaining, compiled, compile_seconds)

    @property
    def _fixed(self) -> float:
        return self._quickest - min(self._tried) * self._least_each

    def _seconds(self, size: int) -> float:
        return max(self._fixed, _CALL_SECONDS) + size * self._latest_each

    def _choose(
        self,
        seconds: float,
        remaining: int,
        compiled: Collection[int],
        compile_seconds: float,
    ) -> None:
        aim = max(SECONDS, _FIXED_COSTS * self._fixed)
        scale = min(aim / max(seconds, 1e-9), _MOST_GROWTH)
        quick = self.size * aim / max(seconds, 1e-9) * QUICK_SECONDS / SECONDS
        share = min(max(remaining / _LEAST_CHUNKS, quick), remaining)
        ideal = self._round(min(self.size * scale, self.most, share))
        ideal = max(ideal, self._least)
        ready = [size for size in compiled if size <= self.most]
        if remaining < self.size and scale * self.size >= remaining / 3:
            self.size = self._for_the_last(remaining, ready, compile_seconds)
            return
        if scale < 1 / 3 and ideal < self.size:
            self.size = self._usual = ideal
        elif ideal >= 4 * self.size:
            near = (s for s in ready if self.size < s <= min(2 * ideal, remaining))
            # The quickest chunk bounds what each costs whatever its size.
            overhead = min(self._quickest + _HANDOVER_SECONDS, seconds)
            # Members may come in lots of which none pays alone, so past ones count.
            members = remaining + self._since_growth * (self.size == self._usual)
            pays = overhead * members / self.size > compile_seconds
            self.size = max(near, default=ideal if pays else self.size)
        elif len(self._tried) == 1 and remaining >= _TRIAL_CHUNKS * self.size:
            self.size = self._round(min(4 * self.size, self.most))
        if self.size > self._usual:
            self._usual, self._since_growth = self.size, 0

    def _for_the_last(
        self, members: int, ready: list[int], compile_seconds: float
    ) -> int:
        """The size that ends soonest: a padded chunk, or several smaller ones."""

        def plan(members: int, sizes: list[int]) -> tuple[float, int]:
            """The least time with some of these rising sizes, and the first size."""
            *smaller, size = sizes
            whole, rest = divmod(members, size)
            padded = (whole + bool(rest)) * self._seconds(size), size
            if not (rest and smaller):
                return padded
            seconds, first = plan(rest, smaller)
            return min(
                padded,
                (whole * self._seconds(size) + seconds, size if whole else first),
            )

        seconds, size = plan(
            members, sorted({self.size, *(s for s in ready if s < self.size)})
        )
        snug = max(
            self._round(2 * -(-members // self._unit) * self._unit - 1), self._least
        )
        pays = compile_seconds + self._seconds(snug) < seconds
        return snug if pays and snug < self.size else size

    def _round(self, members: float) -> int:
        return self._unit << (max(int(members) // self._unit, 1).bit_length() - 1)
