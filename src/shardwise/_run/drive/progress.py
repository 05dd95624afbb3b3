"""The progress bar, and stopping at Ctrl-C."""

import contextlib
import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Protocol, TypeVar

import numpy as np
from tqdm import tqdm

from shardwise._compiler import cpu

from ..results.statistics import Statistics
from ..serialise import names, structure
from ..tracing.recipe import Recipe

_T = TypeVar("_T")
_MANY = 1000
_ALMOST = 0.994  # tqdm rounds, and only recorded members make 100%.


class Show(Protocol):
    def __call__(self, statistics: Statistics | None, done: int | None = None) -> None:
        """Several processes know how many members are done before they merge them."""


class _Bar:
    """Members that are recorded, and what kernels have done since."""

    def __init__(self, bar: tqdm, recipe: Recipe, tally: Callable[[], float]) -> None:
        self._bar, self._recipe, self._tally = bar, recipe, tally
        self._ahead, self._lock = bar.n - tally(), threading.Lock()
        self.recorded: int = bar.n

    def show(self, statistics: Statistics | None, done: int | None = None) -> None:
        with self._lock:
            if statistics is not None:
                text = estimate(self._recipe, statistics)
                self._bar.set_postfix_str(text, refresh=False)
                done = statistics.done if done is None else done
            # Kernels also count spare slots and retries, so this starts afresh.
            self.recorded = done or 0
            self._ahead = self.recorded - self._tally()
            self._bar.n = max(self.recorded, self._bar.n)
            self._bar.update(0)

    def follow(self, tally: float) -> None:
        with self._lock:
            bar = self._bar
            # Among a few long members, parts of one count too.
            digits = 2 if bar.total < _MANY else None
            done = round(min(self._ahead + tally, bar.total * _ALMOST), digits)
            if done > bar.n:
                bar.n = done  # A sum of floats would show all its digits.
            bar.update(0)

    def end(self) -> None:
        """The bar shows what is recorded, even if `follow` is called once more."""
        with self._lock:
            self._bar.n, self._ahead = self.recorded, -math.inf


@contextlib.contextmanager
def progress_bar(recipe: Recipe, done: int, n: int, wanted: bool) -> Iterator[Show]:
    """A function that shows the statistics so far, if anyone is there to see them."""
    if not (wanted and done < n and cpu.has_audience()):
        yield lambda statistics, done=None: None
        return
    watcher, scaled = cpu.watcher(), n >= _MANY
    options = {"unit": " members", "unit_scale": scaled, "miniters": 0}
    with cpu.bar_class()(total=n, initial=done, **options) as drawn:
        bar = _Bar(drawn, recipe, lambda: watcher.bars.tally if watcher else 0)
        try:
            with watcher.bars.following(bar.follow) if watcher else nullcontext():
                yield bar.show
        finally:
            bar.end()


def estimate(recipe: Recipe, statistics: Statistics) -> str:
    """The running mean of the first scalar output, or else of the first value."""
    sizes = [0 if x.is_key else math.prod(x.shape) for x in recipe.leaves]
    candidates = [i for i, size in enumerate(sizes) if size]
    parts = []
    if candidates and not statistics.grid:  # A sweep has no one mean.
        i = min(candidates, key=lambda i: sizes[i] > 1)
        name = names.label(structure.paths(recipe.structure)[i])
        summary = statistics.summary(i)
        mean, stderr = (np.asarray(x).flat[0] for x in (summary.mean, summary.stderr))
        parts.append(f"{name}{'[0]' * (sizes[i] > 1)}={mean:.6g} +/- {stderr:.2g}")
    if failed := statistics.done - statistics.count:
        parts.append(f"{failed:,} failed")
    return ", ".join(parts)


class Interrupt(threading.Event, cpu.Interrupter):
    """Set by the first Ctrl-C, which raises only while a chunk is being computed."""

    def __call__(self, *_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self.set()
        if self.raises:
            raise KeyboardInterrupt

    def cutting(self, chunks: Iterator[_T]) -> Iterator[_T]:
        """`chunks`, up to the one that is in flight at Ctrl-C, which is dropped."""
        while not self.is_set():
            try:
                try:
                    self.raises = True
                    chunk = None if self.is_set() else next(chunks, None)
                finally:
                    self.raises = False
            except KeyboardInterrupt:
                if not self.is_set():
                    raise
                return
            if chunk is None:
                return
            yield chunk


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[Interrupt]:
    """An event that the first Ctrl-C sets. The second one raises as usual."""
    interrupt, default = Interrupt(), signal.default_int_handler
    is_main = threading.current_thread() is threading.main_thread()
    # Only the main thread may set a handler, and one that the user set stays.
    if not is_main or signal.getsignal(signal.SIGINT) is not default:
        yield interrupt
        return
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield interrupt
    finally:
        signal.signal(signal.SIGINT, default)
