"""How processes that work apart hear that one of them must stop."""

import threading
import time

from ..team import Team

# At a beat all wait for the slowest to end its chunk, so beats are many chunks apart.
_CHUNKS = 8
_LEAST_SECONDS, _MOST_SECONDS = 1.0, 30.0


class Pulse:
    """The beats of one round. Each is an exchange of a few numbers among all.

    Attributes:
        is_stopped: Whether some process has failed or had Ctrl-C.
        others: How many members the others had run at the last beat.
        seconds: How long the round has taken the slowest.
    """

    def __init__(self, team: Team, interrupt: threading.Event):
        self._team, self._interrupt = team, interrupt
        self.others = 0
        self._start = self._latest = time.perf_counter()
        self._due = self._start + _LEAST_SECONDS
        self._chunk_seconds = self.seconds = 0.0
        self.is_stopped = False

    def should_stop(self, done: int) -> bool:
        """Call this after each chunk."""
        self._chunk_seconds = time.perf_counter() - self._latest
        if not self._interrupt.is_set() and time.perf_counter() >= self._due:
            self._beat(done, is_busy=True, has_failed=False)
        self._latest = time.perf_counter()
        return self.is_stopped or self._interrupt.is_set()

    def finish(self, done: int, *, has_failed: bool) -> None:
        """Wait until all have ended their shares, or given them up."""
        while self._beat(done, is_busy=False, has_failed=has_failed):
            pass

    def _beat(self, done: int, *, is_busy: bool, has_failed: bool) -> bool:
        """Whether any process is still busy."""
        times = time.perf_counter() - self._start, self._chunk_seconds
        stop = has_failed or self._interrupt.is_set()
        rows = self._team.exchange(
            [done, is_busy, stop, *(int(1e3 * x) for x in times)]
        )
        _, is_any_busy, is_stopped, elapsed, chunk = rows.max(axis=0).tolist()
        self.is_stopped, self.seconds = bool(is_stopped), elapsed / 1e3
        pause = min(max(_CHUNKS * chunk / 1e3, _LEAST_SECONDS), _MOST_SECONDS)
        self._due = time.perf_counter() + pause
        self.others = int(rows[:, 0].sum()) - done
        return bool(is_any_busy)
