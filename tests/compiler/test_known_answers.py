"""A GPU gets no kernel until one with known answers has passed on it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.compiling import unoptimised  # noqa: F401
from support.grid import SIMULATED

import shardwise as sw
from shardwise._compiler import settings

X = np.arange(5, dtype=np.float32)


class Spied:
    """The simulated GPU. Each is another device, and so is checked afresh."""

    grid = SIMULATED.grid

    def __init__(self):
        self.calls = []

    def launch(self, call, operands, types):
        self.calls.append(call)
        return SIMULATED.launch(call, operands, types)


class KeepsItsQueue(Spied):
    queue = None

    def launch(self, call, operands, types):
        if not call.aliases:
            return super().launch(call, operands, types)
        queue = operands[-1] if self.queue is None else self.queue
        results = super().launch(call, [*operands[:-1], queue], types)
        self.queue = results[-2]
        return results


class Rewrites(Spied):
    def __init__(self, old, new):
        super().__init__()
        self.old, self.new = old, new

    def launch(self, call, operands, types):
        text = call.kernel.llvm.replace(self.old, self.new)
        kernel = dataclasses.replace(call.kernel, llvm=text)
        return super().launch(call._replace(kernel=kernel), operands, types)


class Unknown(Spied):
    def launch(self, call, operands, types):
        return list(jax.ffi.ffi_call("no_such_target", types)(*operands))


def doubled(device, backend="lanes"):
    with settings(gpu=device):
        return sw.ensemble(lambda x: x * 2, backend=backend)(X)


def test_the_check_runs_once_and_before_the_first_kernel():
    device = Spied()
    np.testing.assert_array_equal(doubled(device), X * 2)
    *checks, first = device.calls
    doubled(device)

    assert device.calls == [*checks, first, first]
    # Shared work and members, twice.
    assert [call.kernel.name.split("_")[1] for call in checks] == 2 * [
        "shared",
        "members",
    ]


@pytest.mark.parametrize(
    ("device", "message"),
    [
        (KeepsItsQueue(), "wrong answers: loop length in the second call"),
        (Rewrites("fdiv ", "fmul "), r"wrong answers: quotient in the first call, q"),
        (Unknown(), "did not run: .*no_such_target"),
    ],
)
def test_lanes_raises_on_a_gpu_that_fails(device, message):
    with pytest.raises(RuntimeError, match=f"(?s){message}.*shardwise --gpu"):
        doubled(device)


def test_auto_needs_no_check():
    np.testing.assert_array_equal(doubled(Unknown(), "auto"), X * 2)


def test_the_check_passes_under_strict_settings_inside_transformations():
    total = lambda x: sw.ensemble(jnp.square, backend="lanes")(x).sum()
    x = jax.device_put(X)
    with (
        settings(gpu=Spied()),
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.transfer_guard("disallow_explicit"),
        jax.debug_nans(True),
        jax.check_tracer_leaks(True),
    ):
        slopes = jax.jit(jax.grad(total))(x)
    np.testing.assert_array_equal(slopes, 2 * X)
