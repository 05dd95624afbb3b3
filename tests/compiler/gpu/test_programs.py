"""Benchmarks and random members as GPU kernels. The tools go through many more."""

import jax
import pytest
from support import fuzz
from support.grid.assembler import ARCHITECTURES, assemble, ptxas
from support.grid.cases import (
    assert_gpu_has_the_cpus_bits,
    case_of,
    code_of,
    workloads,
)

WORKLOADS = workloads()
needs_ptxas = pytest.mark.skipif(not ptxas(), reason="NVIDIA has no ptxas for this OS")


@needs_ptxas
@pytest.mark.parametrize("name", WORKLOADS)
def test_ptxas_assembles_each_workload_and_it_has_the_cpus_bits(name, record_property):
    with jax.enable_x64(WORKLOADS[name].x64):
        member, args = WORKLOADS[name].build(4)
        case = case_of(member, *args)
        assert_gpu_has_the_cpus_bits(case)
        code = code_of(case)
    for architecture in ARCHITECTURES:
        *_, usage = (assemble(kernel, architecture) for kernel in code.kernels)
        record_property(architecture, usage)
        assert usage.registers > 0


@pytest.mark.parametrize("kind", fuzz.KINDS)
@pytest.mark.parametrize("seeds", [range(2), range(20, 21)], ids=["32", "64"])
def test_random_members_have_the_cpus_bits_and_assemble(kind, seeds):
    failures = fuzz.gpu_disagreements(seeds, ARCHITECTURES if ptxas() else (), kind)
    assert not failures, "\n".join(f"Seed {k}: {v}" for k, v in failures.items())
