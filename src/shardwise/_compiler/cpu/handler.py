"""Completes `handler.ll` for a CPU, with the offsets of the structures in `abi.py`.

| In the text | Becomes |
| --- | --- |
| `$Job` | A structure's size, or another of `abi.constants` |
| `%p = $field(%job, Job.done)` | A field's address |
| `$set(%job, Job, done = i64 0, ...)` | Stores to some fields |
| `%error = $ask(%memory, State_Get, ctx = ptr %c, ...)` | A call of XLA's `%api` |
"""

import re
from functools import cache
from importlib import resources
from itertools import count
from string import Template

from ..analysis.lifetimes import ALIGNMENT
from . import abi
from .module import as_module
from .target import Cpu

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
_MACRO = re.compile(r"(%[\w.]+ = )?\$(field|set|ask)\((.*)\)")


def _expanded(text: str, numbers: dict[str, int]) -> str:
    names = (f"%at.{k}" for k in count())

    def field(result: str, base: str, name: str) -> str:
        return f"{result}getelementptr i8, ptr {base}, i64 {numbers[name]}"

    def set_(_: str, base: str, structure: str, *fields: str) -> str:
        lines = []
        for (name, value), at in zip((f.split(" = ") for f in fields), names):
            lines.append(field(f"{at} = ", base, f"{structure}.{name}"))
            lines.append(f"store {value}, ptr {at}")
        return "\n".join(lines)

    def ask(result: str, memory: str, function: str, *fields: str) -> str:
        structure, at, callee = f"{function}_Args", next(names), next(names)
        head = f"struct_size = i64 {numbers[structure]}", "extension_start = ptr null"
        lines = [
            set_("", memory, structure, *head, *fields),
            field(f"{at} = ", "%api", f"Api.XLA_FFI_{function}"),
            f"{callee} = load ptr, ptr {at}",
            f"{result}call ptr {callee}(ptr {memory})",
        ]
        return "\n".join(lines)

    macros = {"field": field, "set": set_, "ask": ask}
    return _MACRO.sub(lambda m: macros[m[2]](m[1], *m[3].split(", ")), text)


@cache
def handler_module(cpu: Cpu) -> str:
    """The module of the FFI handler, which needs only the C library."""
    declarations, flush, restore = _X86 if cpu.is_x86 else _ARM
    numbers = abi.constants()
    text = (resources.files(__package__) / "handler.ll").read_text()
    text = Template(_expanded(text, numbers)).substitute(
        numbers, ALIGNMENT=ALIGNMENT, flush_subnormals=flush, restore_subnormals=restore
    )
    return as_module(f"{declarations}\n{text}", cpu)
