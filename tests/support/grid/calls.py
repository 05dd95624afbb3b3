"""A `gpu.Device` that launches by an FFI call on the CPU, with a real one's buffers."""

import ctypes
import threading
import traceback
from collections.abc import Callable
from ctypes import POINTER, byref, c_void_p, sizeof
from dataclasses import dataclass
from functools import cache, lru_cache

import jax

from shardwise._compiler import gpu
from shardwise._compiler.cpu import abi

from .arena import Arena

_TARGET = "shardwise_test_grid"
_launches = []  # A call names its launch by its position here.
_lock = threading.Lock()


@lru_cache(maxsize=256)
def _built(build, kernel):
    return build(kernel)


def _buffers(listed, count, sizes):
    assert count == len(sizes)
    buffers = ctypes.cast(listed, POINTER(POINTER(abi.XLA["Buffer"])))
    return [(buffers[k].contents.data, size) for k, size in enumerate(sizes)]


def _execute(frame):
    name = frame.attrs.attrs[0].contents
    build, call, ins, outs = _launches[int(ctypes.string_at(name.ptr, name.len))]
    arena = Arena(
        _buffers(frame.args.args, frame.args.size, ins),
        _buffers(frame.rets.rets, frame.rets.size, outs),
        call.aliases,
    )
    with _lock:
        built = _built(build, call.kernel)
    built.run(call.grid, arena)
    arena.deliver()


@ctypes.CFUNCTYPE(c_void_p, POINTER(abi.CallFrame))
def _handler(pointer):
    frame = pointer.contents
    if frame.extension_start:  # XLA asks which version of its interface this follows.
        asked = abi.XLA["Metadata_Extension"].from_address(frame.extension_start)
        version = abi.XLA["Metadata"].from_address(asked.metadata).api_version
        version.major_version, version.minor_version = abi.API_MAJOR, abi.API_MINOR
        return None
    try:
        _execute(frame)
    except Exception:
        failure = abi.ErrorCreate(
            sizeof(abi.ErrorCreate),
            message=traceback.format_exc(limit=-2).encode(),
            errc=abi.ENUMS["Error_Code_FAILED_PRECONDITION"],
        )
        return frame.api.contents.XLA_FFI_Error_Create(byref(failure))
    return None


@cache
def _register():
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_handler), platform="cpu")


@dataclass(frozen=True)
class CpuGrid:
    """`build` makes a kernel's `host.Built`. Without a `shape`, some threads take
    several members, and with enough members the grid is more than a warp."""

    build: Callable
    shape: gpu.Grid | None = None

    def grid(self, code, members):
        return self.shape or gpu.Grid(3, min(max(members * 2 // 9, 1), 13))

    def launch(self, call, operands, types):
        _register()
        sizes = (
            [x.size * x.dtype.itemsize for x in map(jax.typeof, operands)],
            [x.size * x.dtype.itemsize for x in types],
        )
        with _lock:
            _launches.append((self.build, call, *sizes))
            name = str(len(_launches) - 1)
        run = jax.ffi.ffi_call(_TARGET, types, input_output_aliases=call.aliases)
        return list(run(*operands, launch=name))
