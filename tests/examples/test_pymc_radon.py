import os
import subprocess
import sys

from support.examples import EXAMPLES


def test_pymcs_chains_run_in_a_kernel_and_find_the_truth(tmp_path):
    # Importing PyMC's JAX sampler changes the devices and the precision of a process.
    flags = f"cxx=,mode=FAST_COMPILE,base_compiledir={tmp_path}"
    kernels = tmp_path / "kernels"
    env = os.environ | {"PYTENSOR_FLAGS": flags, "SHARDWISE_CACHE_DIR": str(kernels)}
    env["SHARDWISE_CHECKS"] = "0"
    command = [sys.executable, EXAMPLES / "pymc_radon.py"]
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    assert any(path.is_file() for path in kernels.rglob("*"))
    rows = [line.split() for line in done.stdout.splitlines()[-4:]]
    assert [row[0] for row in rows] == ["level", "spread", "slope", "noise"]
    for mean, deviation, r_hat, truth in (map(float, row[1:]) for row in rows):
        assert abs(mean - truth) < 3 * deviation < 0.4
        assert r_hat < 1.02
