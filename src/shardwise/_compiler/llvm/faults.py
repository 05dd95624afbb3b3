"""Records errors. Each lane keeps its first: a site counted from 1, and a detail.

Until it has one, the detail's place counts the calls that only the first member makes.
"""

from ..ir import INDEX, Op, Value
from . import structure
from .memory import Memory
from .text import I32, I64, Operand, constant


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

    def count_one(self, healthy: Operand) -> Operand:
        """Adds to the count of some healthy lanes, and gives it as it was."""
        w, place = self.w, constant(1, I32)
        count = self.memory.read(self.buffer, place)
        more = self.values.blend(healthy, w.binary("add", count, 1), count)
        self.memory.write(self.buffer, place, more)
        return count

    def fail(self, op: Op, mask: Operand | None) -> None:
        values, lanes = self.values, self.lanes
        failing = values.both(mask, values.get(op.args[0], lanes))

        def record() -> None:
            first = values.both(failing, self.healthy(lanes))
            site = constant(op.attr + 1, INDEX, lanes)
            self._write(site, values.get(op.args[1], lanes), first)

        # Errors are rare, so the usual path pays for one test.
        structure.either(self.w, values.any(failing), record)


class SharedRecord(FaultRecord):
    """One member's error, while several threads run ranges of one of its loops.

    Two words hold the site and the detail, each below the start of the failing range.
    Their minimum is the error that comes first in the loop. It ends later ranges too.
    """

    def __init__(self, memory: Memory, buffer: Value, words: str, start: Operand):
        super().__init__(memory, buffer)
        self.words, self.rank = words, self.w.binary("shl", start, 32)

    @staticmethod
    def open(own: FaultRecord) -> str:
        """The words, before the loop. An earlier error comes before every range."""
        w, words = own.w, own.w.name()
        w.slots.append(f"{words} = alloca [2 x i64], align 64")
        healthy = own.healthy(0)
        for k in range(2):
            known = w.cast("zext", own.memory.read(own.buffer, constant(k, I32)), I64)
            word = w.select(healthy, constant(-1 << 32, I64), known)
            w.store(word, w.address(words, "i64", constant(k, I64)))
        return words

    @staticmethod
    def close(own: FaultRecord, words: str) -> None:
        w = own.w
        places = (w.address(words, "i64", constant(k, I64)) for k in range(2))
        site, detail = (w.cast("trunc", w.load(at, I64), INDEX) for at in places)
        count = own.memory.read(own.buffer, constant(1, I32))
        own._write(site, w.select(w.compare("eq", site, 0), count, detail), None)

    def healthy(self, lanes: int) -> Operand:
        w = self.w
        first = w.let(f"load atomic i64, ptr {self.words} monotonic, align 8")
        later = w.compare(
            "ugt", Operand(first, I64), w.binary("or", self.rank, 2**32 - 1)
        )
        return self.values.held(w.splat(later, lanes))

    def fail(self, op: Op, mask: Operand | None) -> None:
        w, values = self.w, self.values

        def record() -> None:
            for k, x in enumerate((constant(op.attr + 1, I32), values.get(op.args[1]))):
                word = w.binary("or", self.rank, w.cast("zext", x, I64))
                at = w.address(self.words, "i64", constant(k, I64))
                w.do(f"atomicrmw umin ptr {at}, {word} monotonic")

        failing = values.get(op.args[0])
        structure.either(
            w, failing, lambda: structure.either(w, self.healthy(0), record)
        )
