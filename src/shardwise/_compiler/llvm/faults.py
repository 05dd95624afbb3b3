"""Records errors. Each lane keeps its first: a site counted from 1, and a detail."""

from ..ir import INDEX, Op, Value
from . import structure
from .memory import Memory
from .text import I32, Operand, constant


class FaultRecord:
    def __init__(self, memory: Memory, buffer: Value) -> None:
        self.memory, self.values, self.w = memory, memory.values, memory.w
        self.buffer = buffer

    @property
    def lanes(self) -> int:
        return self.values.lanes(self.buffer)

    def _write(self, site: Operand, detail: Operand, mask: Operand | None) -> None:
        for k, x in enumerate((site, detail)):
            self.memory.write(self.buffer, constant(k, I32), x, mask)

    def clear(self, mask: Operand | None) -> None:
        zero = constant(0, INDEX, self.lanes)
        self._write(zero, zero, mask)

    def healthy(self, lanes: int) -> Operand:
        """The lanes that have met no error."""
        site = self.memory.read(self.buffer, constant(0, I32))
        return self.values.held(self.w.splat(self.w.compare("eq", site, 0), lanes))

    def fail(self, op: Op, mask: Operand | None) -> None:
        values, lanes = self.values, self.lanes
        failing = values.both(mask, values.get(op.args[0], lanes))

        def record() -> None:
            first = values.both(failing, self.healthy(lanes))
            site = constant(op.attr + 1, INDEX, lanes)
            self._write(site, values.get(op.args[1], lanes), first)

        # Errors are rare, so the usual path pays for one test.
        structure.either(self.w, values.any(failing), record)
