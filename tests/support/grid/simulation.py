"""Runs the LLVM module that becomes PTX. Only what names the GPU is replaced."""

import re

from .host import FIELDS, Built

_ENTRY = re.compile(r"define ptx_kernel void @(\w+)\((.*)\) #1 \{")
_REPLACED = {
    r"(?m)^(target triple|declare .*@llvm\.nvvm\.).*$": "",
    r"(%\w+) = call i32 @llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x\(\)": lambda found: (
        f"{found[1]}.wide = call i64 @field(ptr %thread, i64 {FIELDS[found[2]]})\n"
        f"{found[1]} = trunc i64 {found[1]}.wide to i32"
    ),
    r"call i32 @llvm\.nvvm\.read\.ptx\.sreg\.nctaid\.y\(\)": "add i32 1, 0",
    r"@llvm\.nvvm\.activemask\(\)": "@together(ptr %thread)",
    r"atomicrmw add (ptr %\w+),.*": r"\g<0>\ncall void @meet(ptr %thread, \1)",
    '"=l,0"': '"=r,0"',  # a register of 64 bits
    # The CPU flushes float64 too, so LLVM must not fold as if it did not.
    '"denormal-fp-math-f32"': '"denormal-fp-math"',
}


def simulated(kernel):
    text = kernel.llvm
    for pattern, replacement in _REPLACED.items():
        text = re.sub(pattern, replacement, text)
    before, name, listed, after = _ENTRY.split(text)
    # A trap ends the thread, and not the tests.
    stop = "call void @trouble(ptr %thread, i64 1)\nret void"
    after = after.replace("call void @llvm.trap()", stop)
    places = range(listed.count(",") + 1)
    loads = [
        f"%at{k} = getelementptr ptr, ptr %parameters, i64 {k}\n"
        f"%p{k} = load ptr, ptr %at{k}"
        for k in places
    ]
    lines = [
        f"{before}define internal void @{name}({listed}, ptr %thread) #1 {{{after}",
        "define internal i64 @body(ptr %parameters, ptr %thread) {",
        *loads,
        f"call void @{name}({', '.join(f'ptr %p{k}' for k in places)}, ptr %thread)",
        "ret i64 0\n}",
    ]
    return Built("\n".join(lines), flushing=True)
