"""The CPU back end: a program becomes machine code that XLA's threads run.

`launch` asks `tuning` for a mode, a width and threads, and `module` for LLVM text, in
which `feeding` hands out members. The object code comes from `cache` and travels in the
XLA program. `loader` links it when XLA asks, and `handler.ll` runs it.
"""

from .launch import prepare
from .target import Cpu, describe_machine, unsupported_platform

__all__ = ["Cpu", "describe_machine", "prepare", "unsupported_platform"]
