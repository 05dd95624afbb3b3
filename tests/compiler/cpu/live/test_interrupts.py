"""Ctrl-C, as real signals to a real process. One child tries every case in turn."""

import asyncio
import contextlib
import faulthandler
import functools
import gc
import io
import json
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.processes import child_environment

import shardwise as sw
from shardwise import _compiler
from shardwise._compiler import cpu
from shardwise._regions.run import threads

FOREVER = 2**31 - 1
FINE, STUCK = np.float32([1, 2, 3, 4]), np.float32([1, 2, 0, 4])
DOUBLED = [1024, 1024, 1536, 1024]
CASES = {}


def doubling(x):
    """It never ends for a zero."""
    return lax.while_loop(lambda y: y < 1000, lambda y: 2 * y, x)


def settling(x, trips=FOREVER):
    return lax.fori_loop(0, trips, lambda _, y: jnp.sqrt(y + 1), x)


def heavy_doubling(x):
    def step(y):
        return 2 * y + 0 * jnp.sin(jnp.cos(jnp.sin(jnp.cos(y))))

    return lax.while_loop(lambda y: y < 1000, step, x)


plain = sw.ensemble(doubling)


@functools.cache
def mesh():
    return jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))


@functools.cache
def meshed():
    return sw.ensemble(doubling, mesh=mesh())


def press_when_running(number=signal.SIGINT):
    """Has a thread send the signal, once some kernel is under way."""
    block = cpu.watcher()._block

    def press():
        seen = 0
        while seen < 3:
            seen += block.running > 0
            time.sleep(0.03)
        os.kill(os.getpid(), number)

    thread = threading.Thread(target=press)
    thread.start()
    return thread


def pressed(call):
    """What `call` raises at Ctrl-C, and whether a kernel was really cut short."""
    stops, thread = cpu.stops(), press_when_running()
    try:
        call()
        outcome = "returned"
        thread.join()
    except BaseException as error:
        outcome = type(error).__name__
    thread.join()
    return [outcome, cpu.stops() > stops]


def case(expected):
    def register(f):
        CASES[f.__name__] = f, expected
        return f

    return register


def stopped(f):
    """`f` compiles, and gives the call that Ctrl-C must stop."""

    def run():
        return pressed(f())

    CASES[f.__name__] = run, ["KeyboardInterrupt", True]
    return f


def ready(f, *args, **forced):
    with _compiler.settings(**forced):
        program = jax.jit(lambda *args: f(*args)).lower(*args).compile()
    return lambda: jax.block_until_ready(program(*args))


# Kernels


@stopped
def a_member_that_never_ends():
    return lambda: plain(STUCK)


@stopped
def a_cached_call_of_jit():
    f = jax.jit(plain)
    f(FINE), f(FINE)
    return lambda: f(STUCK)


@stopped
def refilled_lanes():
    return ready(sw.ensemble(heavy_doubling), np.tile(STUCK, 200), width=8)


@stopped
def nested_loops():
    member = lambda x: lax.fori_loop(0, 9, lambda _, y: heavy_doubling(y / 8), x)
    return ready(sw.ensemble(member), np.tile(STUCK, 2), width=8, nested=True)


@stopped
def one_huge_counted_loop():
    return ready(sw.ensemble(settling), FINE, width=1)


@stopped
def a_nest_of_short_loops():
    member = lambda x: settling(x, 100)
    for _ in range(5):
        member = lambda x, f=member: lax.fori_loop(0, 100, lambda _, y: f(y), x)
    return ready(sw.ensemble(member), FINE)


@stopped
def many_short_members():
    members = sw.ensemble(lambda x: settling(x, 100_000))
    return ready(members, np.ones(2**22, np.float32))


@stopped
def a_loop_that_threads_share():
    member = lambda x: lax.map(doubling, x)
    rows = np.tile(STUCK, (1, 64))
    return ready(sw.ensemble(member), rows, width=1, split=True)


@stopped
def work_that_members_share():
    member = lambda x, shared: x * doubling(shared)
    many = np.ones(4096, np.float32)
    f = sw.ensemble(member, (0, None))
    return ready(f, many, np.float32(0), threads=2, split=True)


@stopped
def a_huge_product():
    member = sw.ensemble(lambda x: (x @ x).sum(), backend="lanes")
    return ready(member, np.ones((1, 4096, 4096), np.float32))


# Loops that XLA drives


@stopped
def a_scan_around_short_kernels():
    members = sw.ensemble(lambda x: settling(x, 10_000))
    return ready(lambda x: lax.fori_loop(0, FOREVER, lambda _, y: members(y), x), FINE)


