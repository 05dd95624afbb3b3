import io
import signal
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.random as jr
import numpy as np
import pytest
from support.runs import result_bits, scaled, unbroken, walk

import shardwise as sw
from shardwise._run.results.memory import MemoryRecord


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Interrupting:
    """Inputs that press Ctrl-C while the chunk from member 20 is in flight."""

    shape, dtype = (50,), np.dtype(np.float32)

    def __getitem__(self, span):
        if span.start == 20:
            signal.raise_signal(signal.SIGINT)
        return np.ones(50, np.float32)[span]


@pytest.fixture(autouse=True)
def default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_a_terminal_shows_the_rate_and_the_estimate(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    result = sw.run(walk, 100, key=jr.key(0), chunk=64)
    shown = sys.stderr.getvalue()
    assert "100/100" in shown and "members" in shown
    assert f"end={result.mean['end']:.6g} +/- {result.stderr['end']:.2g}" in shown


def test_a_notebook_shows_progress(monkeypatch, capsys):
    shell = types.SimpleNamespace(kernel=None, config={})
    monkeypatch.setitem(
        sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell)
    )
    sw.run(walk, 100, key=jr.key(0), chunk=64)
    assert "100/100" in capsys.readouterr().err


@pytest.mark.parametrize(("stream", "wanted"), [(io.StringIO, True), (Terminal, False)])
def test_progress_is_quiet_off_a_terminal_or_when_unwanted(monkeypatch, stream, wanted):
    monkeypatch.setattr(sys, "stderr", stream())
    sw.run(walk, 100, key=jr.key(0), chunk=64, progress=wanted)
    assert sys.stderr.getvalue() == ""


def test_ctrl_c_without_a_store_returns_what_was_done():
    with pytest.warns(RuntimeWarning, match="covers 20 of 50"):
        result = sw.run(scaled, 50, key=jr.key(0), inputs=Interrupting(), chunk=10)
    whole = sw.run(scaled, 20, key=jr.key(0), inputs=np.ones(20), chunk=10)
    assert result_bits(result) == result_bits(whole)
    assert "20 of 50 members" in repr(result) and not result.complete


def test_ctrl_c_with_a_store_raises_once_the_chunks_are_written(tmp_path):
    inputs = Interrupting()
    with pytest.raises(KeyboardInterrupt):
        sw.run(scaled, 50, key=jr.key(0), inputs=inputs, chunk=10, store=tmp_path)
    partial = sw.open_run(tmp_path)
    assert (partial.done, partial.n, len(partial.outputs)) == (20, 50, 20)


@pytest.mark.filterwarnings("ignore:`member` runs partly")
def test_ctrl_c_in_a_host_callback_is_not_recorded_as_a_failure():
    def pressed(x):
        raise KeyboardInterrupt

    def member(x):
        return jax.pure_callback(pressed, x, x, vmap_method="sequential")

    with pytest.raises(KeyboardInterrupt):
        sw.run(member, 1, inputs=np.ones(1), on_error="record")


def test_ctrl_c_after_the_last_chunk_is_raised(monkeypatch):
    def append(self, chunk, append=MemoryRecord.append):
        append(self, chunk)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(MemoryRecord, "append", append)
    with pytest.raises(KeyboardInterrupt):
        sw.run(scaled, 10, key=jr.key(0), inputs=np.ones(10), chunk=10)


def test_a_run_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(sw.run, walk, 100, key=jr.key(0), chunk=64).result()
    assert result_bits(result) == unbroken(100)
