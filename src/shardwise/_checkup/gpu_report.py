"""`python -m shardwise --gpu`. Only the worker's process touches a device."""

import contextlib
import functools
import os
import textwrap
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path

import jax

from .gpu_checks import CHECKS, FOUNDATIONS, Rig
from .installation import facts, show
from .worker import CallFailedError, Worker

# In seconds. What is left of five minutes is for starting and ending processes.
_IN_ALL, _EACH, _LEAST = 270, 60, 5
_VARIABLES = "CUDA_", "JAX_", "SHARDWISE_", "XLA_"
_NO_GPU = """\
JAX finds no NVIDIA GPU here, so nothing was checked.
If this machine has one, see that `nvidia-smi` lists it, that neither JAX_PLATFORMS nor
CUDA_VISIBLE_DEVICES hides it, and that JAX's CUDA wheels are installed:
    pip install "jax[cuda13]\""""


@functools.cache
def _rig() -> Rig | str:
    """The devices, or else what JAX says of the lack of them."""
    # The GPU may be shared, and the checks need little memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if (chosen := jax.config.jax_platforms) and "cpu" not in chosen:  # pyright: ignore[reportAttributeAccessIssue]
        jax.config.update("jax_platforms", f"{chosen},cpu")
    try:
        gpus = jax.local_devices(backend="cuda")
    except RuntimeError as error:
        jax.config.update("jax_platforms", "cpu")  # The rest can still be described.
        return str(error)
    return Rig(gpus, jax.local_devices(backend="cpu")[0])


def _describe() -> tuple[dict[str, object], bool]:
    """What a bug report needs to say of this machine, and whether it has a GPU."""
    variables = [f"{k}={x}" for k, x in os.environ.items() if k.startswith(_VARIABLES)]
    rig = _rig()
    wheels = (f"{x.name} {x.version}" for x in metadata.distributions())
    found = facts() | {
        "plugins": ", ".join(sorted(x for x in wheels if x.startswith("jax-cuda"))),
        "variables": " ".join(sorted(variables)),
    }
    if isinstance(rig, str):
        return found | {"cuda": rig}, False
    first = rig.gpus[0]
    runtime = " ".join(first.client.platform_version.split())
    found["cuda"] = f"{runtime}, compute capability {first.compute_capability}"
    with contextlib.suppress(OSError):  # WSL and some containers lack it.
        found["driver"] = Path("/proc/driver/nvidia/version").read_text().split("\n")[0]
    return found, True


def _check(name: str) -> str:
    rig = _rig()
    if isinstance(rig, str):
        raise RuntimeError(f"The GPU is gone: {rig}")
    return CHECKS[name](rig)


def _show_failure(error: CallFailedError) -> None:
    print(f"FAILED\n{textwrap.indent(str(error), '    ')}", flush=True)


def run_checks(
    worker: Worker, checks: Mapping[str, Callable[[], str]], deadline: float
) -> int:
    """Print each outcome as it comes, and return the exit status."""
    passed, failed = [], []
    for name, check in checks.items():
        seconds = min(deadline - time.monotonic(), _EACH)
        if not FOUNDATIONS.keys().isdisjoint(failed):
            show(name, f"not run: it needs `{failed[0]}`")
        elif seconds < _LEAST:
            show(name, "not run: the five minutes are over")
        else:
            print(f"{name:<11}", end="", flush=True)
            try:
                print(f"ok: {worker.call(check, seconds)}", flush=True)
                passed.append(name)
            except CallFailedError as error:
                _show_failure(error)
                failed.append(name)
    names = f" Failed: {', '.join(failed)}." if failed else ""
    print(f"\n{len(passed)} of {len(checks)} checks passed.{names}")
    return int(len(passed) < len(checks))


def report_gpu() -> int:
    """Print the report, and return the exit status: 0 only if every check passed."""
    deadline = time.monotonic() + _IN_ALL
    with Worker() as worker:
        try:
            found, has_gpu = worker.call(_describe, _EACH)
        except CallFailedError as error:
            print(f"{'jax':<11}{jax.__version__}\n{'devices':<11}", end="")
            _show_failure(error)
            return 1
        for name, value in found.items():
            show(name, value or "none")
        print()
        if not has_gpu:
            print(_NO_GPU)
            return 1
        checks = {name: functools.partial(_check, name) for name in CHECKS}
        return run_checks(worker, checks, deadline)
