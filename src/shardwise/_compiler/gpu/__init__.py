"""The GPU back end: a program becomes PTX, in which each thread runs one member.

`code` makes the modules. For it, `sharing` cuts off the work ahead of the members,
`placement` finds each buffer a place, and `memory`, `numbers`, `loops` and `threads`
write what differs from a CPU. `device` gives the kernels their buffers, and has them
launched. `cuda` is the device that does so through XLA.
"""

from .code import Code, Kernel, generate
from .cuda import CUDA, Cuda, fail
from .device import Device, Grid, Launch, run, usual_grid

__all__ = [
    "CUDA",
    "Code",
    "Cuda",
    "Device",
    "Grid",
    "Kernel",
    "Launch",
    "fail",
    "generate",
    "run",
    "usual_grid",
]
