"""Builds a GPU kernel, which has been rewritten for the CPU, and runs it on a grid.

The text defines `i64 @body(ptr %parameters, ptr %thread)`, and may call what is here.
"""

import ctypes
import threading
from functools import cache
from itertools import count, product
from string import Template

import llvmlite.binding as llvm

from shardwise._compiler.cpu.abi import offsets
from shardwise._compiler.cpu.target import host
from shardwise._compiler.llvm import jit

from . import arena

TROUBLES = (
    None,
    "trapped",
    "used an address that is not aligned",
    "used memory that is outside its buffers, or another thread's",
)


class Thread(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            *("ctaid", "ntid", "tid", "number", "threads"),
            *("start", "size", "users", "random", "trouble"),
        )
    )


_X86 = """declare void @llvm.x86.sse.ldmxcsr(ptr)
define internal void @set_flushing(i1 %on) {
  %mode = select i1 %on, i32 40896, i32 8064
  %slot = alloca i32
  store i32 %mode, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret void
}"""
_ARM = """declare void @llvm.aarch64.set.fpcr(i64)
define internal void @set_flushing(i1 %on) {
  %mode = select i1 %on, i64 16777216, i64 0
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}"""
_RUNTIME = """
declare i32 @usleep(i32)
declare i32 @sched_yield()

define void @run(ptr %parameters, ptr %thread) {
  call void @set_flushing(i1 $flushing)
  call i64 @body(ptr %parameters, ptr %thread)
  call void @set_flushing(i1 false)
  ret void
}

define internal i64 @field(ptr %thread, i64 %offset) {
  %at = getelementptr i8, ptr %thread, i64 %offset
  %x = load i64, ptr %at
  ret i64 %x
}

define internal void @trouble(ptr %thread, i64 %which) {
  %at = getelementptr i8, ptr %thread, i64 $trouble
  store i64 %which, ptr %at
  ret void
}

; After an atomic addition. Nobody goes on until each thread has had its first member.
define internal void @meet(ptr %thread, ptr %counter) {
entry:
  %all = call i64 @field(ptr %thread, i64 $threads)
  call i32 @sched_yield()
  br label %look
look:
  %asked = load atomic i32, ptr %counter monotonic, align 4
  %so.far = zext i32 %asked to i64
  %met = icmp uge i64 %so.far, %all
  br i1 %met, label %done, label %wait
wait:
  call i32 @usleep(i32 3000)
  br label %look
done:
  ret void
}

; Any threads of a warp may be together: here all of them or one, by chance.
define internal i32 @together(ptr %thread) {
  %at = getelementptr i8, ptr %thread, i64 $random
  %old = load i64, ptr %at
  %mixed = mul i64 %old, 6364136223846793005
  %new = add i64 %mixed, 1442695040888963407
  store i64 %new, ptr %at
  %all = icmp slt i64 %new, 0
  %mask = select i1 %all, i32 -1, i32 1
  ret i32 %mask
}
"""
FIELDS = offsets(Thread)
_names = count()


@cache
def _linker():
    llvm.initialize_native_target()
    return llvm.create_lljit_compiler(use_jit_link=True)


class Built:
    """`flushing` is whether the CPU flushes subnormals while the kernel runs."""

    def __init__(self, text, flushing):
        runtime = Template(_RUNTIME).substitute(FIELDS, flushing=str(flushing).lower())
        parts = f'target triple = "{host().triple}"', _X86 if host().is_x86 else _ARM
        code = jit.object_code("\n".join([*parts, runtime, text]), host())
        builder = llvm.JITLibraryBuilder().add_current_process().add_object_img(code)
        self.library = builder.export_symbol("run").link(
            _linker(), f"grid_{next(_names)}"
        )
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(Thread))
        self.function = signature(self.library["run"])

    def run(self, grid, memory: arena.Arena, first_block=0):
        space = memory.bytes.ctypes.data, memory.bytes.size, memory.users.ctypes.data
        places = list(product(range(grid.blocks), range(grid.threads)))
        records = [
            Thread(first_block + block, grid.threads, place, k, len(places), *space, k)
            for k, (block, place) in enumerate(places)
        ]
        pointers = memory.pointers.ctypes.data
        threads = [
            threading.Thread(target=self.function, args=(pointers, record))
            for record in reversed(records)  # A GPU promises no order either.
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        for record in records:
            assert not record.trouble, (
                f"Thread {record.number} {TROUBLES[record.trouble]}."
            )
