"""Stops kernels when Ctrl-C raises, and makes that exception what their caller sees.

Python runs a signal's handler only on the main thread, and only between two of its own
steps. So with a handler that is known to raise, kernels stop at once. With any other,
they go on until it has been seen to.
"""

import functools
import logging
import os
import re
import signal
import sys
import threading
import time
from dataclasses import dataclass, field
from types import CodeType

import jax
from jax.errors import JaxRuntimeError

from shardwise._compat import forget_failed_effects

from ..abi import Order, Signal, Watch
from .control import Control
from .hooks import nap, nudge

_STATUS = re.compile(r"[A-Z_]{7,}: ")
# All in seconds.
_NAP = 0.002
_QUIET = 0.01  # With no kernel for so long, none is queued.
_PENDING = 0.25  # How long to wait for XLA's own work, behind which a kernel may be.
_LONGEST = 3  # How long kernels are told to stop, at most.
_AFTERMATH = 0.5  # How long an error may take to come out of XLA.
_INSISTING = 1  # Another Ctrl-C, so long after one with no effect, forces a stop.


def is_failed_call(error: BaseException) -> bool:
    """Once a call is cached, JAX reports XLA's status as a plain ValueError."""
    if type(error) is ValueError:
        return bool(_STATUS.match(str(error)))
    return isinstance(error, JaxRuntimeError)


class Interrupter:
    """A base for the package's own handlers, which tell whether they would raise."""

    raises = False


def _raises(handler: object) -> bool:
    if isinstance(handler, Interrupter):
        return handler.raises
    # `asyncio.run` cancels its task, and raises once that has ended.
    owner = getattr(getattr(handler, "func", None), "__self__", None)
    runner = getattr(sys.modules.get("asyncio"), "Runner", ())
    return handler is signal.default_int_handler or isinstance(owner, runner)


