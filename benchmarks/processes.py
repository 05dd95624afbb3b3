"""Independent members in two one-core processes, beside one such process.

    python benchmarks/processes.py

It needs Linux and two cores. The processes talk over loopback.
"""

import os
import socket
import subprocess
import sys
import time

MEMBERS, ROUNDS = 2**19, 15


def work(address, processes, index):
    """Print this process's best time. Each round waits for the slowest process."""
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[index]})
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
    member, (keys,) = heston(MEMBERS)
    sharding = jax.NamedSharding(mesh, jax.P("processes"))
    keys = jax.jit(lambda keys: keys, out_shardings=sharding)(keys)
    paths, times = sw.ensemble(member, mesh=mesh, backend="lanes"), []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        paths(keys).block_until_ready()
        sync_global_devices("round")
        times.append(time.perf_counter() - start)
    print(min(times))


def measure(processes):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, address, str(processes)]
    workers = [
        subprocess.Popen([*command, str(index)], stdout=subprocess.PIPE, text=True)
        for index in range(processes)
    ]
    return max(float(worker.communicate()[0].split()[-1]) for worker in workers)


def main():
    one, two = measure(1), measure(2)
    print(f"{MEMBERS:,} Heston paths")
    print(f"  one process   {1e3 * one:9.1f} ms")
    print(f"  two processes {1e3 * two:9.1f} ms")
    print(f"  {one / two:.2f}x")


if __name__ == "__main__":
    work(sys.argv[1], *map(int, sys.argv[2:])) if sys.argv[1:] else main()
