import contextlib
import functools
import io
import pickle
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import serialize_executable
from numpy.testing import assert_array_equal
from tqdm import tqdm

import shardwise as sw
from shardwise import _compiler
from shardwise._compiler import cpu
from shardwise._compiler.cpu.live import bars, watcher

FOUR = np.float32([1, 2, 3, 4])
BETWEEN = {3, 4, 6, 8}  # tenths that a bar would skip, if it counted only whole members


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def bars(self):
        """The label of each bar that has been closed, and the percentages it showed."""
        lines = self.getvalue().split("\n")[:-1]
        return [
            (line.split(":")[0].strip(), list(map(int, re.findall(r"(\d+)%", line))))
            for line in lines
        ]


@pytest.fixture
def terminal(monkeypatch):
    """Gives a new one, which is drawn on so often that calls can be short."""
    eager = functools.partial(tqdm, mininterval=0)
    monkeypatch.setattr(watcher, "_TICK", 0.002)
    monkeypatch.setattr(bars, "_QUICK_CALLS", 1000)
    monkeypatch.setattr(bars, "bar_class", lambda: eager)
    monkeypatch.setattr(cpu, "bar_class", lambda: eager)

    def new():
        monkeypatch.setattr(sys, "stderr", Terminal())
        return sys.stderr

    return new


def chain(x, trips=4_000_000):
    return lax.fori_loop(0, trips, lambda _, y: jnp.sqrt(y + 1), x)


def descent(x):
    step = lambda y: y - 1 + 0 * jnp.sin(jnp.cos(jnp.sin(jnp.cos(y))))
    return lax.while_loop(lambda y: y > 0, step, x)


def draws(x):
    return lax.fori_loop(0, 3000, lambda i, y: y + descent(x * (i % 50)), x)


def two_phases(x):
    return chain(2 * chain(x, 3_000_000), 3_000_001)


def mesh_of(devices):
    return jax.make_mesh((devices,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))


def with_sums(x):
    step = lambda _, y: lax.pmean(chain(y, 20_000), "i")
    return lax.fori_loop(0, 200, step, x)


def products(x):
    return lax.fori_loop(0, 300, lambda _, y: jnp.tanh(y @ y.T), x)


def ensemble(member, *args, settings=(), **options):
    def build(progress):
        with _compiler.settings(**dict(settings)):
            f = jax.jit(sw.ensemble(member, progress=progress, **options))
            return functools.partial(f.lower(*args).compile(), *args)

    return build


def program(f, make):
    return lambda progress: functools.partial(sw.jit(f, progress=progress), make())


def sharded():
    rows = jax.NamedSharding(mesh_of(2), jax.P("x"))
    return jax.device_put(np.ones((200, 200), np.float32), rows)


