"""Makes the LLVM modules of a kernel, its helpers and the FFI handler."""

import re
from functools import cache
from importlib import resources
from pathlib import Path
from string import Template

import jax

from ..passes.lifetimes import ALIGNMENT
from ..plan import Plan
from .emit import emit_kernel

# XLA flushes subnormals to zero, but only on threads that it has prepared. For each
# kind of CPU: declarations, how to set the flag, and how to restore it.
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
# Without a frame pointer LLVM does not align spilled vectors, so they span cache lines.
_ATTRIBUTES = (
    'attributes #0 = { noinline nounwind "min-legal-vector-width"="512"'
    ' "prefer-vector-width"="512" "denormal-fp-math"="preserve-sign"'
    ' "frame-pointer"="all" }'
)


@cache
def _handler() -> Template:
    return Template((resources.files(__package__) / "handler.ll").read_text())


@cache
def _api_version() -> dict[str, str]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    found = re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header)
    return {name.lower(): number for name, number in found}


def _constants(plan: Plan) -> str:
    """What the handler needs to know about one kernel."""
    message = (
        f"shardwise could not allocate {plan.scratch:,} bytes of scratch memory for"
        " one thread. Make the member's arrays smaller, or pass backend='xla'."
    )
    numbers = {
        "arguments": plan.program.arguments,
        "results": plan.program.results + bool(plan.faults),
        "scratch_bytes": plan.scratch + ALIGNMENT,
    }
    lines = [f"@{name} = constant i64 {number}" for name, number in numbers.items()]
    lines.append(f'@no_memory = constant [{len(message) + 1} x i8] c"{message}\\00"')
    return "\n".join(lines)


def modules(plan: Plan) -> list[str]:
    """Modules that together export `@handler`, and need only the C library.

    The first is the kernel's own. Other kernels have the rest too, and in a small
    kernel those would take most of the compile time, so each is a module by itself.
    """
    declarations, flush, restore = _X86 if plan.target.is_x86 else _ARM
    handler = _handler().substitute(
        _api_version(), flush_subnormals=flush, restore_subnormals=restore
    )
    kernel, helpers = emit_kernel(plan)
    texts = [f"{_constants(plan)}\n{kernel}", f"{declarations}\n{handler}", *helpers]
    triple = f'target triple = "{plan.target.triple}"'
    return [f"{triple}\n{text}\n{_ATTRIBUTES}" for text in texts]
