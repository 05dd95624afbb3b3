"""Shows a listener the exceptions of the main thread, for a short while.

A signal's handler may raise at any line, and XLA reports a call that was stopped as an
error of its own, often from C++ straight to the user's code. Only the interpreter sees
both. Whatever a listener raises takes the place of the exception that it was shown.
"""

import ctypes
import sys
import threading
from collections.abc import Callable
from ctypes import POINTER, c_char, c_ulong, c_void_p
from types import CodeType, FrameType

from .control import Control

# It gets a function's code, an exception in it, and whether that is leaving it.
Listener = Callable[[CodeType, BaseException, bool], None]

if sys.version_info >= (3, 12):

    class Tap:
        def __init__(self, control: Control, listener: Listener) -> None:
            self._listener, self._tool = listener, None

        def _shown(self, leaving: bool) -> Callable[..., None]:
            main = threading.main_thread().ident

            # A traceback may end here, and then this name explains it.
            def ctrl_c(code: CodeType, offset: int, error: BaseException) -> None:
                if threading.get_ident() == main:
                    self._listener(code, error, leaving)

            return ctrl_c

        def open(self) -> None:
            monitoring, events = sys.monitoring, sys.monitoring.events
            # Python names no use for the first two of these.
            free = (k for k in (3, 4, 5, 2, 1, 0) if monitoring.get_tool(k) is None)
            if self._tool is not None or (tool := next(free, None)) is None:
                return
            monitoring.use_tool_id(tool, "shardwise")
            # A pending signal's handler raises as the first of these callbacks starts,
            # so that one never sees what it raised. One of the others does.
            wanted = events.RAISE, events.EXCEPTION_HANDLED, events.PY_UNWIND
            for event in wanted:
                shown = self._shown(event == events.PY_UNWIND)
                monitoring.register_callback(tool, event, shown)
            monitoring.set_events(tool, sum(wanted))
            self._tool = tool

        def close(self) -> None:
            if self._tool is not None:
                sys.monitoring.set_events(self._tool, 0)
                sys.monitoring.free_tool_id(self._tool)
                self._tool = None

else:

    class _Thread(ctypes.Structure):
        """The start of Python 3.11's `PyThreadState`, from `cpython/pystate.h`."""

        _fields_ = (
            ("_before", c_char * 72),
            ("c_tracefunc", c_void_p),
            ("c_profileobj", c_void_p),
            ("c_traceobj", c_void_p),
            ("_between", c_char * 56),
            ("thread_id", c_ulong),
        )

    def _python(name: str, result: type | None, *arguments: type) -> Callable:
        return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))

    def _main_thread() -> _Thread:
        interpreter = _python("PyInterpreterState_Main", c_void_p)()
        thread = POINTER(_Thread)
        found = _python("PyInterpreterState_ThreadHead", thread, c_void_p)(interpreter)
        while found.contents.thread_id != threading.main_thread().ident:
            found = _python("PyThreadState_Next", thread, thread)(found)
        return found.contents

    class Tap:
        """Without `sys.monitoring`, a trace function stands in for any other."""

        def __init__(self, control: Control, listener: Listener) -> None:
            self._control, self._listener = control, listener
            self._function = control.address_of("trace_exceptions")
            self._main = _main_thread()
            self._set = _python("_PyEval_SetTrace", None, c_void_p, c_void_p, c_void_p)
            self._last: BaseException | None = None
            self._replaced: tuple[int | None, int | None, object] = None, None, None

        def __call__(
            self, frame: FrameType, error: BaseException | None = None
        ) -> None:
            self._last = error or self._last
            if self._last is not None:
                self._listener(frame.f_code, self._last, error is None)

        def open(self) -> None:
            main = self._main
            if main.c_tracefunc != self._function:
                address = main.c_traceobj
                kept = address and ctypes.cast(address, ctypes.py_object).value
                self._replaced = main.c_tracefunc, address, kept
                self._set(ctypes.addressof(main), self._function, id(self))

        def close(self) -> None:
            # A debugger may have come since.
            if self._main.c_tracefunc == self._function:
                self._set(ctypes.addressof(self._main), *self._replaced[:2])
            self._control.discard(self._last)
            self._last, self._replaced = None, (None, None, None)
