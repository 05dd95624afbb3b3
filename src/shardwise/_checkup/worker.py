"""Calls functions in another process, so that a crash or a hang can be reported."""

import faulthandler
import multiprocessing
import signal
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Self, TypeVar, cast

_T = TypeVar("_T")
_GRACE = 3  # seconds for a process to say where it hangs, or to end


class CallFailedError(Exception):
    """A call raised, crashed or took too long. Its process is gone."""


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    faulthandler.enable()
    while True:
        function, deadline = pipe.recv()
        # This shows where a call hangs, and ends it even if the parent is gone.
        faulthandler.dump_traceback_later(max(deadline - time.time(), 1e-3), exit=True)
        try:
            answer = True, function()
        except Exception:  # Whatever it is, the report must show it and go on.
            answer = False, traceback.format_exc().rstrip()
        faulthandler.cancel_dump_traceback_later()
        pipe.send(answer)


class Worker:
    """After a failure it starts a new process: one error spoils a CUDA context."""

    def __init__(self) -> None:
        self._running: tuple[BaseProcess, Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def call(self, function: Callable[[], _T], seconds: float) -> _T:
        """What `function` returns. It must be picklable."""
        process, pipe = self._running = self._running or _start()
        deadline = time.time() + seconds  # The other process has the same clock.
        late = False, f"It took over {seconds:.3g} s."
        try:
            pipe.send((function, deadline))
            passed, answer = pipe.recv() if pipe.poll(seconds + _GRACE) else late
        except (EOFError, ConnectionError):
            is_late = time.time() >= deadline
            process.join(_GRACE)
            passed, answer = late if is_late else (False, _ending(process.exitcode))
        if passed:
            return cast(_T, answer)
        self._stop()
        raise CallFailedError(answer)

    def _stop(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            process.kill()
            process.join(_GRACE)
            pipe.close()


def _start() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")  # Neither JAX nor CUDA can fork.
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _ending(status: int | None) -> str:
    if status is not None and status < 0:
        return f"The process was ended by a signal: {signal.strsignal(-status)}."
    return f"The process ended with status {status}."
