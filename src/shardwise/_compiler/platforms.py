"""What depends on the platform that JAX lowers a program for."""

from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np
from jax.experimental import io_callback
from jax.extend.backend import backends
from jax.sharding import AbstractMesh, Mesh

from . import cpu, gpu
from .known_answers import require_known_answers
from .settings import Settings, current_settings


def kernel_platform(platform: str) -> str:
    """The platform to plan for, by the name that it has in a lowering."""
    if platform == "gpu":  # Devices go by this name, whoever made them.
        return "rocm" if "rocm" in backends() else "cuda"
    stands_in = platform == "cpu" and current_settings().gpu is not None
    return "cuda" if stands_in else platform


def _to_check(platform: str, mesh: Mesh | AbstractMesh | None) -> list["jax.Device"]:  # pyright: ignore[reportInvalidTypeForm]
    """A device of each kind, among those that the program is likely to use.

    JAX takes most of a GPU's memory at its first use.
    """
    local = jax.local_devices(backend=platform) if platform in backends() else []
    likely = (
        mesh.local_devices if isinstance(mesh, Mesh) else [jax.default_device.value]
    )
    chosen = [x for x in likely if x in local] or local
    return list({x.device_kind: x for x in reversed(chosen)}.values())


def settings_for(
    platform: str, mesh: Mesh | AbstractMesh | None = None, exported: bool = False
) -> Settings:
    """Settings under which kernels are for `platform`. Raises if a GPU fails its check.

    A process without a GPU can only lower or export the program, so has none to check.
    """
    device = current_settings().gpu
    if platform == "cuda":
        device = gpu.Cuda(detached=exported or platform not in backends())
    for where in _to_check(platform, mesh) if device else ():
        require_known_answers(device, where)
    return replace(current_settings(), gpu=device)


def raise_on_host(raising: Callable[[np.ndarray], None], codes: jax.Array) -> None:
    """Ends the program for a member's `error_if`, whose error `raising` raises."""
    device = current_settings().gpu
    if isinstance(device, gpu.Cuda) and device.detached:
        gpu.fail(
            "A member reached an `equinox.error_if`. To see which, and its message,"
            " call the function itself: this program was made for another process."
        )
        return

    def fail(codes: np.ndarray) -> None:
        cpu.abandon_bars()  # The error may reach a thread that nobody watches.
        raising(codes)

    io_callback(fail, None, codes)
