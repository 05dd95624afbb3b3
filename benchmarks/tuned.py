"""What the ensemble benchmarks share: a device for each core, and a stopwatch."""

import contextlib
import os
import runpy
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np

from shardwise._regions.exchange.sums import Sum


def example(name):
    """The names that an example defines."""
    path = Path(__file__).parents[1] / "examples" / f"{name}.py"
    return SimpleNamespace(**runpy.run_path(str(path)))


def core_mesh():
    """A mesh with a device for each core, which is how plain JAX uses them all."""
    jax.config.update(
        "jax_num_cpu_devices", 2 ** int(np.log2(len(os.sched_getaffinity(0))))
    )
    return jax.sharding.Mesh(np.array(jax.devices()), ("cores",))


@contextlib.contextmanager
def plain_sums():
    """Compile ensembles with XLA's own sums, to price the reproducible ones."""
    plain = lambda terms, lanes: Sum(terms.sum(0), terms.shape[1:], terms.dtype, lanes)
    with mock.patch.multiple(Sum, of=plain, is_binned=False):
        yield


def race(contenders, *args, rounds=7):
    """Each compiled function's best seconds, and its result. They take turns."""
    best, results = dict.fromkeys(contenders, np.inf), {}
    for _ in range(rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            results[name] = jax.block_until_ready(run(*args))
            best[name] = min(best[name], time.perf_counter() - start)
    return best, results


def price_of_sums(ours, plain, *args):
    """The median of `ours` over `plain`. It is near 1, so it needs many pairs."""
    pairs = [
        race({"ours": ours, "plain": plain}, *args, rounds=1)[0] for _ in range(61)
    ]
    return np.median([pair["ours"] / pair["plain"] for pair in pairs])


def report(title, best, price):
    """Print the times of "shardwise" and its peers, and the price of its sums."""
    ours = best["shardwise"]
    peer = min(t for name, t in best.items() if name != "shardwise")
    print(title)
    for name, seconds in best.items():
        print(f"  {name:22}{1e3 * seconds:9.1f} ms")
    print(f"  {peer / ours:.1f}x the fastest peer")
    print(f"  reproducible sums add {price - 1:+.1%}")
