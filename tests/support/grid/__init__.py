"""Runs GPU kernels without a GPU: `settings(gpu=SIMULATED)` or `EMULATED`.

`simulation` runs the LLVM module that becomes PTX. `emulation` runs the PTX itself, by
the meanings in `instructions`, and is slower. For both, `calls` takes a launch from
XLA, `arena` lays out its memory, and `host` gives each GPU thread a thread of the CPU.
`assembler` hands the PTX to NVIDIA's own `ptxas`.
"""

from .calls import CpuGrid
from .emulation import emulated
from .simulation import simulated

SIMULATED, EMULATED = CpuGrid(simulated), CpuGrid(emulated)

__all__ = ["EMULATED", "SIMULATED", "CpuGrid"]
