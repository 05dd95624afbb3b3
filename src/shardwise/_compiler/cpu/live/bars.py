"""Draws a bar for each meter that calls add to."""

import contextlib
import itertools
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from ctypes import Structure
from dataclasses import dataclass

from tqdm import TqdmWarning, tqdm

from ..abi import METERS
from .control import Control

# The name of the meter that has no bar of its own, and only ever grows.
TALLY = ""
_FORMAT = "{l_bar}{bar}| [{elapsed}<{remaining}]"
_STEPS = 10_000
_ALMOST = 0.994  # tqdm rounds, and only the end of a call is 100%.
# After so many calls in a row that were too quick to watch, no more of those are drawn.
_QUICK_CALLS = 5
_PATIENCE = 0.2  # seconds


def has_audience() -> bool:
    """Whether a bar would go to a terminal or a notebook."""
    # Importing IPython is slow, and a notebook has done so already.
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    try:
        return hasattr(shell, "kernel") or getattr(sys.stderr, "isatty", bool)()
    except ValueError:  # The stream is closed.
        return False


def bar_class() -> type[tqdm]:
    if "tqdm.auto" not in sys.modules:
        with warnings.catch_warnings():
            # Without ipywidgets, a notebook gets the text bar, which serves as well.
            warnings.simplefilter("ignore", TqdmWarning)
            import tqdm.auto
    import tqdm.auto

    return tqdm.auto.tqdm


@dataclass
class _Gauge:
    """The host's side of a meter."""

    name: str
    meter: Structure
    bar: tqdm | None = None
    was_touched: bool = False
    abandoned: bool = False
    quick_calls: int = 0

    def update(self, running: bool, ticking: bool) -> None:
        meter = self.meter
        if self.abandoned:
            meter.done = meter.touched = 0
            self.abandoned = self.was_touched = False
            self.close()
        if (ended := meter.ended) > meter.drawn:
            try:
                self._end()
            finally:
                meter.drawn, self.was_touched = ended, False
        elif ticking:
            touched, meter.touched = bool(meter.touched), 0
            # What a failed call has left is no reason to open a bar.
            self._tick(touched and (running or self.was_touched), running or touched)
            self.was_touched = touched

    def _tick(self, under_way: bool, busy: bool) -> None:
        meter = self.meter
        if under_way or self.bar is not None:
            self.quick_calls = meter.hurried = 0
            if self.bar is None:
                self._open()
        elif not busy:
            self.quick_calls = meter.hurried = meter.done = 0
        if (bar := self.bar) is not None:
            bar.update(max(int(min(meter.done, _ALMOST) * _STEPS) - bar.n, 0))

    def _open(self) -> None:
        if has_audience():
            # The watcher sets the pace, and the time is redrawn even with no progress.
            self.bar = bar_class()(
                desc=self.name, total=_STEPS, bar_format=_FORMAT, miniters=0
            )

    def _end(self) -> None:
        if self.bar is None and not self.meter.hurried:
            self.quick_calls += 1
            self.meter.hurried = self.quick_calls >= _QUICK_CALLS
            self._open()
        if self.bar is not None:
            self.bar.n = _STEPS
        self.close()

    def close(self) -> None:
        bar, self.bar = self.bar, None
        if bar is not None:
            bar.close()


class Bars:
    """Only `update` waits for tqdm, whose lock a Ctrl-C can leave taken for good."""

    def __init__(self, control: Control) -> None:
        self._block = control.block
        self._gauges: dict[int, _Gauge] = {}
        self._numbers = itertools.cycle(range(2, METERS))
        self._followers: list[Callable[[float], None]] = []
        self._naming, self._drawing = threading.RLock(), threading.RLock()
        # A program from another process has meters that nobody here draws.
        for meter in self._block.meters:
            meter.hurried = 1

    @property
    def in_use(self) -> bool:
        return bool(self._gauges or self._followers)

    @property
    def any_open(self) -> bool:
        return any(gauge.bar is not None for gauge in [*self._gauges.values()])

    def number(self, name: str) -> int:
        """The meter for a name. If they run out, an old program shows a newer name."""
        if name == TALLY:
            return 1
        with self._naming:
            for number, gauge in self._gauges.items():
                if gauge.name == name:
                    return number
            meter = self._block.meters[number := next(self._numbers)]
            meter.drawn, meter.hurried = meter.ended, 0
            gauge = self._gauges.setdefault(number, _Gauge(name, meter))
            gauge.name, gauge.quick_calls = name, 0
            return number

    @property
    def tally(self) -> float:
        return self._block.meters[1].done

    @contextlib.contextmanager
    def following(self, follower: Callable[[float], None]) -> Iterator[None]:
        """Shows the tally to `follower` while kernels run, and perhaps once after."""
        self._followers.append(follower)
        try:
            yield
        finally:
            self._followers.remove(follower)

    def update(self, ticking: bool) -> None:
        with self._drawing:
            # Nobody is there to tell that a terminal has gone.
            for follower in [*self._followers] if ticking else ():
                with contextlib.suppress(OSError, ValueError):
                    follower(self.tally)
            for gauge in [*self._gauges.values()]:
                with contextlib.suppress(OSError, ValueError):
                    gauge.update(bool(self._block.running), ticking)

    def abandon(self) -> None:
        """Leaves every bar where it is, since its call has failed."""
        gauges = [x for x in [*self._gauges.values()] if x.bar is not None]
        gauges = [x for x in gauges if not x.abandoned]
        for gauge in gauges:
            gauge.abandoned = True
        # So that the traceback comes after the bar. Otherwise the next update does it.
        if gauges and self._drawing.acquire(timeout=_PATIENCE):
            try:
                self.update(False)
            finally:
                self._drawing.release()