@stopped
def a_whole_program():
    return ready(sw.jit(jax.vmap(heavy_doubling)), np.tile(STUCK, 64))


@stopped
def blocks_of_xla_on_threads():
    member = lambda x: lax.fori_loop(0, FOREVER, lambda _, y: jnp.sin(y), x)
    f = sw.ensemble(member, backend="xla")
    return ready(f, np.ones((8, 2**16), np.float32), threads=2)


@case(["released", "raised"])
def threads_end_before_xla_takes_their_operands_back():
    busy, events = threading.Lock(), []

    def helper():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)
        events.append("released")
        busy.release()

    busy.acquire()
    threading.Timer(0.05, helper).start()
    with pytest.raises(KeyboardInterrupt):
        threads._outwait([busy])
    return [*events, "raised"]


@case("KeyboardInterrupt")
def a_callback_between_kernels():
    def press(x):
        signal.raise_signal(signal.SIGINT)
        return x

    try:
        ready(lambda x: plain(jax.pure_callback(press, x, plain(x))), FINE)()
    except KeyboardInterrupt as error:
        return type(error).__name__


# Meshes


@stopped
def one_device_of_several_before_a_sum():
    return ready(lambda x: meshed()(x).sum(), STUCK)


@stopped
def a_device_without_members():
    return ready(sw.ensemble(settling, mesh=mesh()), FINE[:3])


@stopped
def collectives_in_a_loop():
    def member(x):
        step = lambda _, y: lax.pmean(settling(y, 10_000), "i")
        return lax.fori_loop(0, FOREVER, step, x)

    return ready(sw.ensemble(member, axis_name="i", mesh=mesh()), FINE)


@case([["KeyboardInterrupt", True], True, DOUBLED])
def an_ensemble_inside_shard_map():
    rows, results = jax.P("x"), []
    f = jax.jit(jax.shard_map(plain, mesh=mesh(), in_specs=rows, out_specs=rows))
    f(FINE).block_until_ready()

    def wait():
        results.append(f(STUCK))
        results[0].block_until_ready()

    return [pressed(wait), results[0].is_deleted(), f(FINE).tolist()]


@stopped
def a_conversion_to_numpy():
    meshed()(FINE)
    return lambda: np.asarray(meshed()(STUCK))


@stopped
def a_print():
    return lambda: print(meshed()(STUCK))


@case([["KeyboardInterrupt", True], ["JaxRuntimeError"] * 4, DOUBLED])
def queued_calls_give_no_number():
    results = []

    def queue():
        results.extend(meshed()(STUCK) for _ in range(2))
        time.sleep(600)

    def read(f):
        try:
            return f().tolist()
        except jax.errors.JaxRuntimeError as error:
            return type(error).__name__

    outcome = pressed(queue)
    first, second = results[0], results[-1]  # JAX 0.10 makes the second call wait.
    finished = first.addressable_shards[0].data
    reads = [lambda: np.array(first), second.sum, finished.copy, lambda: second]
    return [outcome, list(map(read, reads)), meshed()(FINE).tolist()]


# Handlers


class OwnError(Exception):
    pass


def with_handler(handler, call, number=signal.SIGINT):
    before = signal.signal(number, handler)
    try:
        return call()
    finally:
        signal.signal(number, before)


def refuse(*_):
    raise OwnError


@case([["OwnError", True]] * 2)
def a_handler_that_raises():
    calls = lambda: plain(STUCK), lambda: meshed()(STUCK).block_until_ready()
    return [with_handler(refuse, functools.partial(pressed, call)) for call in calls]


@functools.cache
def counting():
    member = lambda x: lax.fori_loop(0, 60_000_000, lambda i, y: (y * y + i) >> 1, x)
    call = ready(sw.ensemble(member), np.arange(4, dtype=np.uint32))
    return call, call().tolist()


def finishes(number=signal.SIGINT):
    (call, expected), stops = counting(), cpu.stops()
    thread = press_when_running(number)
    while thread.is_alive():
        assert call().tolist() == expected
    time.sleep(0.1)
    return cpu.stops() == stops


@case([True, 1])
def a_handler_that_does_not_raise():
    heard = []

    def note(*_):
        try:
            refuse()
        except OwnError:
            heard.append(True)

    return [with_handler(note, finishes), len(heard)]


@case(True)
def an_ignored_signal():
    return with_handler(signal.SIG_IGN, finishes)


@case([True, 1])
def another_signal():
    heard, other = [], signal.SIGUSR1
    note = lambda *_: heard.append(True)
    return [with_handler(note, lambda: finishes(other), other), len(heard)]


