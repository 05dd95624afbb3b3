"""Completes this folder's LLVM text for a CPU, from `abi.py` and `timing.py`.

| In the text | Becomes |
| --- | --- |
| `$Job` | A structure's size, or another of `abi.constants` |
| `%p = $field(%job, Job.next)` | A field's address |
| `%x = $get(%job, Job.grain)` | Its value, as a pointer, a `double` or an `i64` |
| `$read(...)`, `$publish(..., value)` | The atomic load and store of an `i64` field |
| `%done = $swap(..., old, new)` | Its compare-and-swap |
| `%seat = $seat(%team, %k)` | The address of one of a team's seats |
| `$set(%job, Job, done = i64 0, ...)` | Stores to some fields |
| `%error = $ask(%memory, State_Get, ctx = ptr %c, ...)` | A call of XLA's `%api` |
"""

import re
from ctypes import c_double, c_int32, c_int64
from functools import cache
from importlib import resources
from itertools import count
from string import Template

from ..analysis.lifetimes import ALIGNMENT
from . import abi, timing
from .module import as_module
from .target import Cpu

# XLA flushes subnormals to zero, but only on threads that it has prepared. For each
# kind of CPU: declarations, how to set the flag, how to restore it, and a spin's pause.
_X86 = (
    """declare void @llvm.x86.sse.stmxcsr(ptr)
    declare void @llvm.x86.sse.ldmxcsr(ptr)
    declare void @llvm.x86.sse2.pause()""",
    """%mode.p = alloca i32
    call void @llvm.x86.sse.stmxcsr(ptr %mode.p)
    %mode = load i32, ptr %mode.p
    %flushing = or i32 %mode, 32832
    store i32 %flushing, ptr %mode.p
    call void @llvm.x86.sse.ldmxcsr(ptr %mode.p)""",
    "store i32 %mode, ptr %mode.p\ncall void @llvm.x86.sse.ldmxcsr(ptr %mode.p)",
    "call void @llvm.x86.sse2.pause()",
)
_ARM = (
    """declare i64 @llvm.aarch64.get.fpcr()
    declare void @llvm.aarch64.set.fpcr(i64)
    declare void @llvm.aarch64.isb(i32)""",
    """%mode = call i64 @llvm.aarch64.get.fpcr()
    %flushing = or i64 %mode, 16777216
    call void @llvm.aarch64.set.fpcr(i64 %flushing)""",
    "call void @llvm.aarch64.set.fpcr(i64 %mode)",
    "call void @llvm.aarch64.isb(i32 15)",  # `yield` would take no time at all.
)
_FILES = "handler.ll", "calls.ll", "teams.ll", "scratch.ll", "control.ll", "signals.ll"
# In place of `cores.ll`: macOS lets no thread choose its core.
_ANY_CORE = """define internal i64 @core() #0 {
  ret i64 -1
}
define internal void @leave_core(i64 %core) #0 {
  ret void
}"""
# glibc maps every block of 32 MB or more, and smaller ones when its heaps are full.
_KEPT = {"KEPT_BYTES": 2**24, "KEPT_BLOCKS": 64, "KEPT_MICROSECONDS": 100_000}
_KEPT |= {"STACK_BYTES": 2048}
_STOPPED = "shardwise did not compute this result, because Ctrl-C stopped its call."
_CONTROL = {"STOPPED_TEXT": _STOPPED, "STOPPED_BYTES": len(_STOPPED) + 1}
# A hook waits about 0.2 s for the host, and a call 1 s for its bar.
_CONTROL |= {"HOLDING_NAPS": 800, "DRAWING_NAPS": 6000}
# A C handler has no closure, so each that a hook stands in front of needs its own hook.
_HOOK = """define void @hook_{0}(i32 %signal, ptr %info, ptr %context) #0 {{
  call void @hook(i64 {0}, i32 %signal, ptr %info, ptr %context)
  ret void
}}"""
_MACRO = re.compile(
    r"(%[\w.]+ = )?\$(field|get|set|read|publish|swap|seat|ask)\((.*)\)"
)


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

    def using(base: str, name: str, *lines: str) -> str:
        """`lines`, in which `{0}` is the field's address."""
        address = next(names)
        return "\n".join([field(f"{address} = ", base, name), *lines]).format(address)

    def get(result: str, base: str, name: str) -> str:
        structure, member = name.split(".")
        kind = next(f[1] for f in abi.STRUCTURES[structure]._fields_ if f[0] == member)
        if kind is c_int32:
            widened = f"{result}zext i32 {{0}}.32 to i64"
            return using(base, name, "{0}.32 = load i32, ptr {0}", widened)
        loaded = {c_int64: "i64", c_double: "double"}.get(kind, "ptr")
        return using(base, name, f"{result}load {loaded}, ptr {{0}}")

    def read(result: str, base: str, name: str) -> str:
        return using(base, name, f"{result}load atomic i64, ptr {{0}} acquire, align 8")

    def publish(_: str, base: str, name: str, value: str) -> str:
        return using(
            base, name, f"store atomic i64 {value}, ptr {{0}} release, align 8"
        )

    def swap(result: str, base: str, name: str, old: str, new: str) -> str:
        tried = f"{{0}}.pair = cmpxchg ptr {{0}}, i64 {old}, i64 {new} acq_rel acquire"
        return using(base, name, tried, result + "extractvalue {{i64, i1}} {0}.pair, 1")

    def seat(result: str, team: str, number: str) -> str:
        row = f"{result}getelementptr [$Seat x i8], ptr {{0}}, i64 {number}"
        return using(team, "Team.seats", row)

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

    macros = {"field": field, "set": set_, "ask": ask, "get": get, "seat": seat}
    macros |= {"read": read, "publish": publish, "swap": swap}
    return _MACRO.sub(lambda m: macros[m[2]](m[1], *m[3].split(", ")), text)


@cache
def handler_module(cpu: Cpu) -> str:
    """The module of the FFI handler, which needs the C library and Python's."""
    declarations, flush, restore, pause = _X86 if cpu.is_x86 else _ARM
    numbers, files = abi.constants(), resources.files(__package__)
    apple = "apple" in cpu.triple
    cores = _ANY_CORE if apple else (files / "cores.ll").read_text()
    text = "\n".join([*((files / name).read_text() for name in _FILES), cores])
    text = Template(_expanded(text, numbers)).substitute(
        numbers | vars(timing) | _KEPT | _CONTROL,
        ALIGNMENT=ALIGNMENT,
        CLOCK=6 if apple else 1,  # CLOCK_MONOTONIC
        errno="__error" if apple else "__errno_location",
        hooks="\n".join(map(_HOOK.format, range(abi.HOOKS))),
        flush_subnormals=flush,
        restore_subnormals=restore,
        pause=pause,
    )
    return as_module(f"{declarations}\n{text}", cpu)
