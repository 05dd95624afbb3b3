"""Keeps a hook of `signals.ll` in front of SIGINT's C handler.

Python's own handler and `signal.set_wakeup_fd` stay the user's, and any thread may do
this. But each `signal.signal` removes the hook, as Jupyter's does before every cell.
"""

import ctypes
import signal

from .control import Control

_C = ctypes.PyDLL(None)
_NO_HANDLER = 0, 1  # SIG_DFL and SIG_IGN


class _Action(ctypes.Structure):
    """On Linux and macOS, a `struct sigaction` starts with the handler."""

    _fields_ = (("handler", ctypes.c_size_t), ("_rest", ctypes.c_char * 248))


def _exchange(new: _Action | None) -> _Action:
    old = _Action()
    _C.sigaction(int(signal.SIGINT), new and ctypes.byref(new), ctypes.byref(old))
    return old


def listen(control: Control) -> None:
    action, handlers = _exchange(None), control.block.handlers
    handler = action.handler
    if handler in _NO_HANDLER or handler in control.hooks:
        return
    # A hook keeps its handler for good, since a library may put it back at any time.
    number = next((k for k, x in enumerate(handlers) if x in (handler, None)), None)
    if number is not None:
        handlers[number], action.handler = handler, control.hooks[number]
        if (replaced := _exchange(action)).handler != handler:
            _exchange(replaced)  # The main thread has just set another.


def nudge(control: Control) -> None:
    """Ends a system call of the main thread's, so that it runs pending handlers."""
    block = control.block
    if not block.nudged and _exchange(None).handler in control.hooks:
        block.nudged = 1
        _C.pthread_kill(ctypes.c_void_p(block.main), int(signal.SIGINT))
        nap()  # Python must not replace the hook before the signal is there.


def nap() -> None:
    """Lets a signal arrive, and keeps Python's lock meanwhile."""
    _C.usleep(100)
