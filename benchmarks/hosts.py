"""`sw.run` in two one-core processes, beside one such process, with wide outputs.

    python benchmarks/hosts.py [MEMBERS]

Each member returns a random walk of 100 kB. The bytes are all that crossed loopback
during one call, so nothing else should be using it. It needs Linux and two cores. Two
unconnected processes with half of the members each show the most that the machine
allows. The store is in memory (/dev/shm), since one disk would be the limit of both.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS, REPEATS = 25_000, 2


def loopback_bytes():
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def work(address, folder, processes, index, core, members):
    """Print the best time, and the fewest bytes, of each case."""
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[core]})
    # JAX sizes its thread pools by the cores that it finds, so it comes second.
    import jax
    import numpy as np
    from jax.experimental.multihost_utils import sync_global_devices

    import shardwise as sw

    jax.distributed.initialize(
        address,
        processes,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("processes",))

    def walk(key):
        return jax.numpy.cumsum(jax.random.normal(key, (STEPS,)))

    def measure(n, store):
        sync_global_devices("start")
        before, start = loopback_bytes(), time.perf_counter()
        options = {"keep": bool(store), "store": store, "progress": False}
        sw.run(walk, n, key=jax.random.key(0), mesh=mesh, **options)
        sync_global_devices("end")
        cost = time.perf_counter() - start, loopback_bytes() - before
        if store and index == 0:
            shutil.rmtree(store)
        return cost

    found, stored = {}, f"{folder}/{address.rpartition(':')[2]}"
    for name, n, store in (
        ("keep=False", members, None),
        ("store", members // 4, stored),
    ):
        measure(n // 4, store)  # This compiles.
        _, few = measure(n // 4, store)
        seconds, many = map(min, zip(*(measure(n, store) for _ in range(REPEATS))))
        found[name] = seconds, few, many, n
    print(json.dumps(found))


def launch(folder, cores, members):
    """Start one run, with a process on each of `cores`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, address, folder, str(len(cores))]
    return [
        subprocess.Popen(
            [*command, *map(str, (i, core, members))], stdout=subprocess.PIPE
        )
        for i, core in enumerate(cores)
    ]


def slowest(workers):
    found = [json.loads(x.communicate()[0].splitlines()[-1]) for x in workers]
    return {name: max(each[name] for each in found) for name in found[0]}


def main(members=16384):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        one = slowest(launch(folder, [0], members))
        two = slowest(launch(folder, [0, 1], members))
        halves = [x for core in (0, 1) for x in launch(folder, [core], members // 2)]
        apart = slowest(halves)
    for name, (_, few, many, n) in two.items():
        print(f"{name}: {n:,} members, {n * STEPS * 4 / 1e6:,.0f} MB of outputs")
        rows = {"one process": one, "two processes": two, "two, unconnected": apart}
        for label, found in rows.items():
            seconds = found[name][0]
            print(f"  {label:18}{seconds:7.2f} s{one[name][0] / seconds:7.2f}x")
        print(f"  MB between them: {many / 1e6:.1f} ({few / 1e6:.1f} for {n // 4:,})")


if __name__ == "__main__":
    if sys.argv[2:]:
        work(*sys.argv[1:3], *map(int, sys.argv[3:]))
    else:
        main(*map(int, sys.argv[1:]))
