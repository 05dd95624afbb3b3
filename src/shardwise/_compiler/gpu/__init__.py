"""The GPU back end: a program becomes PTX, in which each thread runs one member.

`code` makes the modules. For it, `sharing` cuts off the work ahead of the members,
`placement` finds each buffer a place, and `memory`, `numbers` and `threads` write what
differs from a CPU. `device` gives the kernels their buffers, and has them launched.
"""

from .code import Code, Kernel, generate
from .device import Device, Grid, Launch, run, usual_grid

__all__ = [
    "Code",
    "Device",
    "Grid",
    "Kernel",
    "Launch",
    "generate",
    "run",
    "usual_grid",
]
