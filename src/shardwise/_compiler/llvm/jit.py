"""Compiles LLVM text to object code for any target, unless a cache has it."""

import hashlib
import threading
from functools import cache

import llvmlite
import llvmlite.binding as llvm

from ..cpu import cache as disk
from ..cpu.target import Target

_RECENT = 512
_lock = threading.Lock()
_recent: dict[str, bytes] = {}  # The least recently used comes first.


@cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


def object_code(text: str, target: Target) -> bytes:
    # The lane IR is optimised already, so only LLVM's back end runs.
    machine = _machine(target)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.data_layout = str(machine.target_data)
        module.verify()
        return machine.emit_object(module)


def digest(target: Target, text: str) -> str:
    versions = f"{target} {llvmlite.__version__} {llvm.llvm_version_info}"
    return hashlib.sha256(f"{versions}\n{text}".encode()).hexdigest()[: disk.KEY_DIGITS]


def cached_code(text: str, target: Target) -> bytes:
    key = digest(target, text)
    with _lock:
        code = _recent.pop(key, None) or disk.load(key)
        if code is None:
            code = object_code(text, target)
            disk.save(key, code)
        _recent[key] = code
        if len(_recent) > _RECENT:
            del _recent[next(iter(_recent))]
    return code
