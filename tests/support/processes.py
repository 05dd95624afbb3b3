"""Run a script as two JAX processes on loopback."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def run_pair(script, *arguments, devices=1):
    """Each process's `CompletedProcess`. One that hangs is killed, and raises."""
    shared = [*arguments, "--coordinator", free_address(), "--processes", "2"]
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
    }

    def run(index):
        command = [sys.executable, str(script), *shared, "--id", str(index)]
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=300
        )

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))
