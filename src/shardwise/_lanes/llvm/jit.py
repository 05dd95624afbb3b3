"""Compiles a kernel, loads it into this process and registers it with XLA."""

import ctypes
import hashlib
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import llvmlite
import llvmlite.binding as llvm

from . import disk
from .target import Target

_lock = threading.Lock()
# XLA cannot forget a target, so its code stays loaded for the life of the process.
_loaded: dict[str, Any] = {}


@cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


@cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


def object_code(text: str, target: Target) -> bytes:
    # The lane IR is optimised already, so only LLVM's back end runs.
    machine = _machine(target)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.data_layout = str(machine.target_data)
        module.verify()
        return machine.emit_object(module)


def _digest(target: Target, *texts: str) -> str:
    versions = f"{target} {llvmlite.__version__} {llvm.llvm_version_info}"
    return hashlib.sha256("\n".join([versions, *texts]).encode()).hexdigest()[:40]


def _cached_code(text: str, target: Target) -> bytes:
    key = _digest(target, text)
    code = disk.load(key)
    if code is None:
        code = object_code(text, target)
        disk.save(key, code)
    return code


_common_code = cache(_cached_code)


def register(modules: Sequence[str], target: Target) -> str:
    """The name of the FFI target that runs a kernel's module and its common ones.

    It comes from their content, so it means the same code in every process, as JAX's
    persistent compilation cache requires.
    """
    name = f"shardwise_{_digest(target, *modules)}"
    with _lock:
        if name not in _loaded:
            builder = llvm.JITLibraryBuilder().add_current_process()
            builder.add_object_img(_cached_code(modules[0], target))
            for text in modules[1:]:
                builder.add_object_img(_common_code(text, target))
            library = builder.export_symbol("handler").link(_linker(), name)
            handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(
                library["handler"]
            )
            jax.ffi.register_ffi_target(
                name, jax.ffi.pycapsule(handler), platform="cpu"
            )
            _loaded[name] = library
    return name
