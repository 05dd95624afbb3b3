"""Compares random members on lanes with `jax.vmap`, for the seeds FIRST to LAST.

    python tools/fuzz.py 0 19999
    python tools/fuzz.py 1234 1234 --kind moves --show

Each seed makes a program of each kind: `whole` numbers in any operation, `nests` of
loops, edge values that a member only `moves`, edge values as `constants`, `counters`
that wrap round, `complex` functions on their cuts, and large operations at the edges of
their `tiles`. A bad kernel may crash, so child processes do the work.

    python tools/fuzz.py 0 19999 --kind plans

Two more kinds run only when named, and compare whole programs under `sw.jit` with what
they mean. `programs` compiles them. `plans` does not, and is many times quicker.

    python tools/fuzz.py 0 399 --gpu

This needs no GPU. It compares each member's bits on lanes with those of its GPU
kernels, on a simulated grid and as emulated PTX, and has `ptxas` assemble them.
"""

import argparse
import faulthandler
import gc
import multiprocessing
import os
import sys
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
os.environ.update(SHARDWISE_CACHE_DIR="", JAX_PLATFORMS="cpu")

import jax
from support import fuzz, whole
from support.grid import assembler

SEEDS_PER_PROCESS = 100
SECONDS_PER_BATCH = 600
FUZZERS = {kind: fuzzer for fuzzer in (fuzz, whole) for kind in fuzzer.KINDS}


def disagreements(batch, kind, gpu):
    if gpu:
        return fuzz.gpu_disagreements(batch, assembler.ARCHITECTURES, kind)
    return FUZZERS[kind].disagreements(batch, kind=kind)


def work(seeds, kinds, gpu, following, failures):
    faulthandler.enable()
    # Collecting garbage and noting source lines would take a tenth of the time.
    gc.set_threshold(200_000)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    for number, batch in enumerate(fuzz.batches(seeds)):
        # Checks change the machine code, so the code that users get has its turn too.
        os.environ["SHARDWISE_CHECKS"] = str(1 - number % 2)
        faulthandler.dump_traceback_later(SECONDS_PER_BATCH, exit=True)
        for kind in kinds:
            for seed, report in disagreements(batch, kind, gpu).items():
                print(f"Seed {seed} of {kind} failed:\n{report}", flush=True)
                failures.value += 1
        following.value = batch.stop


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--show", action="store_true", help="print each program too")
    parser.add_argument("--kind", choices=FUZZERS, action="append")
    parser.add_argument("--gpu", action="store_true", help="check the GPU's kernels")
    options = parser.parse_args()
    seeds = range(options.first, options.last + 1)
    kinds = options.kind or fuzz.KINDS
    if options.gpu and not set(kinds) <= set(fuzz.KINDS):
        parser.error(f"--gpu takes only these kinds: {', '.join(fuzz.KINDS)}")
    if options.gpu and not assembler.ptxas():
        parser.error("--gpu needs ptxas: pip install nvidia-cuda-nvcc-cu12")
    for seed, kind in product(seeds, kinds) if options.show else ():
        print(FUZZERS[kind].describe(seed, kind))

    context = multiprocessing.get_context("spawn")
    following, failures = context.Value("q", seeds.start), context.Value("q", 0)
    lost = 0
    # A process that compiles nothing stays small.
    most = SEEDS_PER_PROCESS * (20 if kinds == ["plans"] else 1)
    while following.value < seeds.stop:
        share = range(following.value, seeds.stop)[:most]
        arguments = share, kinds, options.gpu, following, failures
        child = context.Process(target=work, args=arguments)
        child.start()
        child.join()
        if child.exitcode:
            batch = fuzz.batches(range(following.value, seeds.stop))[0]
            print(f"One of the seeds {batch[0]} to {batch[-1]} crashed or hung.")
            lost += len(batch)
            following.value, failures.value = batch.stop, failures.value + 1
        done = following.value - seeds.start - lost
        print(f"{done:,} seeds, {failures.value} failures", flush=True)
    return bool(failures.value)


if __name__ == "__main__":
    sys.exit(main())
