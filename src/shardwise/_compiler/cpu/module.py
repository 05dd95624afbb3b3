"""Makes the LLVM modules of a kernel for the CPU."""

from ctypes import c_void_p
from functools import partial

from ..analysis.arrangement import Arrangement
from ..analysis.splitting import UNSPLIT, Splitting
from ..ir import Opcode
from ..llvm.emit import emit_kernel
from . import abi
from .feeding import Blocks, Lanes
from .target import Cpu

# Without a frame pointer LLVM does not align spilled vectors, so they span cache lines.
_ATTRIBUTES = (
    'attributes #0 = { noinline nounwind "min-legal-vector-width"="512"'
    ' "prefer-vector-width"="512" "denormal-fp-math"="preserve-sign"'
    ' "frame-pointer"="all" }'
)


def as_module(text: str, cpu: Cpu) -> str:
    return f'target triple = "{cpu.triple}"\n{text}\n{_ATTRIBUTES}'


def _description(arrangement: Arrangement, splitting: Splitting) -> str:
    """What the handler needs to know about one kernel, as an `abi.Kernel`."""
    message = (
        f"shardwise could not allocate {arrangement.scratch:,} bytes of scratch"
        " memory for one thread. Make the member's arrays smaller, or pass"
        " backend='xla'."
    )
    values = {
        "function": "@kernel",
        "prologue": "null" if splitting.shared is None else "@prologue",
        "no_memory": "@no_memory",
        "arguments": arrangement.program.arguments,
        "results": arrangement.program.results + bool(arrangement.faults),
        "scratch_bytes": arrangement.scratch,
        "calls_host": int(arrangement.program.calls_host),
        "given": 0,
        "balance": 0,
    }
    types = {f[0]: "ptr" if f[1] is c_void_p else "i64" for f in abi.Kernel._fields_}
    fields = ", ".join(f"{kind} {values[name]}" for name, kind in types.items())
    return (
        f"@description = global {{{', '.join(types.values())}}} {{{fields}}}\n"
        f'@no_memory = private global [{len(message) + 1} x i8] c"{message}\\00"'
    )


def modules(
    arrangement: Arrangement, cpu: Cpu, splitting: Splitting = UNSPLIT
) -> list[str]:
    """Modules that together export `@description`, and need the handler and libc.

    The first is the kernel's own. Other kernels have the rest too, and in a small
    kernel those would take most of the compile time, so each is a module by itself.
    """
    worker = Lanes if arrangement.program.members.code is Opcode.LANES else Blocks
    kernel, *helpers = emit_kernel(arrangement, partial(worker, cpu), splitting)
    texts = [f"{_description(arrangement, splitting)}\n{kernel}", *helpers]
    return [as_module(text, cpu) for text in texts]
