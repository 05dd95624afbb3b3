"""How members are dealt out to processes: in rounds, one stretch of them to each.

Each round costs one summary from each process, so there are few. A stretch begins at a
round number of replicates, so that its summary is a few nodes of the statistics' tree.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from ..members import Members
from .sizing import MOST_BYTES

# Where a member's cost may follow its place, this many rounds even out the work.
_UNEVEN_ROUNDS = 8
# A round is what a kill can lose, so with a store it aims at no longer than this,
# and there are several.
SECONDS = 5.0
_TIMED_ROUNDS = 4
_MOST_GROWTH = 16
# Shares may differ from their due by about this part of it.
_GRAINS = 32


class Dealer:
    """Every process has one, and tells it the same, so all cut alike."""

    def __init__(
        self,
        weights: Sequence[int],
        total: int,
        least: int,
        *,
        alike: bool,
        timed: bool,
    ):
        """A share has at least `least` members, if so many are left."""
        self._weights, self._least = weights, least
        rounds = (_TIMED_ROUNDS if timed else 1) if alike else _UNEVEN_ROUNDS
        self._due = -(-total // (rounds * len(weights)))
        self._quick = least if timed else math.inf

    def deal(self, members: Members, row_bytes: int) -> list[Members]:
        """The next round. `row_bytes` is how much of each member must travel."""
        span, width, count = members.span, len(members.points), len(self._weights)
        size = _round_down(self._due, width)
        size *= 1 + (size < self._due)
        size = max(min(size, self._quick), self._least)
        size = _round_down(
            min(size, MOST_BYTES // row_bytes) if row_bytes else size, width
        )
        start, stop = span.start, min((span.start // size + count) * size, span.stop)
        grain = _round_down((stop - start) / count / _GRAINS, width)
        cuts = [start]
        for weight in itertools.accumulate(self._weights[:-1]):
            due = start + (stop - start) * weight // sum(self._weights)
            cuts.append(min(max((due + grain // 2) // grain * grain, start), stop))
        spans = itertools.starmap(range, itertools.pairwise([*cuts, stop]))
        return [dataclasses.replace(members, span=span) for span in spans]

    def update(self, shares: Sequence[Members], seconds: float) -> None:
        """Say how long a round took."""
        if self._quick < math.inf:
            scale = SECONDS / max(seconds, 1e-3)
            fits = max(map(len, shares)) * scale
            # A short last round is mostly overhead, so only a slow one may shrink them.
            fits = max(fits, self._quick) if scale >= 1 else fits
            self._quick = min(fits, self._quick * _MOST_GROWTH)


def _round_down(members: float, width: int) -> int:
    """A power of two of whole replicates, or else of members."""
    unit = width if members >= width else 1
    return unit << (max(int(members) // unit, 1).bit_length() - 1)
