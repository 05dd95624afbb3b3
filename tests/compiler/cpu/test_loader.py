"""A kernel is loaded while XLA can run it, and no longer."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental import serialize_executable
from numpy.testing import assert_array_equal

import shardwise as sw
from shardwise._compiler.cpu import launch, loader

X = np.arange(40, dtype=np.int32)


def program(number):
    return jax.jit(sw.ensemble(lambda x: x * number, backend="lanes"))


def loaded():
    gc.unfreeze()  # Earlier tests' programs may hold kernels.
    gc.collect()
    return set(loader.loader().kernels)


def forget():
    jax.clear_caches()
    gc.collect()


@pytest.fixture
def new_kernels():
    before = loaded()
    return lambda: len(loaded() - before)


def test_a_dropped_program_leaves_nothing_and_can_be_compiled_again(new_kernels):
    for _ in range(2):
        before = weakref.WeakSet(launch._codes)
        call = program(1001)
        assert_array_equal(call(X), X * 1001)
        assert new_kernels() == 1
        del call
        forget()
        assert new_kernels() == 0
        assert set(launch._codes) <= set(before)


def test_a_forked_child_leaves_llvm_alone(new_kernels, monkeypatch):
    call = program(1005)
    assert_array_equal(call(X), X * 1005)
    with monkeypatch.context() as child:
        child.setattr(loader.loader(), "_process", -1)
        del call
        forget()
        assert new_kernels() == 1
    assert new_kernels() == 0


def test_a_sweep_unloads_as_it_goes(new_kernels):
    for number in range(2000, 2012):
        assert_array_equal(sw.ensemble(lambda x, n=number: x * n)(X), X * number)
    gc.collect()
    assert new_kernels() <= 2


def test_a_kernel_stays_until_its_last_executable_goes(new_kernels):
    first, second = (program(1002).lower(X).compile() for _ in range(2))
    del first
    forget()
    assert new_kernels() == 1
    assert_array_equal(second(X), X * 1002)


def test_a_lowered_or_serialised_program_outlives_its_kernel(new_kernels):
    lowered = program(1003).lower(X)
    saved = serialize_executable.serialize(program(1004).lower(X).compile())
    forget()
    assert new_kernels() == 0
    assert_array_equal(lowered.compile()(X), X * 1003)
    revived = serialize_executable.deserialize_and_load(
        *saved, execution_devices=jax.devices()[:1]
    )
    assert_array_equal(revived(X), X * 1004)


def test_a_program_that_is_dropped_while_it_runs_is_right(new_kernels):
    trips = 200_000_000
    power = sw.ensemble(lambda n: lax.fori_loop(0, n, lambda _, x: x * 3, np.uint32(1)))
    counts = np.full(16, trips, np.int32)
    # With a large product in it, XLA runs a program in the background.
    square = np.ones((200, 200), np.float32)
    call = jax.jit(lambda n, x: (power(n), x @ x)).lower(counts, square).compile()
    forget()
    result, _ = call(counts, square)
    del call
    assert new_kernels() == 1 or result.is_ready()
    assert_array_equal(result, pow(3, trips, 2**32))


def test_threads_may_load_run_and_drop_the_same_kernels():
    def work(start):
        for k in range(start, start + 6):
            assert_array_equal(program(3000 + k % 3)(X), X * (3000 + k % 3))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def test_a_kernel_for_another_machine_is_refused(monkeypatch):
    lowered = program(1006).lower(X)
    monkeypatch.setattr(loader.loader(), "mark", b"another")
    with pytest.raises(jax.errors.JaxRuntimeError, match="another kind of CPU"):
        lowered.compile()