def _code_of(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    function = handler if hasattr(handler, "__code__") else type(handler).__call__
    return getattr(function, "__code__", None)


@dataclass
class _Press:
    """One Ctrl-C.

    Attributes:
        code: That of Python's handler.
        stops: How many calls had been stopped before.
        pending: The arrays that were being computed, perhaps by kernels.
        resent: Whether the watcher had to send the signal again.
        error: What the handler has raised.
        lost: Whether that has gone into native code, which reports its own instead.
    """

    code: CodeType | None
    stops: int
    pending: list[jax.Array]
    order: Order
    made_at: float = field(default_factory=time.monotonic)
    busy_at: float = field(default_factory=time.monotonic)
    resent: bool = False
    error: BaseException | None = None
    lost: bool = False
    settling: bool = False
    settled: bool = False


class Interrupts:
    """`hear` and `review` are for the watcher, and the rest for the main thread."""

    def __init__(self, control: Control) -> None:
        self._control, self._block = control, control.block
        self.press: _Press | None = None
        self._lock = threading.RLock()
        self._kept = self._handler_raised, self._came_back  # The block has only ids.
        self._block.listener, self._block.greeter = map(id, self._kept)

    @property
    def waiting(self) -> bool:
        """Whether a signal is being held back for `hear`."""
        return self._block.signal in (Signal.HELD, Signal.OWED)

    def hear(self) -> None:
        """Lets the signal through. `on_exception` must be listening by now."""
        block, last, handler = self._block, self.press, signal.getsignal(signal.SIGINT)
        order = Order.STOP if _raises(handler) else Order.ASK
        ignored = (
            last and block.unanswered and time.monotonic() > last.made_at + _INSISTING
        )
        if block.running and (ignored or (block.refused and order == Order.STOP)):
            order = Order.FORCE
        arrays = [] if block.watch == Watch.ASLEEP else jax.live_arrays("cpu")
        pending = list(filter(_is_pending, arrays))
        press = self.press = _Press(_code_of(handler), block.stops, pending, order)
        if last:
            press.made_at = last.made_at if block.unanswered else press.made_at
            self._control.discard(last.error)
            del last
        block.refused = 0
        state = self._control.release_signal()
        if state == Signal.OWED:
            press.resent = True
            os.kill(os.getpid(), signal.SIGINT)
        # A kernel's error must not reach Python before the signal does. Nor should
        # Python go on to new kernels before the order is given, so this keeps its lock.
        deadline = time.monotonic() + _PENDING
        while block.signal == Signal.RELEASED and time.monotonic() < deadline:
            nap()
        if block.signal == Signal.RELEASED:
            block.signal = Signal.CLEAR
        with self._lock:
            if state != Signal.CLEAR and press.error is None:
                self._control.order(order)
            if not block.unanswered:
                block.unanswered = 1
                if not self._control.on_main_thread("note_answer"):
                    block.unanswered = 0

    def review(self) -> None:
        """Lets kernels run again, once the main thread has had the signal."""
        block, now = self._block, time.monotonic()
        with self._lock:
            if (press := self.press) is None:
                return
            # The watcher often gets Python's lock just as the main thread starts to
            # wait for something, and a signal that comes then does not end that wait.
            if press.resent and block.unanswered and now < press.made_at + _INSISTING:
                nudge(self._control)
            if block.unanswered or block.inside or press.settling:
                press.busy_at = now
                return
            done = block.order == Order.ASK or not block.running
            if block.order != Order.GO and (done or now > press.busy_at + _LONGEST):
                self._control.order(Order.GO)
                press.busy_at = now
            # A slow handler may yet raise, and should then stop what is running.
            may_raise = block.running and press.error is None
            over = block.order == Order.GO and now > press.busy_at + _AFTERMATH
            if over and not may_raise:
                self._control.discard(press.error)
                self.press = None

    def on_exception(self, code: CodeType, error: BaseException, leaving: bool) -> None:
        if (press := self.press) is None or press.settling:
            return
        from_handler = leaving and code is press.code
        if press.error is None and (
            from_handler or isinstance(error, KeyboardInterrupt)
        ):
            press.error = error
        if error is press.error:
            press.lost = leaving
            self._stop(press)
        elif is_failed_call(error) and not leaving:
            unexplained = press.error is None and self._block.stops > press.stops
            if press.lost or unexplained:
                press.error, press.lost = press.error or KeyboardInterrupt(), False
                self._stop(press)
                raise press.error from None

    def _handler_raised(self, _: object, error: BaseException) -> None:
        """A kernel on the main thread has run the handlers."""
        if (press := self.press) is not None:
            press.error, press.lost = error, True
            self._stop(press)

    def _came_back(self) -> None:
        """The order must be over before the main thread starts another call.

        We may see no exception: a prompt catches it in C, and asyncio has none.
        """
        if (press := self.press) is not None and press.order >= Order.STOP:
            self._stop(press)

    def _stop(self, press: _Press) -> None:
        with self._lock:
            if press.settled or press.settling:
                return
            self._control.order(max(press.order, Order.STOP))
            if self._block.inside:  # The call that this thread is in must end first.
                return
            press.settling = True
        try:
            self._settle(press)
        finally:
            with self._lock:
                press.settled, press.settling = True, False
                press.busy_at = time.monotonic()
                self._control.order(Order.GO)

    def _settle(self, press: _Press) -> None:
        """Holds the main thread until all calls so far have ended.

        A kernel cannot tell whether its call was queued before Ctrl-C or after it.
        """
        block, stops, spoilt = self._block, press.stops, []
        began = active = time.monotonic()
        while (now := time.monotonic()) < began + _LONGEST:
            press.pending = list(filter(_is_pending, press.pending))
            if block.running or block.stops != stops:
                active, stops = now, block.stops
            elif now > active + (_PENDING if press.pending else _QUIET):
                break
            may_force = block.refused and block.order == Order.STOP
            if may_force and _only_kernels_are_left(press.pending, block.running):
                spoilt, block.order = press.pending, Order.FORCE
            self._control.announce()
            time.sleep(_NAP)
        # A collective of these would wait for the devices whose parts have failed.
        for array in spoilt:
            array.delete()
        if stops > press.stops and not (block.running or press.pending):
            forget_failed_effects()
        press.pending, block.refused = [], block.refused and block.running > 0
        if block.refused:
            logging.getLogger("shardwise").warning(
                "A kernel is still running, because other devices may be waiting for it"
                " in a collective. Press Ctrl-C again to stop it anyway."
            )

    def at_exit(self) -> None:
        """At exit XLA waits for its work, even for a kernel that refused to stop."""
        if self._block.refused and self._block.running:
            self._control.order(Order.FORCE)
            self.press = None


def _is_pending(array: jax.Array) -> bool:
    return not (array.is_deleted() or array.is_ready())  # pyright: ignore


def _only_kernels_are_left(arrays: list[jax.Array], running: int) -> bool:
    """Whether some devices have ended their whole program, and the rest run kernels."""
    shards = [shard for array in arrays for shard in array.addressable_shards]
    busy = len({shard.device for shard in shards if _is_pending(shard.data)})
    return 0 < busy <= running and busy < len({shard.device for shard in shards})
