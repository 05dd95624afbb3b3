"""The host's end of the queue in `calls.ll`: threads that answer kernels' requests.

The requests of one kernel call are answered one at a time, in their order, so that a
callback need not be safe for threads. Other calls do not wait for them, since a
callback may itself start a kernel that calls the host.
"""

import contextlib
import ctypes
import functools
import itertools
import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_void_p

import jax
import numpy as np
from jax.experimental import io_callback

from shardwise import _compat

from ..ir.messages import STATUS, UNEXPLAINED, WORD, Line
from . import abi
from .loader import loader

_LINE = len(Line)
_log = logging.getLogger("shardwise")


def _integers(address: int, count: int) -> list[int]:
    return (ctypes.c_int32 * count).from_address(address)[:]


class Request:
    """What the lanes of one thread ask at one site. Their messages are `ir.messages`.

    Attributes:
        members: Each lane's member, or -1 if it does not ask. One may fill several.
        turn: At a site for the first member, how many such calls these have passed.
        calls: The `abi.Calls` that all requests of this kernel call share.
    """

    def __init__(self, address: int) -> None:
        self._fields = fields = abi.Request.from_address(address)
        self.line = _integers(fields.line, _LINE)
        self.members = _integers(fields.members, fields.lanes)
        self.site: int = fields.site
        self.turn: int = fields.turn
        self.calls = abi.Calls.from_address(fields.calls)

    def read(self, words: int) -> np.ndarray:
        """The start of each lane's message, as a row."""
        lanes = len(self.members)
        # A traceback could keep a view for longer than the kernel keeps its memory.
        data = ctypes.string_at(self._fields.message, words * lanes * WORD.itemsize)
        return np.ndarray((lanes, words), WORD, data, order="F")

    def write(self, start: int, rows: np.ndarray) -> None:
        """Replaces the words from `start` on, with a row for each lane."""
        data = rows.T.tobytes()
        offset = start * len(self.members) * WORD.itemsize
        ctypes.memmove(self._fields.message + offset, data, len(data))

    def is_abandoned(self) -> bool:
        """Whether the kernel has been told to stop, as by Ctrl-C."""
        return bool(self._fields.abandoned)


class Listener:
    """Answers the requests whose line has its `number`, for as long as it lives."""

    def __init__(self, answer: Callable[[Request], None]) -> None:
        self.answer, self.number = answer, _servers().enrol(self)


class _Servers:
    """Threads that take requests. There is always one more than are answering."""

    def __init__(self) -> None:
        symbol = loader().symbol
        CFUNCTYPE(None)(symbol("open_queue"))()
        self._next = CFUNCTYPE(c_void_p, c_void_p)(symbol("next_request"))
        self._release = CFUNCTYPE(None, c_void_p)(symbol("release"))
        self._listeners = weakref.WeakValueDictionary[int, Listener]()
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._waiting: dict[int, deque[int]] = {}  # for each call that is being served
        self._threads = 0
        self._start_thread()

    def enrol(self, listener: Listener) -> int:
        self._listeners[number := next(self._numbers)] = listener
        return number

    def _start_thread(self) -> None:
        threading.Thread(target=self._run, name="shardwise-calls", daemon=True).start()
        self._threads += 1

    def _run(self) -> None:
        first = self._take()
        # Only on a thread that is inside one of JAX's own callbacks does XLA run a
        # program at once. From any other, it would queue behind the waiting kernel.
        try:
            place = _compat.on_device(_private_device())
            serve = lambda: io_callback(lambda: self._serve(first), None) or 0
            jax.jit(serve, out_shardings=place)()
        except Exception:  # The kernel must not wait for ever.
            _log.exception("Callbacks of ensembles must not use JAX in this process.")
            self._serve(first)

    def _take(self, answered: int | None = None) -> int:
        """Releases a request, and waits for one of a call that nobody is serving."""
        while True:
            address, answered = self._next(answered), None
            call = abi.Request.from_address(address).calls
            with self._lock:
                if call in self._waiting:
                    self._waiting[call].append(address)
                    continue
                self._waiting[call] = deque([address])
                if len(self._waiting) == self._threads:
                    # None can be started once Python is ending, and these will do.
                    with contextlib.suppress(RuntimeError):
                        self._start_thread()
                return call

    def _serve(self, call: int) -> None:
        while True:
            self._answer(address := self._waiting[call].popleft())
            # Before the release, since a later call may have the same address.
            with self._lock:
                if done := not self._waiting[call]:
                    del self._waiting[call]
            if done:
                call = self._take(address)
            else:
                self._release(address)

    def _answer(self, address: int) -> None:
        request = Request(address)
        try:
            self._listeners[request.line[Line.LISTENER]].answer(request)
        except Exception:  # such as a lack of memory; the kernel must not wait for ever
            _log.exception("A callback could not be made.")
            request.write(STATUS, np.full((len(request.members), 1), UNEXPLAINED, WORD))


_starting = threading.Lock()
_started = functools.cache(_Servers)
_private_device = functools.cache(_compat.private_cpu_device)


def _servers() -> _Servers:
    with _starting:
        return _started()
