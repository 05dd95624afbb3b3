"""What it costs that kernels listen for Ctrl-C and show a bar, and how soon they stop.

    python benchmarks/live.py [workload ...]

Each workload is timed without polls, as usual, and with a bar on a pretended terminal.
The targets are 2% for polls and 3% for a bar, with the same bits.
"""

import contextlib
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from timing import best, once
from workloads import WORKLOADS, Problem, Workload

import shardwise as sw
from shardwise._compiler.cpu.polling import Poller

SECONDS = (
    0.15  # A call is made about this long, so that its bar is drawn several times.
)


def chains(n: int) -> Problem:
    """A few long loops whose trips are as short as can be."""
    step = lambda _, y: y * 0.5 + 1
    return lambda x: lax.fori_loop(0, 10**8, step, x), (jnp.ones(n),)


def collatz(n: int) -> Problem:
    """A `while` whose trips are as short as can be."""

    def step(state):
        x, steps = state
        return jnp.where(x & 1, 3 * x + 1, x >> 1), steps + 1

    member = lambda x: lax.while_loop(lambda s: s[0] > 1, step, (x, 0))[1]
    return member, (jnp.arange(n, dtype=jnp.uint32) % 10_000,)


CASES = WORKLOADS | {"chains": Workload(chains, 4), "collatz": Workload(collatz, 2**20)}


class Terminal(io.StringIO):
    def isatty(self) -> bool:
        return True


@contextlib.contextmanager
def deaf() -> Iterator[None]:
    with mock.patch.multiple(Poller, poll=mock.DEFAULT, advance=mock.DEFAULT):
        yield


def compiled(problem: Problem, progress: bool = False) -> Callable[[], object]:
    member, args = problem
    ensemble = sw.ensemble(lambda *row: member(*row), progress=progress)
    program = jax.jit(lambda *args: ensemble(*args)).lower(*args).compile()
    return lambda: program(*args)


def contenders(case: Workload) -> list[Callable[[], object]]:
    trial = compiled(case.build(case.members))
    more = round(SECONDS / min(once(trial), once(trial)))
    problem = case.build(case.members * max(more, 1))
    with deaf():
        without = compiled(problem)
    return [without, compiled(problem), compiled(problem, progress=True)]


def bits(call: Callable[[], object]) -> list[bytes]:
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(call())]


def seconds_to_stop() -> float:
    member = lambda x: lax.while_loop(lambda y: y < 1, lambda y: 2 * y, x)
    call, pressed = compiled((member, (jnp.zeros(1024),))), []

    def press() -> None:
        pressed.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, press).start()
    with contextlib.suppress(KeyboardInterrupt):
        once(call)
    return time.perf_counter() - pressed[0]


def main() -> None:
    print(f"{'':14}{'deaf (ms)':>10}{'polls':>8}{'a bar':>8}  same bits")
    for name in sys.argv[1:] or CASES:
        with jax.enable_x64(CASES[name].x64), contextlib.redirect_stderr(Terminal()):
            calls = contenders(CASES[name])
            without, polls, bar = best(*calls, seconds=2)
            same = bits(calls[0]) == bits(calls[1]) == bits(calls[2])
        costs = f"{polls / without - 1:8.1%}{bar / without - 1:8.1%}"
        print(f"{name:14}{1e3 * without:10.1f}{costs}  {same}", flush=True)
    print(f"Ctrl-C raises after {1e3 * seconds_to_stop():.0f} ms.")


if __name__ == "__main__":
    main()
