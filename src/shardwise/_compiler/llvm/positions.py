"""Writes how much of a member's work is done, for a poll to report."""

from collections.abc import Mapping

import numpy as np

from ..analysis.polls import Counter, Position
from ..ir import Block, Value
from .text import I32, Operand, constant
from .values import Values

F64 = np.dtype(np.float64)
_STEPS = 2**20  # Lanes are compared as integers, which takes far less code.


def _passed(values: Values, counter: Counter, mask: Operand | None) -> Operand:
    """The share of a loop's trips that its slowest active lane has made."""
    w, index = values.w, counter.value
    ends = [x for x in (index, counter.first, counter.end) if isinstance(x, Value)]
    lanes = max(values.get(x).lanes for x in ends)
    real = np.dtype(np.float32) if lanes else F64

    def number(x: Value | int) -> Operand:
        if isinstance(x, int):
            return constant(x, real, lanes)
        return w.cast("sitofp", values.get(x, lanes), real)

    now, first, end = map(number, (index, counter.first, counter.end))
    share = w.binary("fdiv", *(w.binary("fsub", x, first) for x in (now, end)))
    # An idle lane may hold anything. A comparison with a NaN is false.
    share = w.select(w.compare("olt", share, 1), share, share.like(1))
    share = w.select(w.compare("ogt", share, 0), share, share.like(0))
    if not lanes:
        return share
    steps = w.cast("fptosi", w.binary("fmul", share, _STEPS), I32)
    if mask and mask.lanes == lanes:
        steps = w.select(values.bits(mask), steps, steps.like(_STEPS))
    least = Operand(
        w.call(f"llvm.vector.reduce.smin.{steps.suffix}", "i32", steps), I32
    )
    return w.binary("fdiv", w.cast("sitofp", least, F64), _STEPS)


def share_done(
    values: Values, position: Position, masks: Mapping[Block, Operand | None]
) -> Operand:
    """A float64. `masks` has that of each loop around here which is to be counted."""
    w, total = values.w, constant(position.before, F64)
    for counter in position.counters:
        if counter.body in masks:
            passed = _passed(values, counter, masks[counter.body])
            part = w.binary("fmul", passed, passed.like(counter.share))
            total = w.binary("fadd", total, part)
    return total
