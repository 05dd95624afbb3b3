"""Tells the assembler which loops to leave as they are.

By itself it unrolls hundreds of trips and whole nests, and then takes many seconds over
a short kernel. A short innermost loop gains from a few trips, whose loads then overlap.
"""

from ..llvm.text import I32, Operand
from .numbers import FloatWriter

_LONGEST_UNROLLED = 100  # lines of LLVM
_MOST_TRIPS = 16  # of a loop that may be unrolled whole
# LLVM writes `.pragma "nounroll"` at the head of a loop that has this.
_ROLLED = '!0 = distinct !{!0, !{!"llvm.loop.unroll.disable"}}'


class GpuWriter(FloatWriter):
    def __init__(self) -> None:
        super().__init__()
        self._loops = 0
        self._starts: dict[str, tuple[int, int]] = {}  # the lines and loops before each

    def start(self, label: str) -> None:
        super().start(label)
        self._starts[label] = len(self.lines), self._loops

    def bound(self, stop: Operand) -> Operand:
        if (
            stop.dtype != I32
            or not stop.text.isdigit()
            or int(stop.text) <= _MOST_TRIPS
        ):
            return stop
        # The grid has one row, which the assembler cannot know.
        one = Operand(self.call("llvm.nvvm.read.ptx.sreg.nctaid.y", "i32"), I32)
        return self.binary("mul", one, stop)

    def fork(self, condition: Operand, yes: str, no: str, rare: bool = False) -> None:
        super().fork(condition, yes, no, rare)
        if yes in self._starts:  # It leads back, and so ends a loop.
            lines, loops = self._starts[yes]
            if self._loops > loops or len(self.lines) - lines > _LONGEST_UNROLLED:
                self.lines[-1] += ", !llvm.loop !0"
                self.globals["!0"] = _ROLLED
            self._loops += 1
