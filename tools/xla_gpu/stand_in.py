"""Starts JAX's real CUDA plugin on `driver.c`, and emulates the PTX that reaches it."""

import ctypes
import functools
import importlib.util
import os
import re
import subprocess
import sys
import traceback
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

from shardwise._compiler import gpu

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.grid import emulated

_LIBRARIES = "cudart.so.13 cudnn.so.9 cublas.so.13 cublasLt.so.13 nvidia-ml.so.1"
_NAME = re.compile(r" [tT] ((?:__cuda|cu[A-Z]|cuda[A-Z]|cudnn|cublas|nvml)\w*)\n")


class Launched(NamedTuple):
    device: int
    in_graph: bool


launched: list[Launched] = []


def environment(folder: Path, cuda: Path) -> dict[str, str]:
    """Builds the libraries in `folder`. A new process finds them by these variables."""
    package = importlib.util.find_spec("jax_plugins.xla_cuda13")
    plugin = Path(package.origin).with_name("xla_cuda_plugin.so")
    names = set(_NAME.findall(subprocess.check_output(["nm", plugin], text=True)))
    weak = (f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names)
    (folder / "rest.c").write_text("".join(weak))
    sources = Path(__file__).with_name("driver.c"), folder / "rest.c"
    options = "-shared", "-fPIC", f"-I{cuda}/include", "-o", folder / "libcuda.so.1"
    subprocess.run(["cc", *options, *sources], check=True)
    for name in _LIBRARIES.split():
        (folder / f"lib{name}").symlink_to("libcuda.so.1")
    return {
        "CUDA_ROOT": str(cuda),
        "LD_LIBRARY_PATH": str(folder),
        "JAX_PLATFORMS": "cuda,cpu",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "PYTHONFAULTHANDLER": "1",
        "TF_CPP_MIN_LOG_LEVEL": "3",  # XLA reports all that these GPUs lack.
        "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={cuda} --xla_gpu_autotune_level=0",
    }


@functools.cache
def _built(ptx: bytes):
    # A real driver holds the compiler of its own CUDA release.
    command = f"{os.environ['CUDA_ROOT']}/bin/ptxas", "-arch=sm_90", "-o", os.devnull
    subprocess.run([*command, "-"], input=ptx, check=True)
    return emulated(types.SimpleNamespace(ptx=ptx.decode()))


@ctypes.CFUNCTYPE(
    *(None, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint),
    *(ctypes.POINTER(ctypes.c_uint64), ctypes.c_int, ctypes.c_int, ctypes.c_int),
)
def _on_launch(ptx, blocks, threads, arguments, count, device, in_graph):
    launched.append(Launched(device, bool(in_graph)))
    # The buffers are XLA's own, so the emulator has no memory to guard.
    none, pointers = np.empty(0), np.array(arguments[:count], np.uint64)
    memory = types.SimpleNamespace(bytes=none, users=none, pointers=pointers)
    try:
        _built(ptx).run(gpu.Grid(blocks, threads), memory)
    except Exception:  # ctypes would print it, and go on.
        traceback.print_exc()
        os._exit(1)


def start() -> None:
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "on_launch")
    hook.value = ctypes.cast(_on_launch, ctypes.c_void_p).value
    # JAX first looks for a device file.
    with mock.patch("jax._src.hardware_utils.has_visible_nvidia_gpu", lambda: True):
        jax.devices()