CALLS = {
    "four chains": ensemble(chain, FOUR, settings={"width": 4}),
    "one member": ensemble(two_phases, FOUR[:1]),
    "a count known at run time": ensemble(
        chain, FOUR, np.int32(4_000_000), in_axes=(0, None)
    ),
    "nested": ensemble(draws, np.tile(FOUR, 2), settings={"width": 8, "nested": True}),
    "refill": ensemble(descent, np.tile(FOUR, 5000) * 50, settings={"width": 8}),
    "many short members": ensemble(lambda x: chain(x, 1000), np.tile(FOUR, 40_000)),
    "a split loop": ensemble(
        lambda x: lax.map(lambda y: chain(y, 100_000), x),
        np.ones((1, 2048), np.float32),
        settings={"width": 1, "split": True},
    ),
    "an uneven mesh": lambda p: ensemble(chain, FOUR[:3], mesh=mesh_of(4))(p),
    "collectives in a loop": lambda p: ensemble(
        with_sums, FOUR, axis_name="i", mesh=mesh_of(2)
    )(p),
    "blocks of XLA": ensemble(
        lambda x: chain(x, 300),
        np.ones((64, 8192), np.float32),
        settings={"threads": 2},
        backend="xla",
    ),
    "a program": program(jax.vmap(chain), lambda: FOUR),
    "an ensemble in a program": program(lambda x: sw.ensemble(chain)(x), lambda: FOUR),
    "a program that XLA splits": program(products, sharded),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_bar_moves_smoothly_to_its_end_and_changes_no_bit(name, terminal):
    call, shown = CALLS[name]("label"), set()
    # On a busy machine, the watcher may miss much of a call.
    for _ in range(60):
        screen = terminal()
        result = jax.block_until_ready(call())
        ((label, steps),) = screen.bars()
        assert label == "label" and steps == sorted(steps) and steps[-1] == 100
        shown |= {x // 10 for x in steps}
        if shown >= BETWEEN:
            break
    assert shown >= BETWEEN
    assert_array_equal(result, CALLS[name](False)())


def test_a_run_moves_its_bar_inside_a_chunk(terminal):
    shown = set()
    for _ in range(60):
        screen = terminal()
        sw.run(chain, 4, inputs=FOUR)
        ((_, steps),) = screen.bars()
        assert steps == sorted(steps) and "| 4/4 " in screen.getvalue().split("\r")[-1]
        if (shown := shown | {x // 10 for x in steps}) >= BETWEEN:
            break
    assert shown >= BETWEEN


def short(x):
    return chain(x, 100)


def test_each_pass_of_a_transformed_call_has_a_bar(terminal):
    screen, f = terminal(), sw.ensemble(short, progress=True)
    jax.block_until_ready(jax.vmap(f)(np.tile(FOUR, (3, 1))))
    jax.block_until_ready(jax.grad(lambda x: (f(x) ** 2).sum())(FOUR))
    ends = [(label, steps[-1]) for label, steps in screen.bars()]
    assert ends == [("short", 100), ("short", 100), ("short (backward)", 100)]


def test_later_calls_have_bars_and_compile_nothing(terminal, caplog):
    screen, x = terminal(), jnp.asarray(FOUR)
    calls = sw.ensemble(short, progress=True), sw.jit(short, progress=True)
    jax.block_until_ready([f(x) for f in calls])
    with jax.log_compiles():
        jax.block_until_ready([f(x) for f in calls * 2])
    assert not caplog.records and len(screen.bars()) == 6


def test_a_loop_of_quick_calls_does_not_fill_the_screen(monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    f = sw.ensemble(short, progress="quick")
    lax.fori_loop(0, 2000, lambda _, x: f(x), FOUR).block_until_ready()
    assert 0 < len(screen.bars()) < 200


def test_nothing_is_written_off_a_terminal(capfd):
    sw.ensemble(chain, progress=True)(FOUR).block_until_ready()
    assert capfd.readouterr() == ("", "")


def test_an_error_on_any_thread_closes_the_bar_short_of_its_end(terminal, caplog):
    def member(x):
        y = chain(x, 40_000_000)
        return eqx.error_if(y, y > 0, "positive")

    screen, f = terminal(), jax.jit(sw.ensemble(member, progress=True))
    with pytest.raises(Exception, match="positive"), ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: f(FOUR).block_until_ready()).result()
    ((_, steps),) = screen.bars()
    assert steps[-1] < 100


def test_an_error_of_the_callers_own_leaves_the_bar_alone(terminal):
    f, x = sw.jit(products, progress=True), sharded()
    f(x).block_until_ready()
    screen, result = terminal(), f(x)
    while not result.is_ready():
        with contextlib.suppress(ValueError):
            int("no number")
        time.sleep(0.001)
    assert [steps[-1] for _, steps in screen.bars()] == [100]


def test_ctrl_c_closes_the_bar_short_of_its_end(terminal):
    screen, main = terminal(), threading.main_thread().ident

    def press():
        while not screen.getvalue():
            threading.Event().wait(0.01)
        signal.pthread_kill(main, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=press, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            sw.ensemble(lambda x: chain(x, 2**31 - 1), progress=True)(FOUR)
    finally:
        signal.signal(signal.SIGINT, before)
    ((_, steps),) = screen.bars()
    assert steps[-1] < 100


@pytest.mark.parametrize("progress", [False, True])
def test_a_program_can_be_serialised(progress):
    f = sw.ensemble(short, progress=progress)
    compiled = jax.jit(f).lower(FOUR).compile()
    stored = pickle.loads(pickle.dumps(serialize_executable.serialize(compiled)))
    devices = jax.devices()[:1]
    loaded = serialize_executable.deserialize_and_load(
        *stored, execution_devices=devices
    )
    assert_array_equal(loaded(FOUR), f(FOUR))


def test_an_exported_program_has_no_bar():
    exported = jax.export.export(sw.jit(products, progress=True))(np.ones((200, 200)))
    assert "shardwise_" not in exported.mlir_module()


@pytest.mark.parametrize("wrap", [sw.ensemble, sw.jit])
def test_progress_must_be_a_flag_or_a_label(wrap):
    with pytest.raises(TypeError, match="True, False or a label, but it is 10"):
        wrap(short, progress=10)
