"""`python -m shardwise --gpu` reports whatever happens to its checks."""

import functools
import os
import signal
import time

import pytest

from shardwise import __main__ as command
from shardwise._checkup.gpu_report import run_checks
from shardwise._checkup.worker import CallFailedError, Worker


def test_without_a_gpu_it_describes_the_machine_and_says_so(capfd, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    status = command.main(["--gpu"])
    out, err = capfd.readouterr()

    assert (status, err) == (1, "")
    assert "\njaxlib " in out
    assert "JAX_PLATFORMS=cpu" in out
    assert "JAX finds no NVIDIA GPU here" in out


def test_a_crash_and_a_hang_are_errors_and_the_next_call_gets_a_new_process(capfd):
    with Worker() as worker:
        first = worker.call(os.getpid, 600)
        with pytest.raises(CallFailedError, match="ended by a signal: Killed"):
            worker.call(functools.partial(os.kill, first, signal.SIGKILL), 600)
        assert worker.call(os.getpid, 600) not in (first, os.getpid())
        with pytest.raises(CallFailedError, match=r"0\.1 s"):
            worker.call(functools.partial(time.sleep, 600), 0.1)


class InProcess:
    def call(self, function, seconds):
        return function()


def broken():
    raise CallFailedError("first line\nsecond line")


def printed(capsys, checks, seconds=600):
    status = run_checks(InProcess(), checks, time.monotonic() + seconds)
    return status, capsys.readouterr().out.splitlines()


def test_checks_go_on_after_a_failure(capsys):
    assert printed(capsys, {"float32": broken, "run": lambda: "fine"}) == (
        1,
        [
            *("float32    FAILED", "    first line", "    second line"),
            *("run        ok: fine", "", "1 of 2 checks passed. Failed: float32."),
        ],
    )


def test_nothing_runs_after_the_launch_has_failed(capsys):
    status, lines = printed(capsys, {"launch": broken, "run": broken})
    assert (status, lines[3]) == (1, "run        not run: it needs `launch`")


def test_the_status_is_zero_only_if_all_checks_ran_and_passed(capsys):
    assert printed(capsys, {"run": str})[0] == 0
    status, lines = printed(capsys, {"run": str}, seconds=0)
    assert (status, lines[0]) == (1, "run        not run: the five minutes are over")
