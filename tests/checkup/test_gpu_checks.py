"""Every check of `python -m shardwise --gpu`, on a simulated GPU."""

import dataclasses
import re

import jax
import pytest
from support.compiling import unoptimised  # noqa: F401
from support.grid import SIMULATED

from shardwise._checkup.gpu_checks import CHECKS, Rig

FINDINGS = {
    "launch": "starts a kernel",
    "answers": "agree with NumPy",
    "float32": "6,416 values have the CPU's bits",
    "heston": "the CPU's bits, and .*x the speed of jit\\(vmap\\) for 500 members",
    "epidemic": "the CPU's bits",
    "lorenz": "the CPU's bits",
    "float64": "6,416 values have the CPU's bits",
    "samplers": "1,203 values",
    "matrices": "12,832 values",
    "gradient": "404 values",
    "errors": "names the member",
    "callbacks": "only members that reach",
    "product": "between two kernels",
    "run": "401 values",
    "jit": "has a kernel",
    "mesh": "404 values have the CPU's bits, from a mesh of 2",
}


def rig(simulator=SIMULATED):
    return Rig(jax.devices()[1:3], jax.devices()[0], simulator, some=401, many=500)


@pytest.mark.parametrize("name", CHECKS)
def test_a_sound_gpu_passes(name):
    assert re.search(FINDINGS[name], CHECKS[name](rig()))


class RoundsDown:
    """A GPU with a fault that the known answers do not show."""

    grid = SIMULATED.grid

    def launch(self, call, operands, types):
        text = re.sub(r"(call .*llvm\.)roundeven", r"\1floor", call.kernel.llvm)
        kernel = dataclasses.replace(call.kernel, llvm=text)
        return SIMULATED.launch(call._replace(kernel=kernel), operands, types)


def test_bits_that_differ_are_listed():
    message = r"result\['rounded'\]: \d+ of 401, first at \(\d+,\): GPU .*0x.*, CPU"
    with pytest.raises(AssertionError, match=message):
        CHECKS["float32"](rig(RoundsDown()))
