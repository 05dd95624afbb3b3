"""Writes a call to the host, for the lanes that reach it and have not failed."""

from ..ir import INDEX, Op
from . import structure
from .faults import FaultRecord
from .text import I64, Operand, constant
from .worker import Question, Worker


def write_call(
    worker: Worker, faults: FaultRecord, op: Op, mask: Operand | None
) -> None:
    w, values, memory, lanes = worker.w, worker.values, worker.memory, faults.lanes
    message, member, line = op.args
    asking, turn = values.both(mask, faults.healthy(lanes)), constant(0, INDEX)
    if op.role == "first":
        # No member is ahead of the host, which checks the turn again under its lock.
        turn, count = worker.heard(), faults.count_one(asking)
        due = w.compare("eq", count, w.splat(turn, lanes))
        asking = values.both(asking, values.held(due))

    def ask() -> None:
        own, slot = values.get(member, lanes), w.name()
        w.slots.append(f"{slot} = alloca {own.type}")
        w.store(values.blend(asking, own, own.like(-1)), slot)
        site, width = constant(op.attr, I64), constant(lanes or 1, I64)
        places = memory.base(line), memory.base(message), slot
        worker.ask(Question(*places, width, site, turn))

    structure.either(w, values.any(asking), ask, rare=True)
