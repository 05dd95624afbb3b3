"""Keeps each kernel loaded for just as long as XLA can run it.

XLA cannot forget an FFI target, so kernels share one, and a call carries its kernel's
object code as an attribute. A program is thus complete in every form: lowered,
compiled, serialised or in JAX's persistent cache. When XLA builds an executable it asks
for the kernel, which is linked then. It lets go when it destroys the executable, after
the last run has ended. Python's own references could not tell when that is.
"""

import base64
import ctypes
import gc
import hashlib
import os
import threading
from collections.abc import Sequence
from ctypes import addressof, byref, sizeof
from dataclasses import dataclass, replace
from itertools import count

import jax
import llvmlite.binding as llvm
from llvmlite.binding.orcjit import ResourceTracker

from . import abi, cache, live
from .handler import handler_module
from .target import Cpu, host, unsupported_platform

TARGET = "shardwise_kernel"
_STAGES = "instantiate", "execute"
MARKS = "checkpoint", "gather", "finish"  # Each is the target `shardwise_NAME`.
# What a kernel may use.
_SERVICES = "claim", "parallel_for", "run_members", "control", "poll", "advance"
_SERVICES += ("ask",)
_EXPORTS = *_STAGES, *_SERVICES, *MARKS, *live.SYMBOLS
_EXPORTS += "let_go", "loader", "type_id", "type_info"
_EXPORTS += "open_queue", "next_request", "release"


@dataclass(frozen=True)
class _Loaded:
    library: ResourceTracker
    description: ctypes.Structure  # An `abi.Kernel`, in the library's own memory.


class _Loader:
    """The process's one handler, and the kernels that XLA holds."""

    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._linker = llvm.create_lljit_compiler(use_jit_link=True)
        self._names = count()  # The linker takes no name twice.
        text = handler_module(host())
        # A kernel fits only this CPU and this handler, but a program can be sent away.
        self.mark = cache.digest(host(), text).encode()
        self.kernels: dict[bytes, _Loaded] = {}
        self._lock, self._process = threading.Lock(), os.getpid()
        # Optimising it would add 0.1 s to a first kernel, to save 10 ns a call.
        code = cache.cached_code(text, replace(host(), optimised=False))
        self._handler = self._link([code], _EXPORTS)
        self.watcher = live.Watcher(self._handler.__getitem__)
        # ctypes frees a callback's code with this object, so it is kept.
        self._callback = abi.Loader(lambda loading: self._answer(loading.contents))

    def _link(
        self, objects: Sequence[bytes], exports: Sequence[str], **imports: int
    ) -> ResourceTracker:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name in exports:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        return builder.link(self._linker, f"shardwise_{next(self._names)}")

    def symbol(self, name: str) -> int:
        """The address of one of the handler's exports."""
        return self._handler[name]

    def register(self) -> None:
        symbols, capsule = self._handler, jax.ffi.pycapsule
        callback = ctypes.cast(self._callback, ctypes.c_void_p).value
        ctypes.c_void_p.from_address(symbols["loader"]).value = callback
        # XLA reads this as it destroys an executable, so it must outlive Python's heap.
        info = abi.TypeInfo.from_address(symbols["type_info"])
        info.struct_size, info.deleter = sizeof(info), symbols["let_go"]
        jax.ffi.register_ffi_type(
            TARGET,
            {
                "type_id": capsule(symbols["type_id"]),
                "type_info": capsule(addressof(info)),
            },
            platform="cpu",
        )
        stages = {stage: capsule(symbols[stage]) for stage in _STAGES}
        jax.ffi.register_ffi_target(TARGET, stages, platform="cpu")
        for name in MARKS:
            handler = capsule(symbols[name])
            jax.ffi.register_ffi_target(f"shardwise_{name}", handler, platform="cpu")
        self.watcher.start()
        gc.callbacks.append(self._after_collection)

    def _answer(self, loading: ctypes.Structure) -> None:
        """Gives a kernel to the executable that XLA is building, or else an error."""
        frame = loading.frame.contents
        api = frame.api.contents
        try:
            description = self._take(_attribute(frame.attrs))
        except (RuntimeError, ValueError) as error:
            failure = abi.ErrorCreate(
                sizeof(abi.ErrorCreate),
                message=f"shardwise could not load a kernel: {error}".encode(),
                errc=abi.ENUMS["Error_Code_FAILED_PRECONDITION"],
            )
            loading.error = api.XLA_FFI_Error_Create(byref(failure))
            return
        state = abi.StateSet(
            sizeof(abi.StateSet),
            ctx=frame.ctx,
            stage=abi.ENUMS["ExecutionStage_INSTANTIATE"],
            type_id=self._handler["type_id"],
            state=addressof(description),
        )
        loading.error = api.XLA_FFI_State_Set(byref(state))

    def _take(self, attribute: bytes) -> ctypes.Structure:
        mark, *objects = attribute.split(b" ")
        if mark != self.mark:
            raise ValueError(
                "it was compiled for another kind of CPU, or by another version of"
                " shardwise or llvmlite. Compile the program again on this machine."
            )
        key = hashlib.sha256(attribute).digest()
        with self._lock:
            if key not in self.kernels:
                # Python may seldom collect, so a sweep over programs also unloads here.
                self._unload_unused()
                library = self._link(
                    [base64.b64decode(code) for code in objects],
                    ["description"],
                    **{name: self._handler[name] for name in _SERVICES},
                )
                description = abi.Kernel.from_address(library["description"])
                self.kernels[key] = _Loaded(library, description)
            description = self.kernels[key].description
            description.given += 1
        return description

    def _unload_unused(self) -> None:
        for key, kernel in list(self.kernels.items()):
            # `given` grows only under the lock, so a sum of zero stays zero.
            if kernel.description.given + kernel.description.balance == 0:
                self.kernels.pop(key).library.close()

    def _after_collection(self, phase: str, info: dict[str, int]) -> None:
        """XLA lets go where Python cannot run, so the unloading waits for a chance."""
        # A forked child may have inherited llvmlite's lock from a thread that it lacks.
        if (phase, info["generation"]) != ("stop", 2) or os.getpid() != self._process:
            return
        # A collection can start anywhere, even in the thread that holds the lock.
        if self._lock.acquire(blocking=False):
            try:
                self._unload_unused()
            finally:
                self._lock.release()


def _attribute(attributes: ctypes.Structure) -> bytes:
    if attributes.size != 1 or attributes.types[0] != abi.ENUMS["AttrType_STRING"]:
        raise ValueError("the call does not carry its code.")
    span = attributes.attrs[0].contents
    return ctypes.string_at(span.ptr, span.len)


_starting = threading.Lock()
_loader: _Loader | None = None


def loader() -> _Loader:
    global _loader
    with _starting:
        if _loader is None:
            _loader = _Loader()
            _loader.register()
    return _loader


def watcher() -> live.Watcher | None:
    """What watches over this process's kernels, if it can have any."""
    return None if unsupported_platform() else loader().watcher


def stops() -> int:
    """How many calls Ctrl-C has stopped so far."""
    return 0 if _loader is None else _loader.watcher.stops


def abandon_bars() -> None:
    """For a call that is about to fail."""
    if _loader is not None:
        _loader.watcher.abandon_bars()


def packed(modules: Sequence[str], cpu: Cpu) -> str:
    """The attribute by which a call of `TARGET` runs these modules' kernel.

    It is the same in every process, as JAX's persistent compilation cache requires.
    """
    objects = [base64.b64encode(cache.cached_code(text, cpu)) for text in modules]
    return b" ".join([loader().mark, *objects]).decode()