@stopped
def asyncio_run():
    async def main():
        plain(STUCK)

    return lambda: asyncio.run(main())


@case(True)
def a_handler_of_asyncio():
    async def main():
        heard = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, heard.set)
        whole = finishes()
        await heard.wait()
        return whole

    return asyncio.run(main())


# Ctrl-C between kernels


@case(True)
def a_kernel_after_a_ctrl_c_that_c_has_caught():
    """As at Python's prompt, where no frame sees the exception."""

    class Prompt:
        __del__ = staticmethod(functools.partial(signal.raise_signal, signal.SIGINT))

    call, expected = counting()
    sys.unraisablehook = id
    Prompt()
    result = call()
    sys.unraisablehook = sys.__unraisablehook__
    return result.tolist() == expected


@case(True)
def a_loop_of_xlas_while_python_holds_its_lock():
    step = lambda _, x: jnp.tanh(x @ x) + plain(x[0, :4] + 1).sum() / 9999
    ones = np.ones((300, 300), np.float32)
    call = ready(lambda x: lax.fori_loop(0, 10_000, step, x), ones)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(call)
        time.sleep(0.1)
        with pytest.raises(KeyboardInterrupt):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(600)
        return "Ctrl-C" in str(future.exception())


@case([["KeyboardInterrupt", True], True])
def the_interrupted_frames_are_freed_on_the_main_thread():
    freers = []

    class Local:
        def __del__(self):
            freers.append(threading.get_ident())

    outcome = pressed(lambda: (lambda _: plain(STUCK))(Local()))
    gc.disable()
    deadline = time.monotonic() + 3
    while cpu.watcher()._interrupts.press and time.monotonic() < deadline:
        time.sleep(0.05)
    time.sleep(0.05)
    gc.enable()
    gc.collect()
    return [outcome, freers == [threading.get_ident()]]


# Threads and processes


@case(["KeyboardInterrupt", True])
def a_bar_that_cannot_be_drawn():
    """A Ctrl-C inside a bar of the user's leaves tqdm's lock taken."""
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    call = ready(sw.ensemble(doubling, progress=True), STUCK)
    with contextlib.redirect_stderr(terminal), cpu.bar_class().get_lock():
        return pressed(call)


@case(["KeyboardInterrupt", True, True])
def another_threads_kernel():
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(plain, STUCK)
        return [*pressed(future.result), "Ctrl-C" in str(future.exception())]


@case([0, 0])
def a_forked_childs_own_ctrl_c():
    stops = cpu.stops()
    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings(action="ignore"):
        future = pool.submit(counting()[0])
        if not (child := os.fork()):
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                os._exit(0)
            os._exit(1)
        status = os.waitpid(child, 0)[1]
        future.result()
    return [status, cpu.stops() - stops]


@case([8, DOUBLED * 2])
def a_run_keeps_its_finished_chunks():
    inputs = np.concatenate([FINE, FINE, STUCK])
    sw.run(doubling, 4, inputs=FINE, chunk=4)
    press_when_running()
    with warnings.catch_warnings(action="ignore"):
        result = sw.run(doubling, 12, inputs=inputs, chunk=4)
    return [result.done, result.outputs.tolist()]


# The tests


@pytest.fixture(scope="module")
def child():
    """The outcome of each case, and what a Ctrl-C that nothing caught then did."""
    environment = child_environment() | {"SHARDWISE_CHECKS": "0"}
    command, outcomes = [sys.executable, __file__], {}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            for line in process.stdout:
                if line == "running\n":
                    process.send_signal(signal.SIGINT)
                    break
                outcomes |= json.loads(line)
            errors = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    return outcomes, process.returncode, errors


@pytest.mark.parametrize("name", CASES)
def test_ctrl_c_does_what_python_would_and_the_next_call_works(name, child):
    outcomes, _, errors = child
    assert outcomes.get(name) == [CASES[name][1], DOUBLED], errors


def test_an_uncaught_ctrl_c_ends_the_process(child):
    _, status, errors = child
    assert status == -signal.SIGINT and errors.endswith("KeyboardInterrupt\n")
    assert "JaxRuntimeError" not in errors


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor(1) as pool:  # The first use is not on the main thread.
        pool.submit(plain, FINE).result()
    for name in sys.argv[1:] or CASES:
        faulthandler.dump_traceback_later(120, exit=True)
        outcome = [CASES[name][0](), plain(FINE).tolist()]
        print(json.dumps({name: outcome}), flush=True)
    result = meshed()(STUCK)
    while not cpu.watcher()._block.running:
        time.sleep(0.01)
    print("running", flush=True)
    print(result)
