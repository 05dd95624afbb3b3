"""A `lanes.Case` as GPU kernels."""

import runpy
from pathlib import Path

import jax
import numpy as np
from support.lanes import Case, on_lanes

from shardwise._compiler import gpu
from shardwise._compiler.kernel import program_maker

from . import EMULATED, SIMULATED

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
ON_GPU = [{"gpu": SIMULATED}, {"gpu": EMULATED}]


def code_of(case):
    return gpu.generate(program_maker(case.jaxpr, case.mapped))


def workloads():
    return runpy.run_path(str(BENCHMARKS / "workloads.py"))["WORKLOADS"]


def case_of(member, *args):
    """For a member whose arguments are pytrees."""
    leaves, tree = jax.tree.flatten(args)
    return Case(lambda *leaves: member(*tree.unflatten(leaves)), tuple(leaves))


def assert_same_bytes(found, expected, label=""):
    """Even a NaN must have the same sign and payload."""
    for k, (x, y) in enumerate(zip(found, expected, strict=True)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        words = (np.ravel(z).view(f"u{z.real.itemsize}") for z in (x, y))
        np.testing.assert_array_equal(*words, f"{label} result {k}: {x} and {y}")


def assert_gpu_has_the_cpus_bits(*cases, assert_same=assert_same_bytes):
    for case in cases:
        case.layouts = [{"width": 1}, *ON_GPU]
    for expected, simulated, emulated in on_lanes(*cases):
        assert_same(simulated, expected, "simulated")
        assert_same(emulated, expected, "emulated")
