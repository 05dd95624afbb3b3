"""How processes that work apart hear that one of them must stop."""

import threading
import time
from collections.abc import Callable

from ..team import Team

# At a beat all wait for the slowest to end its chunk, so beats are many chunks apart.
_CHUNKS = 8
_LEAST_SECONDS, _MOST_SECONDS = 1.0, 30.0


class Pulse:
    """The beats of one round. Each is an exchange of a few numbers among all.

    Attributes:
        done: How many members each process had run, at the last beat.
        is_stopped: Whether some process has failed or had Ctrl-C.
        seconds: How long the round has taken the slowest.
    """

    def __init__(self, team: Team, interrupt: threading.Event, done: Callable[[], int]):
        """`done` gives this process's count."""
        self._team, self._interrupt, self._count = team, interrupt, done
        self._start = self._latest = time.perf_counter()
        self._due = self._start + _LEAST_SECONDS
        self._chunk_seconds = self.seconds = 0.0
        self._lengths: list[int] = []
        self._has_failed = self.is_stopped = False
        self.done = [0] * len(team.weights)

    def should_stop(self) -> bool:
        """Call this after each chunk."""
        self._chunk_seconds = time.perf_counter() - self._latest
        if not self._interrupt.is_set() and time.perf_counter() >= self._due:
            self._beat(is_busy=True)
        self._latest = time.perf_counter()
        return self.is_stopped or self._interrupt.is_set()

    def share(self, work: Callable[[], bytes]) -> list[bytes]:
        """What the work of each process gives. If one raises, all stop and raise."""
        try:
            content = work()
        except Exception:
            while self._beat(has_failed=True):
                pass
            with self._team.together():
                raise
        while self._beat(length=len(content)):
            pass
        if self._has_failed:
            with self._team.together():
                pass
        return self._team.share(content, self._lengths)

    def _beat(
        self, *, is_busy: bool = False, has_failed: bool = False, length: int = 0
    ) -> bool:
        """Whether any process is still busy."""
        times = time.perf_counter() - self._start, self._chunk_seconds
        flags = is_busy, has_failed, self._interrupt.is_set()
        rows = self._team.exchange(
            [self._count(), length, *flags, *(int(1e3 * x) for x in times)]
        )
        self.done, self._lengths = rows[:, :2].T.tolist()
        busy, failed, interrupted, elapsed, chunk = rows[:, 2:].max(axis=0).tolist()
        self._has_failed, self.is_stopped = bool(failed), bool(failed or interrupted)
        self.seconds = elapsed / 1e3
        pause = min(max(_CHUNKS * chunk / 1e3, _LEAST_SECONDS), _MOST_SECONDS)
        self._due = time.perf_counter() + pause
        return bool(busy)
