"""A back end needs only a `Worker`. This one gives each GPU thread one member."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from support.lanes import Case, program_of

from shardwise._compiler.analysis.arrangement import Vectors, arrange
from shardwise._compiler.llvm import jit, structure
from shardwise._compiler.llvm.emit import emit_kernel
from shardwise._compiler.llvm.memory import SCRATCH
from shardwise._compiler.llvm.text import I32, I64, Operand, constant
from shardwise._compiler.llvm.worker import BlockWorker, row_type


class OneMemberEach(BlockWorker):
    members = Operand("%members", I64)

    def function(self):
        size = self.memory.arrangement.scratch
        self.w.slots.append(f"{SCRATCH} = alloca [{size} x i8], align 64")
        return self.w.function(
            f"define ptx_kernel void @kernel(ptr %buffers, {self.members}) {{"
        )

    def buffer(self, position):
        slot = self.w.address("%buffers", "ptr", constant(position, I64))
        return self.w.let(f"load ptr, ptr {slot}")

    def _row(self, buffer, position, member):
        return self.w.address(self.buffer(position), row_type(buffer), member)

    def run(self, lanes, body):
        w = self.w
        member = Operand(w.call("llvm.nvvm.read.ptx.sreg.tid.x", "i32"), I32)
        for buffer, position in self.memory.arrangement.direct.items():
            self.memory.pointers[buffer] = self._row(buffer, position, member)
        real = w.compare("slt", w.cast("zext", member, I64), self.members)
        structure.either(w, real, lambda: body(member))

    def move(self, transfer):
        buffer, position, reading, member, _ = transfer
        if self.memory.arrangement.direct.get(buffer) != position:
            ends = self.memory.base(buffer), self._row(buffer, position, member)
            self.memory.copy_bytes(*(ends if reading else ends[::-1]), buffer)


def test_a_second_back_end_gets_ptx_from_the_same_program():
    def member(x):
        step = lambda x: jnp.sin(x[::-1]) + 1.5 * x
        return lax.while_loop(lambda x: x.sum() < 99, step, x)

    program = program_of(Case(member, (np.ones((5, 30), np.float32),)))
    scalars = arrange(program, Vectors(4, has_masks=True), 4, spread={})
    (text,) = emit_kernel(scalars, OneMemberEach)
    ptx = jit.assembly(text, jit.Target("nvptx64-nvidia-cuda", "sm_80", ""))
    for expected in ".entry kernel", "%tid.x", "fma.rn.f32":
        assert expected in ptx
