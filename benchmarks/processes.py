"""Independent members in two one-core processes, beside one such process.

    python benchmarks/processes.py

It needs Linux and two cores. The processes talk over loopback. Two unconnected
processes with half of the members each show the most that the machine allows: two
virtual cores may be one real one.
"""

import os
import socket
import statistics
import subprocess
import sys
import time

MEMBERS, ROUNDS = 2**19, 15


def work(address, processes, index, core, members):
    """Print this process's median time. Each round waits for the slowest process."""
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[core]})
    # JAX sizes its thread pools by the cores that it finds, so it comes second.
    import jax
    import numpy as np
    from jax.experimental.multihost_utils import sync_global_devices
    from workloads import heston

    import shardwise as sw

    jax.distributed.initialize(
        address,
        processes,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("processes",))
    member, (keys,) = heston(members)
    sharding = jax.NamedSharding(mesh, jax.P("processes"))
    keys = jax.jit(lambda keys: keys, out_shardings=sharding)(keys)
    paths, times = sw.ensemble(member, mesh=mesh, backend="lanes"), []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        paths(keys).block_until_ready()
        sync_global_devices("round")
        times.append(time.perf_counter() - start)
    print(statistics.median(times))


def launch(cores, members):
    """Start one ensemble, with a process on each of `cores`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return [
        subprocess.Popen(
            [
                sys.executable,
                __file__,
                address,
                *map(str, (len(cores), i, core, members)),
            ],
            stdout=subprocess.PIPE,
            text=True,
        )
        for i, core in enumerate(cores)
    ]


def slowest(workers):
    return max(float(worker.communicate()[0].split()[-1]) for worker in workers)


def main():
    times = {
        "one process": slowest(launch([0], MEMBERS)),
        "two processes": slowest(launch([0, 1], MEMBERS)),
        "two, unconnected": slowest(
            launch([0], MEMBERS // 2) + launch([1], MEMBERS // 2)
        ),
    }
    print(f"{MEMBERS:,} Heston paths")
    for name, seconds in times.items():
        print(
            f"  {name:18}{1e3 * seconds:9.1f} ms{times['one process'] / seconds:7.2f}x"
        )


if __name__ == "__main__":
    work(sys.argv[1], *map(int, sys.argv[2:])) if sys.argv[1:] else main()
