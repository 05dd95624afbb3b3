"""How a CPU thread listens to the host, and tells it how far its members are.

The host changes `Control.epoch` many times a second. A poll only compares that with
what it last saw, and leaves all else to `@poll`, in `control.ll`.
"""

from collections.abc import Callable

from ..ir import BOOL
from ..llvm import structure
from ..llvm.positions import F64
from ..llvm.text import I64, Operand, Writer, constant

NOTHING = constant(0, F64)
_EPOCH = "load atomic i64, ptr @control monotonic, align 8"  # its first field


class Poller:
    """Writes the polls of one function, which returns once its call is stopped."""

    def __init__(self, w: Writer, leader: str) -> None:
        self.w, self.leader = w, f"ptr {leader}"
        self._seen: str | None = None

    def variable(self, first: Operand) -> str:
        """A place on the stack, which is set as the function starts."""
        place = self.w.name()
        self.w.slots += f"{place} = alloca {first.type}", f"store {first}, ptr {place}"
        return place

    def poll(self, report: Callable[[], tuple[Operand, Operand]]) -> None:
        """`report` writes the position and the gain that `@advance` takes."""
        w = self.w
        if self._seen is None:
            w.globals["control"] = "@control = external global i64"
            w.slots.append(f"{(first := w.name())} = {_EPOCH}")
            self._seen = self.variable(Operand(first, I64))
        seen = self._seen

        def ask() -> None:
            w.store(Operand(w.let(_EPOCH), I64), seen)
            self.leave_if(w.call("poll", "i1", self.leader, *report()))

        news = w.compare("ne", Operand(w.let(_EPOCH), I64), w.load(seen, I64))
        structure.only_if(w, news, ask)

    def leave_if(self, stopped: str) -> None:
        structure.return_if(self.w, Operand(stopped, BOOL))

    def advance(self, position: Operand, gain: Operand) -> None:
        self.w.call("advance", "void", self.leader, position, gain)
