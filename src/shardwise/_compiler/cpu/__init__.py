"""The CPU back end: a program becomes machine code that XLA's threads run.

`launch` asks `tuning` for a mode and a width, and `module` for LLVM text, in
which `feeding` hands out members. The object code comes from `cache` and travels in the
XLA program. `loader` links it when XLA asks, and `handler.ll` runs it.
`sharing` decides what threads share, `teams.ll` finds them, and `scratch.ll` memory.
`primitives` puts the call into XLA's program. While it runs, `polling` and `control.ll`
let it hear the host, whose side is `live`.
"""

from .launch import prepare
from .live import TALLY, Interrupter, bar_class, has_audience
from .loader import abandon_bars, stops, watcher
from .primitives import (
    Meter,
    gather,
    kernel_p,
    local_devices,
    mark_p,
    meter_for,
)
from .target import Cpu, describe_machine, unsupported_platform

__all__ = [
    "TALLY",
    "Cpu",
    "Interrupter",
    "Meter",
    "abandon_bars",
    "bar_class",
    "describe_machine",
    "gather",
    "has_audience",
    "kernel_p",
    "local_devices",
    "mark_p",
    "meter_for",
    "prepare",
    "stops",
    "unsupported_platform",
    "watcher",
]
