"""Makes a member's GPU kernels, as LLVM modules and as PTX. It needs no GPU."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..analysis.arrangement import Arrangement, Vectors
from ..analysis.lifetimes import lifetimes
from ..analysis.uniformity import Uniformity, analyse
from ..debugging import checking, dump
from ..ir import INDEX, Mode, Opcode, Program, Value
from ..llvm import jit
from ..llvm.emit import emit_kernel
from ..llvm.worker import Worker
from ..passes.refill import refillable
from .memory import GpuMemory
from .placement import Placement, place
from .sharing import cut
from .threads import ENTRY, InTurn, Prologue, Refilled

TRIPLE = "nvptx64-nvidia-cuda"
MOST_THREADS = 128  # in a block; so few leave each thread all 255 registers
# Volta's is the first PTX whose threads run independently, and a driver compiles it for
# any later GPU. PTX 7.0 came with CUDA 11.0, and 8.1 with CUDA 12.1.
_ARCHITECTURE = "sm_70"
# For each version of PTX, the pointers that fit in a kernel's parameters.
_PARAMETERS = {"+ptx70": 4096 // 8, "+ptx81": 32764 // 8}
_END_OF_HEADER = ".address_size 64\n"
_VECTOR_BYTES = 8  # By this size, lowering knows a GPU's thread: see `lower.cores`.
# Only float32 can be flushed by the hardware. LLVM gets no fast-math flag, so it gives
# each instruction a rounding, which bars the assembler from fusing it with another.
_FLUSHED = 'nounwind "denormal-fp-math-f32"="preserve-sign"'
_ATTRIBUTES = (
    f"attributes #0 = {{ noinline {_FLUSHED} }}\n"
    f'attributes #1 = {{ {_FLUSHED} "nvvm.maxntid"="{MOST_THREADS}" }}'
)


@dataclass(frozen=True)
class Kernel:
    """A module with one entry, which calls nothing outside it."""

    name: str
    llvm: str
    target: jit.Target

    @cached_property
    def ptx(self) -> str:
        # LLVM numbers calls through the whole process, but JAX's persistent cache and
        # the driver's go by the text.
        return re.sub(r" // callseq .*", "", jit.assembly(self.llvm, self.target))


class _Made(NamedTuple):
    prologue: Kernel | None
    members: Kernel
    scratch: int
    group: int
    shared: int


@dataclass(frozen=True)
class Code:
    """All that a call needs, for any number of members."""

    program: Program
    prologue: Kernel | None  # It does the shared work, and fills `shared` bytes.
    members: Kernel
    scratch: int  # bytes for each thread, in whole groups of threads
    group: int
    shared: int

    @property
    def refills(self) -> bool:
        return self.program.members.code is Opcode.LANES

    @property
    def kernels(self) -> list[Kernel]:
        return list(filter(None, (self.prologue, self.members)))

    @property
    def assembly(self) -> str:
        """One module with all kernels, which `ptxas` takes as it is."""
        first, *rest = (kernel.ptx for kernel in self.kernels)
        return first + "".join(ptx.partition(_END_OF_HEADER)[2] for ptx in rest)


# A value that held its program would keep it alive.
_made: WeakKeyDictionary[Program, dict[bool, _Made]] = WeakKeyDictionary()


def _target(program: Program) -> jit.Target:
    arrays = program.arguments + program.results
    own = 5  # the faults, the shared work, the queue twice, and scratch
    for version, most in _PARAMETERS.items():
        if arrays + own <= most:
            return jit.Target(TRIPLE, _ARCHITECTURE, version)
    raise ValueError(
        f"A GPU kernel takes at most {max(_PARAMETERS.values()) - own:,} arrays, but"
        f" this member has {arrays:,} arguments, constants and results. Stack them into"
        " fewer, or pass backend='xla'."
    )


def _kernel(
    program: Program,
    placement: Placement,
    worker: Callable[[GpuMemory], Worker],
    role: str,
    target: jit.Target,
) -> Kernel:
    faults = Value(INDEX, program.body, 2) if program.errors else None
    # No value has lanes, and it is `placement` that says where buffers lie.
    scalars = Arrangement(
        *(program, Vectors(_VECTOR_BYTES, has_masks=True), 1, {}, 4, Uniformity(), {}),
        *(faults, {}, {}, 0, checking()),
    )
    memory = GpuMemory(scalars, placement)
    (text,) = emit_kernel(scalars, lambda _: worker(memory), memory=memory)
    # A profile tells kernels apart by their names.
    name = f"shardwise_{role}_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    # Both kernels may define the same helper, and `Code.assembly` holds both.
    text = re.sub(r"@(?!llvm\.)", f"@{role}_", text)
    text = text.replace(f"void @{role}_{ENTRY}(", f"void @{name}(")
    kernel = Kernel(name, f'target triple = "{TRIPLE}"\n{text}\n{_ATTRIBUTES}', target)
    dump(f"gpu-{role}.ll", lambda: kernel.llvm)
    dump(f"gpu-{role}.ptx", lambda: kernel.ptx)
    return kernel


def _make(program: Program) -> _Made:
    target, halves = _target(program), cut(program)
    placement, prologue = place(halves), None
    # Shared work that leaves nothing for the members need not be done.
    if halves.ahead and placement.shared_bytes:
        prologue = _kernel(halves.ahead, placement, Prologue, "shared", target)
    worker = Refilled if program.members.code is Opcode.LANES else InTurn
    members = _kernel(halves.members, placement, worker, "members", target)
    sizes = placement.scratch, placement.group, placement.shared_bytes
    return _Made(prologue, members, *sizes)


def _is_uneven(program: Program) -> bool:
    """Whether a member is mostly one loop, whose length is its own."""
    loop = refillable(program)
    return bool(loop) and (
        loop in analyse(program, lifetimes(program), [program.members]).divergent
    )


def generate(program_in: Callable[[Mode, int], Program]) -> Code:
    """`program_in` gives the member's program, lowered for a mode and vector size."""
    program = program_in("narrow", _VECTOR_BYTES)
    if _is_uneven(program):
        program = program_in("refill", _VECTOR_BYTES)
    known = _made.setdefault(program, {})
    if checking() not in known:
        known[checking()] = _make(program)
    return Code(program, *known[checking()])
