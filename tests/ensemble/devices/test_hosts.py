"""This file is also the script that the two processes run."""

import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from support.processes import join_pair, run_pair

import shardwise as sw


@pytest.fixture(scope="module")
def pair():
    return run_pair(__file__, devices=2)


def test_two_processes_stay_in_step_through_errors_until_one_dies(pair):
    for process in pair:
        assert "closure [28.0, 29.0]" in process.stdout, process.stderr
        assert "process 0 has 8, process 1 has 9" in process.stdout
        assert "member 7 raised: too large" in process.stdout
    survivor = pair[0]
    assert survivor.returncode != 0
    assert "finished" not in survivor.stdout


def attempt(f, x):
    try:
        f(x)
    except (ValueError, RuntimeError) as error:
        print(error, flush=True)


def work():
    mesh, x = Mesh(np.array(jax.devices()), ("x",)), jnp.arange(8.0)
    first = sw.ensemble(jnp.abs, mesh=mesh)(jax.device_put(x, jax.local_devices()[1]))
    second = sw.ensemble(lambda x: x + first.sum(), mesh=mesh)(x[:2])
    print("closure", second.tolist(), flush=True)

    total = sw.ensemble(lambda x: lax.psum(x, "i"), 0, None, axis_name="i", mesh=mesh)
    total(x).block_until_ready()
    attempt(total, jnp.ones(8 + jax.process_index()))
    attempt(sw.ensemble(lambda x: eqx.error_if(x, x > 6, "too large"), mesh=mesh), x)

    if jax.process_index() == 1:
        os._exit(1)
    total(x).block_until_ready()
    print("finished", flush=True)


if __name__ == "__main__":
    join_pair(heartbeat_timeout_seconds=60, shutdown_timeout_seconds=2)
    work()
