"""Run a script as two JAX processes on loopback."""

import argparse
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax


def child_environment():
    """For a Python process that runs on the CPU and can import these helpers."""
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "JAX_PLATFORMS": "cpu"}


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def run_pair(script, *arguments, devices=1):
    """Each process's `CompletedProcess`. One that hangs is killed, and raises."""
    shared = [*arguments, "--coordinator", free_address(), "--processes", "2"]
    environment = child_environment() | {"JAX_NUM_CPU_DEVICES": str(devices)}

    def run(index):
        command = [sys.executable, str(script), *shared, "--id", str(index)]
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=300
        )

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


def join_pair(**timeouts):
    """In a script that `run_pair` started: join the other. Returns its arguments."""
    parser = argparse.ArgumentParser()
    parser.add_argument("arguments", nargs="*")
    parser.add_argument("--coordinator")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--id", type=int)
    options = parser.parse_args()
    jax.distributed.initialize(
        options.coordinator,
        options.processes,
        options.id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=options.coordinator,
        **timeouts,
    )
    return options.arguments
