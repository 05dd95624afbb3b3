"""Checks the launch against XLA's real GPU compiler and runtime, without a GPU.

It takes Linux, a C compiler, the headers and `ptxas` of CUDA 13, and JAX's plugin
without NVIDIA's libraries:

    pip install jax==0.11.2 jax-cuda13-pjrt==0.11.2 jax-cuda13-plugin==0.11.2
    python tools/xla_gpu/check.py --cuda /usr/local/cuda

The stand-in for the driver runs our kernels, from the text and the pointers that XLA
hands it. It skips XLA's own, so a program that needs them is only compiled.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import stand_in
from jax import lax
from jax.experimental import serialize_executable
from numpy.testing import assert_array_equal, assert_raises_regex

import shardwise as sw
from shardwise._checkup import gpu_checks, members
from shardwise._compat import forget_failed_effects
from shardwise._compiler.gpu.cuda import TARGET, fail

X = np.arange(40, dtype=np.int32)


def lanes(member, *args, **options):
    return sw.ensemble(member, *args, backend="lanes", **options)


def the_commands_checks_of_kernels_alone():
    rig = gpu_checks.Rig(jax.devices(), jax.devices("cpu")[0], some=100)
    for name in "launch", "answers", "float32", "float64", "samplers", "matrices":
        print(f"  {name}: {gpu_checks.CHECKS[name](rig)}", flush=True)


def each_launch_in_a_loop_and_a_graph_has_a_fresh_queue():
    add = lanes(lambda x: x + 1)
    f = jax.jit(lambda x: lax.fori_loop(0, 3, lambda _, x: add(add(add(x))), x))
    held = [f(X + k) for k in range(3)]  # New buffers make XLA update its graph.
    assert_array_equal(held, [X + k + 9 for k in range(3)])
    assert stand_in.launched[-1].in_graph


def equal_empty_and_constant_operands_keep_their_places():
    table = np.arange(100, dtype=np.int32) ** 2
    member = lambda x, none, y: (none + x, jnp.asarray(table)[x + y])
    f = jax.jit(lambda x, none: lanes(member)(x, none, x))
    assert_array_equal(f(X, np.zeros((len(X), 0), np.int32))[1], table[2 * X])


def a_donated_operand_is_not_overwritten_early():
    f = jax.jit(lanes(lambda k, x: x[::-1][k], (0, None)), donate_argnums=1)
    assert_array_equal(f(X, jnp.asarray(X)), X[::-1])


def equal_calls_are_merged():
    square = lanes(lambda x: x * x)
    f = jax.jit(lambda x: lanes(jnp.add)(square(x), square(x))).lower(X).compile()
    stand_in.launched.clear()
    assert_array_equal(f(X), 2 * X * X)
    assert len(stand_in.launched) == 2


def a_kernel_takes_over_a_thousand_arrays():
    reverse = lanes(lambda xs: [x + 1 for x in xs[::-1]])
    assert_array_equal(reverse([X + k for k in range(600)])[0], X + 600)


def each_device_loads_and_runs_its_own_kernel():
    f = lanes(lambda x: x * 3, mesh=jax.sharding.Mesh(jax.devices(), "i"))
    assert_array_equal(f(X), X * 3)
    assert {launch.device for launch in stand_in.launched[-2:]} == {0, 1}


def a_serialised_executable_runs():
    compiled = jax.jit(lanes(lambda x: x - 5)).lower(X).compile()
    kept, here = serialize_executable.serialize(compiled), jax.devices()[:1]
    loaded = serialize_executable.deserialize_and_load(*kept, execution_devices=here)
    assert_array_equal(loaded(X), X - 5)


def an_exported_program_runs():
    allowed = [jax.export.DisabledSafetyCheck.custom_call(TARGET)]
    exported = jax.export.export(jax.jit(lanes(jnp.negative)), disabled_checks=allowed)
    assert_array_equal(exported(X).call(X), -X)


def a_detached_program_can_fail():
    with assert_raises_regex(jax.errors.JaxRuntimeError, "on purpose"):
        jax.jit(lambda: fail("on purpose") or X)().block_until_ready()
    forget_failed_effects()
    assert_array_equal(lanes(jnp.negative)(X), -X)


def programs_with_work_for_xla_compile():
    mesh = jax.sharding.Mesh(jax.devices(), "i")
    grow = lanes(members.growth, (0, None), axis_name="members", mesh=mesh)
    checked = lanes(lambda x: eqx.error_if(x, x < 0, "negative"))
    programs = [
        (jax.grad(lambda rates: grow(X[:39], rates).sum()), np.ones(3, np.float32)),
        (lambda w: lanes(members.layer, (0, None))(X, w), np.ones((200, 200), "f4")),
        (lambda x: lax.cond(x[0] > 0, checked, jnp.sort, x), X),
        (lanes(jnp.negative), jax.device_put(X, jax.NamedSharding(mesh, jax.P("i")))),
    ]
    for f, x in programs:
        assert TARGET in jax.jit(f).lower(x).compile().as_text()


def no_kernel_starts_before_its_operands_are_ready():
    """The stand-in aborts if XLA treats ours as it does its own."""
    step = lambda x: jnp.flip(lanes(jnp.negative)(jnp.flip(x) * 3)).cumsum()
    for f in step, lambda x: step(step(step(step(x)))):
        jax.jit(f)(X).block_until_ready()


CHECKS = (
    the_commands_checks_of_kernels_alone,
    each_launch_in_a_loop_and_a_graph_has_a_fresh_queue,
    equal_empty_and_constant_operands_keep_their_places,
    a_donated_operand_is_not_overwritten_early,
    equal_calls_are_merged,
    a_kernel_takes_over_a_thousand_arrays,
    each_device_loads_and_runs_its_own_kernel,
    a_serialised_executable_runs,
    an_exported_program_runs,
    programs_with_work_for_xla_compile,
    no_kernel_starts_before_its_operands_are_ready,
    a_detached_program_can_fail,
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cuda", type=Path, default="/usr/local/cuda")
    parser.add_argument("--only", default="", help="a part of a check's name")
    parser.add_argument("--built", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.built:
        with tempfile.TemporaryDirectory() as folder:
            variables = os.environ | stand_in.environment(Path(folder), options.cuda)
            command = sys.executable, *sys.argv, "--built"
            return subprocess.run(command, env=variables, check=False).returncode
    stand_in.start()
    print(f"JAX {jax.__version__} on {jax.devices()}")
    for check in CHECKS:
        if options.only in check.__name__:
            print(check.__name__.replace("_", " "), flush=True)
            check()
    print("All passed.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
