"""The block that the host shares with kernels, and the native functions around it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from ctypes import (
    CFUNCTYPE,
    PYFUNCTYPE,
    c_bool,
    c_int64,
    c_void_p,
    py_object,
    pythonapi,
)
from functools import partial
from typing import cast

from .. import abi

_HOOKS = tuple(f"hook_{k}" for k in range(abi.HOOKS))
SYMBOLS = "count_call", "meet", "release_signal", "note_answer", "trace_exceptions"
SYMBOLS += "drop", *_HOOKS


def _counted(address: int) -> AbstractContextManager[None]:
    """Counts a call as running. It has no Python, which Ctrl-C could leave halfway."""
    enter = PYFUNCTYPE(None, c_int64)(address)
    leave = PYFUNCTYPE(None, c_int64, py_object, py_object, py_object)(address)
    methods = {"__enter__": partial(enter, 1), "__exit__": partial(leave, -1)}
    counted = type("Counted", (), {k: staticmethod(f) for k, f in methods.items()})
    return cast(AbstractContextManager[None], counted())


class Control:
    """`address_of` finds `control` and the `SYMBOLS` in the handler's module."""

    def __init__(self, address_of: Callable[[str], int]) -> None:
        self.address_of = address_of
        self.block = abi.Control.from_address(address_of("control"))
        self.hooks = list(map(address_of, _HOOKS))
        self.counted = _counted(address_of("count_call"))
        self.release_signal = PYFUNCTYPE(c_int64)(address_of("release_signal"))
        self.meet = CFUNCTYPE(c_int64, c_int64, c_bool)(address_of("meet"))

    def on_main_thread(self, symbol: str, argument: int = 0) -> bool:
        """Has it make a native call once it runs Python. False if too many wait."""
        function = c_void_p(self.address_of(symbol))
        return not pythonapi.Py_AddPendingCall(function, c_void_p(argument))

    def discard(self, error: BaseException | None) -> None:
        """Keeps an exception until the main thread can let go of it.

        Its frames hold the user's objects, whose finalisers could block the watcher.
        """
        if error is not None:
            pythonapi.Py_IncRef(c_void_p(id(error)))
            self.on_main_thread("drop", id(error))

    def announce(self) -> None:
        """Has every running thread report its progress, and read the order."""
        self.block.epoch += 1

    def order(self, order: abi.Order) -> None:
        self.block.order = order
        self.announce()
