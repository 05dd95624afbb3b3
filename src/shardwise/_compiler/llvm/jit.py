"""Compiles LLVM text for any target."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    """A kind of processor, in LLVM's terms."""

    triple: str
    cpu: str
    features: str
    optimised: bool = True


@cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=target.features,
        opt=2 if target.optimised else 0,
        reloc="pic",
        codemodel="small",
    )


@contextmanager
def _parsed(text: str, target: Target) -> Iterator[llvm.ModuleRef]:
    # LLVM's global context never frees the types and constants of a module.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.data_layout = str(_machine(target).target_data)
        module.verify()
        yield module


def object_code(text: str, target: Target) -> bytes:
    # The lane IR is optimised already, so only LLVM's back end runs.
    with _parsed(text, target) as module:
        return _machine(target).emit_object(module)


def assembly(text: str, target: Target) -> str:
    with _parsed(text, target) as module:
        return _machine(target).emit_assembly(module)
