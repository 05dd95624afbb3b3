"""One ensemble of interacting particles over several processes or hosts.

Each particle is pulled toward the mean of all, and shaken by noise. The run prints the
final variance beside its exact value, the variance's derivative by the pull, and a
digest of all results. The digest is the same for any number of processes and devices.

In one process:

    python several_hosts.py

By hand, once for each process, with the address of process 0:

    python several_hosts.py --coordinator 127.0.0.1:5000 --processes 2 --id 0 &
    python several_hosts.py --coordinator 127.0.0.1:5000 --processes 2 --id 1

Under SLURM, which tells JAX the address and the ids. One task uses all of its cores:

    srun --nodes=4 --ntasks-per-node=1 --exclusive python several_hosts.py --slurm
"""

import argparse
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils

import shardwise as sw

STEPS, DT, PULL = 40, 0.05, 1.5


def particle(key, pull):
    """One particle's last position, and the variance of all of them."""

    def step(x, key):
        drift = pull * (lax.pmean(x, "particles") - x)
        return x + drift * DT + DT**0.5 * jax.random.normal(key), None

    x, _ = lax.scan(step, jnp.float32(0), jax.random.split(key, STEPS))
    return x, lax.pmean((x - lax.pmean(x, "particles")) ** 2, "particles")


def exact(pull, bump=1e-6):
    """The variance of infinitely many particles, and its derivative by the pull."""
    kept = (1 - (pull + np.array([0, bump])) * DT) ** 2
    variance, bumped = DT * (1 - kept**STEPS) / (1 - kept)
    return variance, (bumped - variance) / bump


def simulate(count, mesh):
    """The positions, their variance, and its derivative by the pull."""
    # Every process makes the same keys, and runs the members on its own devices.
    keys = jax.random.split(jax.random.key(0), count)
    swarm = sw.ensemble(
        particle, (0, None), (0, None), axis_name="particles", mesh=mesh
    )
    variance_and_positions = lambda pull, keys: swarm(keys, pull)[::-1]
    run = jax.jit(jax.value_and_grad(variance_and_positions, has_aux=True))
    (variance, positions), slope = run(PULL, keys)
    return positions, variance, slope


def digest(arrays):
    """Every process must call this: each may hold only a part of an array."""
    whole = multihost_utils.process_allgather(list(arrays), tiled=True)
    return hashlib.sha256(b"".join(x.tobytes() for x in whole)).hexdigest()[:16]


def connect(options):
    """Join the other processes. This must come before any other use of JAX."""
    if options.slurm:
        jax.distributed.initialize(cluster_detection_method="slurm")
    elif options.coordinator:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=options.coordinator,
        )


def main():
    parser = argparse.ArgumentParser(description="Interacting particles on many hosts.")
    parser.add_argument("--particles", type=int, default=100_001)
    parser.add_argument("--slurm", action="store_true")
    parser.add_argument("--coordinator", metavar="HOST:PORT")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--id", type=int)
    options = parser.parse_args()
    connect(options)

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("devices",))
    results = simulate(options.particles, mesh)
    bits = digest(results)
    if jax.process_index() == 0:
        print(f"{mesh.size} devices in {jax.process_count()} processes")
        for name, found, expected in zip(
            ("variance", "slope"), results[1:], exact(PULL)
        ):
            print(f"{name} {found:.4f} (exact {expected:.4f})")
        print(f"digest {bits}")


if __name__ == "__main__":
    main()
