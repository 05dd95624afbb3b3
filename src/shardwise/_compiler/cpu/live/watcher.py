"""The thread that watches over kernels while they run."""

import _thread
import atexit
import contextlib
import logging
import os
import queue
import selectors
import signal
import threading
import time
from collections.abc import Callable
from types import CodeType
from typing import TypeVar

from jax.errors import JaxRuntimeError

from ..abi import Watch
from .bars import Bars
from .control import Control
from .exceptions import Tap
from .hooks import listen
from .interrupts import Interrupts, is_failed_call

_T = TypeVar("_T")
# All in seconds.
_TICK = 0.05
_AFTER_CTRL_C = 0.005
_LINGERING = 1


class Watcher:
    def __init__(self, address_of: Callable[[str], int]) -> None:
        self._control = control = Control(address_of)
        self._block = control.block
        self.bars, self._interrupts = Bars(control), Interrupts(control)
        self._tap = Tap(control, self._on_exception)
        self._exiting = False
        self._to_draw = queue.SimpleQueue[bool]()  # whether each time is a tick

    def start(self) -> None:
        block, (pipe, self._block.pipe) = self._block, os.pipe()
        os.set_blocking(block.pipe, False)
        block.process, block.main = os.getpid(), threading.main_thread().ident
        os.register_at_fork(after_in_child=self._orphan)
        atexit.register(self._at_exit)
        listen(self._control)
        # Jupyter sends a `threading.Thread`'s output to the cell that started it.
        _thread.start_new_thread(self._watch, (pipe,))
        _thread.start_new_thread(self._draw, ())

    @property
    def stops(self) -> int:
        """How many calls Ctrl-C has stopped so far."""
        return self._block.stops

    def call(self, work: Callable[[], _T], devices: int) -> _T:
        """For Python that XLA calls on so many devices, and that runs more kernels."""
        stops = self.stops
        with self._control.counted:
            try:
                return work()
            except (JaxRuntimeError, ValueError):
                if devices > 1 and self.stops > stops:
                    self._control.meet(devices, True)
                raise

    def abandon_bars(self) -> None:
        """Some call has failed. While a kernel runs, the bars may be another's."""
        if not self._block.running:
            self.bars.abandon()

    def _at_exit(self) -> None:
        """Python will soon take apart what the tap would call."""
        self._exiting = True
        self._interrupts.at_exit()
        self.bars.abandon()
        self._tap.close()

    def _orphan(self) -> None:
        """A forked child has no watcher, and must not wake its parent's."""
        block = self._block
        block.running = block.order = block.nudged = 0
        block.pipe, self._interrupts.press = -1, None
        self._tap.close()

    def _on_exception(
        self, code: CodeType, error: BaseException, leaving: bool
    ) -> None:
        try:
            self._interrupts.on_exception(code, error, leaving)
        finally:
            press = self._interrupts.press
            failed = is_failed_call(error) or (press and error is press.error)
            if failed:
                self.abandon_bars()

    def _watch(self, pipe: int) -> None:
        # A hook waits for this thread, and so must never run on it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        block, selector = self._block, selectors.PollSelector()
        selector.register(pipe, selectors.EVENT_READ)
        due = busy_at = time.monotonic()
        while True:
            asleep = block.watch == Watch.ASLEEP and not self._interrupts.press
            wait = _AFTER_CTRL_C if block.order else max(due - time.monotonic(), 0)
            if selector.select(None if asleep else wait):
                os.read(pipe, 512)
            now = time.monotonic()
            if asleep:
                due = now + _TICK
            if ticking := now >= due:
                due = now + _TICK
            try:
                self._look(ticking)
            except Exception:  # Kernels would be deaf from here on.
                logging.getLogger("shardwise").exception("Watching kernels failed.")
            if block.watch == Watch.BUSY or block.running:
                busy_at = now
                if ticking:
                    block.watch = Watch.QUIET
            elif now > busy_at + _LINGERING and not self.bars.any_open:
                block.watch = Watch.ASLEEP
                listen(self._control)
                if block.running:  # It has started just now, and woken nobody.
                    block.watch = Watch.QUIET

    def _look(self, ticking: bool) -> None:
        interrupts = self._interrupts
        listen(self._control)
        if interrupts.waiting:
            self._tap.open()
            interrupts.hear()
        interrupts.review()
        self._control.announce()
        if self.bars.in_use and self._to_draw.empty():
            self._to_draw.put(ticking)
        if (interrupts.press or self.bars.any_open) and not self._exiting:
            self._tap.open()
        else:
            self._tap.close()

    def _draw(self) -> None:
        """A terminal or tqdm's lock may block this for good, and Ctrl-C must go on."""
        while True:
            ticking, was_open = self._to_draw.get(), self.bars.any_open
            try:
                self.bars.update(ticking)
            except Exception:
                logging.getLogger("shardwise").exception("Drawing a bar failed.")
            if self.bars.any_open and not was_open:  # An error must now close it.
                with contextlib.suppress(BlockingIOError):
                    os.write(self._block.pipe, b"\0")
