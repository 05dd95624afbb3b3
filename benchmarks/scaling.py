"""How an ensemble's costs change with its size.

python benchmarks/scaling.py few       1 and 4 members, beside jit(vmap)
python benchmarks/scaling.py many      time and memory at ten times the members
python benchmarks/scaling.py compile   first calls, by program length and array size
"""

import argparse
import os
import resource
from functools import partial

import jax
import jax.numpy as jnp
import jax.random as jr
from timing import best, once
from workloads import WORKLOADS

import shardwise as sw


def few() -> None:
    print(f"{'speed over jit(vmap)':22} {'1 member':>9} {'4 members':>10}")
    for name, workload in WORKLOADS.items():
        jax.config.update("jax_enable_x64", workload.x64)
        ratios = []
        for n in (1, 4):
            member, args = workload.build(n)
            runs = sw.ensemble(member), jax.jit(jax.vmap(member))
            ours, theirs = best(*(partial(run, *args) for run in runs), seconds=0.5)
            ratios.append(theirs / ours)
        print(f"{name:22} {ratios[0]:9.2f} {ratios[1]:10.2f}", flush=True)


def many() -> None:
    def member(key):  # 40 kB of state, and one number out
        return jnp.sort(jr.normal(key, (10_000,)))[9_900]

    peaks, run = [], sw.ensemble(member)
    for n in (1_000, 10_000):
        once(partial(run, jr.split(jr.key(0), n)))
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    print(f"peak memory at ten times the members: {peaks[1] / peaks[0]:.2f}x")
    for name, workload in WORKLOADS.items():
        jax.config.update("jax_enable_x64", workload.x64)
        problems = [workload.build(workload.members * k) for k in (1, 10)]
        small, large = best(*(partial(sw.ensemble(f), *args) for f, args in problems))
        print(f"{name:14} takes {large / small:.1f}x as long", flush=True)


def compile_time() -> None:
    os.environ["SHARDWISE_CACHE_DIR"] = ""

    def first_call(steps: int, size: int) -> float:
        def member(x):
            for k in range(steps):
                x = jnp.tanh(x) + x.mean() / (k + 2)
            return x[0]

        return once(partial(sw.ensemble(member), jnp.ones((64, size))))

    first_call(1, 16)
    for steps, size in ((10, 100), (100, 100), (1000, 100), (100, 10_000)):
        print(f"{steps:5} steps on {size:6} elements: {first_call(steps, size):.2f} s")


if __name__ == "__main__":
    parts = {"few": few, "many": many, "compile": compile_time}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
