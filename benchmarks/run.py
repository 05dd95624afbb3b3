"""What `run` costs beside a bare ensemble, and whether its memory stays flat.

    python benchmarks/run.py [--billion]

Exits with an error if `run` takes over 1.1 times as long as the ensemble (1.2 with a
store), or if peak memory grows by 15% from 10^7 to 10^8 members.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.random as jr
from workloads import heston

import shardwise as sw

PATHS = 2**22
REPEATS = 3


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def overhead(folder):
    member, (keys,) = heston(PATHS)
    paths = sw.ensemble(member)

    def stored():
        store = tempfile.mkdtemp(dir=folder)
        sw.run(member, PATHS, key=jr.key(0), store=store, progress=False)

    contenders = {
        "ensemble": (lambda: jax.block_until_ready(paths(keys)), 1.0),
        "run": (lambda: sw.run(member, PATHS, key=jr.key(0), progress=False), 1.1),
        "run with a store": (stored, 1.2),
    }
    # Taking turns spreads the machine's noise over all three.
    rounds = [
        [timed(work) for work, _ in contenders.values()] for _ in range(REPEATS + 1)
    ]
    print(f"heston, {PATHS:,} paths")
    bare, passed = min(times[0] for times in rounds[1:]), True
    for (name, (_, limit)), (first, *later) in zip(contenders.items(), zip(*rounds)):
        ratio = min(later) / bare
        passed &= ratio <= limit
        print(
            f"  {name:<17}{min(later):6.2f} s {ratio:6.2f}x   first call {first:.2f} s"
        )
    return passed


def stream(n):
    """Seconds and peak bytes for the statistics of `n` uniform draws."""
    start = time.perf_counter()
    result = sw.run(jr.uniform, n, key=jr.key(0), keep=False, progress=False)
    seconds = time.perf_counter() - start
    assert abs(result.mean - 0.5) < 5 * result.stderr, result
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak * (1 if sys.platform == "darwin" else 1024)


def memory(powers):
    print("uniform draws with keep=False, each count in a new process")
    peaks, spawn = [], multiprocessing.get_context("spawn")
    for power in powers:
        with ProcessPoolExecutor(1, spawn) as pool:
            seconds, peak = pool.submit(stream, 10**power).result()
        peaks.append(peak)
        growth = peak / peaks[0]
        print(
            f"  10^{power:<14}{seconds:6.2f} s {peak / 2**20:6.0f} MiB {growth:6.2f}x"
        )
    return peaks[1] < 1.15 * peaks[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--billion", action="store_true", help="also run 10^9 members")
    powers = (7, 8, 9) if parser.parse_args().billion else (7, 8)
    # Memory goes first: on Linux a child's peak starts from its parent's.
    with tempfile.TemporaryDirectory() as folder:
        passed = [memory(powers), overhead(folder)]
    if not all(passed):
        sys.exit("A target was missed.")
