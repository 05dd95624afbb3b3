"""Checks the GPU kernels of the benchmarks' members, without a GPU.

    python tools/assemble.py
    python tools/assemble.py heston newton

NVIDIA's `ptxas` assembles each workload of `benchmarks/workloads.py`, and each family
of `benchmarks/sizes.py` at each of its sizes. The table gives each thread's scratch
memory, and its registers / spilled bytes on each architecture. A few members also run
on a simulated grid and as emulated PTX, and must have the CPU's bits.
"""

import argparse
import os
import runpy
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
os.environ.update(SHARDWISE_CACHE_DIR="", JAX_PLATFORMS="cpu")

import jax
from support.grid import assembler, cases

MEMBERS = 4
SIZES = runpy.run_path(str(cases.BENCHMARKS / "sizes.py"))


def sized(family, size):
    step, start = family.build(size)

    def member(key):
        return jax.lax.scan(lambda s, _: (step(s), None), start(key), length=2)[0]

    return member, (jax.random.split(jax.random.key(0), MEMBERS),)


def problems():
    """Each one's name, size, precision, and what builds its member and arguments."""
    for name, workload in cases.workloads().items():
        yield name, "", workload.x64, partial(workload.build, MEMBERS)
    for name, family in SIZES["FAMILIES"].items():
        for size in family.sizes:
            yield name, size, False, partial(sized, family, size)


def cells(code):
    yield f"{code.scratch:,}"
    for architecture in assembler.ARCHITECTURES:
        # The members' kernel comes last.
        *_, usage = (assembler.assemble(k, architecture) for k in code.kernels)
        yield f"{usage.registers} / {usage.spilled}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME")
    names, listed = parser.parse_args().names, list(problems())
    known = dict.fromkeys(name for name, *_ in listed)
    if not set(names) <= set(known):
        parser.error(f"the names are {', '.join(known)}")
    if not assembler.ptxas():
        parser.error("this needs ptxas: pip install nvidia-cuda-nvcc-cu12")
    columns = "Member", "Scratch", *assembler.ARCHITECTURES
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
    for name, size, x64, build in listed:
        if name in (names or known):
            with jax.enable_x64(x64):
                member, args = build()
                case = cases.case_of(member, *args)
                cases.assert_gpu_has_the_cpus_bits(case)
                row = f"{name} {size}".strip(), *cells(cases.code_of(case))
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
