"""Passes over the lane IR, from a lowered program to one that is ready to emit."""

import os

from ..ir import Program, verify
from .buffers import assign_buffers
from .counters import align_counters
from .dead_code import remove_dead_code
from .last_values import defer_last_values
from .loop_fusion import fuse_loops
from .refill import refill_lanes

_PASSES = (
    remove_dead_code,
    defer_last_values,
    fuse_loops,
    remove_dead_code,
    align_counters,
    refill_lanes,
    assign_buffers,
)


def checking() -> bool:
    """Whether to verify each pass, and to check each memory access at run time."""
    return os.environ.get("SHARDWISE_CHECKS") == "1"


def optimise(program: Program) -> None:
    if checking():
        verify(program)
    for run in _PASSES:
        run(program)
        if checking():
            verify(program)
