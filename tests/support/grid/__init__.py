"""Runs GPU kernels without a GPU: `settings(gpu=SIMULATED)`.

`simulation` runs the LLVM module that becomes PTX. `calls` gives each of the grid's
threads a thread of the CPU, and `arena` lays out their memory.
"""

from .calls import CpuGrid
from .simulation import simulated

SIMULATED = CpuGrid(simulated)

__all__ = ["SIMULATED", "CpuGrid"]
