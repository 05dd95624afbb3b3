"""Benchmarks and random members as GPU kernels. The tools go through many more."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import fuzz
from support.grid.assembler import ARCHITECTURES, assemble, ptxas
from support.grid.cases import (
    assert_gpu_has_the_cpus_bits,
    case_of,
    code_of,
    workloads,
)

import shardwise as sw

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
        record_property(architecture, str(usage))
        assert usage.registers > 0


@needs_ptxas
def test_the_assemblers_work_does_not_grow_with_an_arrays_size():
    def size(n):
        step = lambda i, x: x.T * 3 + jnp.cumsum(x[::-1].ravel()).reshape(n, n)
        case = case_of(lambda x: lax.fori_loop(0, 6, step, x), jnp.ones((2, n, n), int))
        return assemble(code_of(case).members, "sm_90").code

    assert max(map(size, (10, 16, 100))) < 2 * size(1000)


@needs_ptxas
def test_a_regions_assembly_is_one_module_even_with_shared_work():
    # Both kernels need the table of `sin`, and the functions for it and for `%`.
    member = lambda x: (jnp.sin(x * (jnp.sin(jnp.arange(99.0)) % 0.3)) % 0.2).sum()
    report = sw.ensemble(member, backend="lanes").explain(jnp.ones(4)).on("cuda")
    (region,) = report.regions

    assert region.assembly.count(".entry") == 2
    assert region.assembly.count(".func") >= 4
    assert assemble(SimpleNamespace(ptx=region.assembly), "sm_90").registers > 0


@pytest.mark.parametrize("kind", fuzz.KINDS)
@pytest.mark.parametrize("seeds", [range(1), range(20, 21)], ids=["32", "64"])
def test_random_members_have_the_cpus_bits_and_assemble(kind, seeds):
    failures = fuzz.gpu_disagreements(seeds, ARCHITECTURES if ptxas() else (), kind)
    assert not failures, "\n".join(f"Seed {k}: {v}" for k, v in failures.items())
