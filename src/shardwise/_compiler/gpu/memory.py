"""Loads, stores and copies for one GPU thread, of buffers wherever they were placed."""

from collections.abc import Callable

from ..analysis.arrangement import Arrangement
from ..ir import Value
from ..llvm import structure
from ..llvm.memory import SCRATCH, Memory
from ..llvm.text import I32, I64, Operand, constant, type_name
from ..llvm.values import Values
from ..llvm.worker import row_type
from .loops import GpuWriter
from .placement import MOST_UNROLLED, Placement

SHARED = "%shared"
Elements = Callable[[Operand], str]  # from an index to a pointer


def array(position: int) -> str:
    """The parameter that is one of the call's arrays: arguments, results, faults."""
    return f"%array{position}"


class GpuMemory(Memory):
    contiguous = False

    def __init__(self, arrangement: Arrangement, placement: Placement) -> None:
        values = Values(GpuWriter(), arrangement)
        values.width = 0  # Even a member's health is a scalar.
        super().__init__(values, arrangement)
        self.placement, self._lanes = placement, dict[int, str]()
        # LLVM turns these slots into registers.
        self._member = self._slot("i32")
        for buffer in [*placement.registers, *filter(None, [arrangement.faults])]:
            kind = f"[{buffer.size} x {type_name(self.dtype(buffer))}]"
            self.pointers[buffer] = self._slot(kind)

    def _slot(self, kind: str) -> str:
        name = self.w.name()
        self.w.slots.append(f"{name} = alloca {kind}")
        return name

    def poison(self) -> None:
        """Only a simulated grid does, since scratch is all threads' at once."""

    def find_scratch(self, thread: Operand) -> None:
        """At the kernel's start. All offsets have 64 bits."""
        w, placement = self.w, self.placement
        lane = w.binary("and", thread, placement.group - 1)
        offset = w.binary("mul", w.binary("sub", thread, lane), placement.scratch)
        stretch = w.address(SCRATCH, "i8", offset)
        for size in sorted({b.dtype.itemsize for b in placement.interleaved}):
            self._lanes[size] = w.address(stretch, f"i{8 * size}", lane)

    def begin(self, member: Operand) -> None:
        self.w.store(member, self._member)

    def row(self, buffer: Value, position: int) -> str:
        """The current member's, in one of the call's arrays."""
        member = self.w.cast("zext", self.w.load(self._member, I32), I64)
        return self.w.address(array(position), row_type(buffer), member)

    def base(self, buffer: Value) -> str:
        w, placement = self.w, self.placement
        if buffer in placement.rows:
            return self.row(buffer, placement.rows[buffer])
        if buffer in placement.shared:
            return w.address(SHARED, "i8", constant(placement.shared[buffer], I64))
        if buffer in placement.interleaved:
            offset = constant(placement.interleaved[buffer] * placement.group, I64)
            return w.address(self._lanes[buffer.dtype.itemsize], "i8", offset)
        return super().base(buffer)

    def _element(self, buffer: Value, index: Operand) -> str:
        element = type_name(self.dtype(buffer))
        if buffer in self.placement.interleaved:
            element = f"[{self.placement.group} x {element}]"
        return self.w.address(self.base(buffer), element, index)

    def _elements(self, buffer: Value) -> Elements:
        return lambda index: self._element(buffer, index)

    def _copy(self, target: Elements, source: Elements, like: Value) -> None:
        w, size = self.w, like.size or 0

        def step(index: Operand, _: list[Operand]) -> None:
            w.store(w.load(source(index), self.dtype(like)), target(index))

        if size > MOST_UNROLLED:
            structure.count(w, constant(0, I32), constant(size, I32), step)
            return
        for index in range(size):
            step(constant(index, I32), [])

    def copy_whole(self, target: Value, source: Value) -> None:
        self._copy(self._elements(target), self._elements(source), target)

    def move_row(self, buffer: Value, position: int, reading: bool) -> None:
        if self.placement.rows.get(buffer) == position:
            return
        row, element = self.row(buffer, position), type_name(self.dtype(buffer))
        ends = self._elements(buffer), lambda k: self.w.address(row, element, k)
        target, source = ends if reading else ends[::-1]
        self._copy(target, source, buffer)
