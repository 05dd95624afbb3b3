"""Joins a kernel and the FFI handler into one LLVM module."""

import re
from functools import cache
from importlib import resources
from pathlib import Path
from string import Template

import jax

from ..passes.lifetimes import ALIGNMENT
from ..plan import Plan
from .emit import emit_kernel

# XLA flushes subnormals to zero, but only on threads that it has prepared. For each kind
# of CPU: declarations, how to set the flag, and how to restore it.
_X86 = (
    "declare void @llvm.x86.sse.stmxcsr(ptr)\ndeclare void @llvm.x86.sse.ldmxcsr(ptr)",
    """%mode.p = alloca i32
    call void @llvm.x86.sse.stmxcsr(ptr %mode.p)
    %mode = load i32, ptr %mode.p
    %flushing = or i32 %mode, 32832
    store i32 %flushing, ptr %mode.p
    call void @llvm.x86.sse.ldmxcsr(ptr %mode.p)""",
    "store i32 %mode, ptr %mode.p\ncall void @llvm.x86.sse.ldmxcsr(ptr %mode.p)",
)
_ARM = (
    "declare i64 @llvm.aarch64.get.fpcr()\ndeclare void @llvm.aarch64.set.fpcr(i64)",
    """%mode = call i64 @llvm.aarch64.get.fpcr()
    %flushing = or i64 %mode, 16777216
    call void @llvm.aarch64.set.fpcr(i64 %flushing)""",
    "call void @llvm.aarch64.set.fpcr(i64 %mode)",
)


@cache
def _handler() -> Template:
    return Template((resources.files(__package__) / "handler.ll").read_text())


@cache
def _api_version() -> dict[str, str]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    found = re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header)
    return {name.lower(): number for name, number in found}


def module_text(plan: Plan) -> str:
    """A module that exports `@handler`, and needs only the C library."""
    program = plan.program
    declarations, flush, restore = _X86 if plan.target.is_x86 else _ARM
    results = program.results + bool(plan.faults)
    message = (
        f"shardwise could not allocate {plan.scratch:,} bytes of scratch memory for"
        " one thread. Make the member's arrays smaller, or pass backend='xla'."
    )
    handler = _handler().substitute(
        _api_version(),
        arguments=program.arguments,
        operands=program.arguments + 1,
        results=results,
        buffers=program.arguments + results,
        scratch=plan.scratch + ALIGNMENT,
        flush_subnormals=flush,
        restore_subnormals=restore,
        message=message,
        message_size=len(message) + 1,
    )
    triple = f'target triple = "{plan.target.triple}"'
    return "\n".join([triple, declarations, handler, emit_kernel(plan)])
