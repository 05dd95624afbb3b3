"""A GPU kernel's parameters, and how each of its threads gets members.

Every parameter is a pointer: one for each operand, then one for each result. The queue
is two words, the member count and how many were asked for. No thread ever waits for
another, so a kernel is right on any one-dimensional grid, in any order of its blocks.
"""

from collections.abc import Callable, Iterable

from ..ir import BOOL
from ..llvm import structure
from ..llvm.memory import SCRATCH
from ..llvm.text import I32, I64, Operand, constant
from ..llvm.worker import BlockWorker, RefillingWorker, Transfer, Worker
from .memory import SHARED, GpuMemory, array
from .placement import WARP

ENTRY = "entry"  # until the text is complete, and can be named by its digest
_QUEUE = "%queue"
_MOST_IDLE = WARP // 8  # With so many threads of a warp waiting, the rest pause.


def _inputs(names: Iterable[str]) -> list[str]:
    # Two operands may be one array. That is no alias to LLVM, as neither is written.
    return [f"ptr noalias readonly {name}" for name in names]


def _outputs(names: Iterable[str]) -> list[str]:
    return [f"ptr noalias {name}" for name in names]


class _Thread(Worker):
    def __init__(self, memory: GpuMemory) -> None:
        super().__init__(memory)
        self.own = memory
        self.arguments = list(map(array, range(memory.arrangement.program.arguments)))

    def _entry(self, parameters: list[str]) -> str:
        listed = ", ".join(parameters)
        return self.w.function(f"define ptx_kernel void @{ENTRY}({listed}) #1 {{")

    def buffer(self, position: int) -> str:
        return array(position)

    def move(self, transfer: Transfer) -> None:
        self.own.move_row(transfer.buffer, transfer.position, transfer.reading)


class Prologue(_Thread, BlockWorker):
    """One thread does the work that all members share, in a launch before theirs."""

    def __init__(self, memory: GpuMemory) -> None:
        super().__init__(memory)
        self.members = Operand(self.w.let(f"ptrtoint ptr {SHARED} to i64"), I64)

    def function(self) -> str:
        return self._entry([*_inputs(self.arguments), *_outputs([SHARED])])

    def run(self, lanes: int, body: Callable[[Operand], None]) -> None:
        """It has no members."""


class _Taker(_Thread):
    def __init__(self, memory: GpuMemory) -> None:
        super().__init__(memory)
        w = self.w
        self._count = w.load(_QUEUE, I32)
        # As this is never negative, LLVM drops the traps that end long basic blocks.
        # The assembler would guard them by one more barrier, even in an inner loop.
        self.members = w.cast("zext", self._count, I64)
        block, size, place = map(self._register, ("ctaid", "ntid", "tid"))
        memory.find_scratch(w.binary("add", w.binary("mul", block, size), place))

    def _register(self, name: str) -> Operand:
        x = Operand(self.w.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", "i32"), I32)
        return self.w.cast("zext", x, I64)

    def function(self) -> str:
        laid, first = self.memory.arrangement, len(self.arguments)
        results = range(first, first + laid.program.results + bool(laid.faults))
        shared = [SHARED] if self.own.placement.shared_bytes else []
        # The queue is an operand and a result, at one address.
        return self._entry(
            [
                *(*_inputs([*self.arguments, *shared]), f"ptr {_QUEUE}.operand"),
                *(*_outputs(map(array, results)), f"ptr {_QUEUE}"),
                *_outputs([SCRATCH]),
            ]
        )

    def take(self) -> Operand:
        """The next member. If none is left, the thread ends here."""
        w = self.w
        taken = w.address(_QUEUE, "i32", constant(1, I64))
        # Each thread asks once in vain, which the spare bit of an int32 has room for.
        member = Operand(w.let(f"atomicrmw add ptr {taken}, i32 1 monotonic"), I32)
        end, work = w.name("end"), w.name("work")
        w.fork(w.compare("ult", member, self._count), work, end)
        w.start(end)
        w.do("ret void")
        w.start(work)
        self.own.begin(member)
        return member


class InTurn(_Taker, BlockWorker):
    """Runs one member after another. A warp's threads start theirs together."""

    def run(self, lanes: int, body: Callable[[Operand], None]) -> None:
        def turn(_: list[Operand]) -> tuple[Operand, list[Operand]]:
            body(self.take())
            return constant(True, BOOL), []

        structure.do_while(self.w, [], turn)


class Refilled(_Taker, RefillingWorker):
    """Starts a new member while the rest of its warp are in the middle of theirs.

    A thread that leaves a loop waits there for its warp. So the others pause the loop.
    """

    def run(self, body: Callable[[], None]) -> None:
        body()

    def next_member(self, idle: Operand) -> Operand:
        return self.take()

    def pending(self) -> Operand:
        return constant(True, BOOL)

    def worth_going_on(self, active: Operand) -> Operand:
        # PTX does not promise which threads run together, and no result depends on it.
        w = self.w
        together = Operand(w.call("llvm.nvvm.activemask", "i32"), I32)
        enough = w.compare("ugt", w.intrinsic("ctpop", together), WARP - _MOST_IDLE)
        return w.binary("and", active, enough)
