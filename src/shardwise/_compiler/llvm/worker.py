"""What a back end adds to a kernel: the function around it, and the members to run."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from ..ir import Block, Value
from .closures import Closure
from .memory import Memory
from .text import Operand, type_name


class Transfer(NamedTuple):
    """Members' rows of the call's array at `position`, to or from a buffer."""

    buffer: Value
    position: int
    reading: bool
    member: Operand
    mask: Operand | None


class Parts(NamedTuple):
    """A loop as `function(closure, scratch, start, stop)`, for any range of its units.

    `scratch` is this thread's. Any other thread needs `scratch_bytes` of its own.
    """

    function: str
    closure: str
    scratch: str
    scratch_bytes: int
    units: int
    nanoseconds: int


class Question(NamedTuple):
    """What some lanes ask the host. `members` points at -1 for each of the others."""

    line: str
    message: str
    members: str
    lanes: Operand
    site: Operand
    turn: Operand


def row_type(buffer: Value) -> str:
    return f"[{buffer.size} x {type_name(buffer.dtype)}]"


class Worker(ABC):
    """Writes one thread's part of a kernel that is particular to a back end."""

    members: Operand  # how many the whole call has, as an i64
    listens = False  # Whether `poll` does anything.

    def __init__(self, memory: Memory) -> None:
        self.memory, self.values, self.w = memory, memory.values, memory.w

    @abstractmethod
    def function(self) -> str:
        """The finished function. It defines `memory.SCRATCH`, for this thread alone."""

    @abstractmethod
    def buffer(self, position: int) -> str:
        """A pointer to one of the call's arrays: arguments, results, then faults."""

    @abstractmethod
    def move(self, transfer: Transfer) -> None:
        """Copies the rows, for a `read`, a `write`, or the errors of members."""

    def divide(self, parts: Parts) -> None:
        """Runs all units of a loop. Only a back end that splits loops needs this."""
        raise NotImplementedError

    def ask(self, question: Question) -> None:
        """Waits for the answer. Only a back end that calls the host needs this."""
        raise NotImplementedError

    def heard(self) -> Operand:
        """How many calls the host has had from the first member to reach each."""
        raise NotImplementedError

    def prologue(self, closure: str) -> str:
        """As `function`, for shared work that ends by starting the members' threads."""
        raise NotImplementedError

    def poll(self, done: Callable[[], Operand] | None = None) -> None:
        """Listens to the host, which may end the function here.

        `done` writes the share of the current members' work that is done, a float64.
        """
        return None

    def part(self, closure: Closure, share: float) -> AbstractContextManager["Worker"]:
        """The worker for a part of a loop, whose units each have `share` of the work.

        There, a poll's `done` may leave out a constant.
        """
        return nullcontext(self)

    def ties(self, block: Block) -> set[Value]:
        """The values of a block that pass through `tie`, to steer LLVM's scheduler."""
        return set()

    def tie(self, x: Operand) -> Operand:
        return x


class BlockWorker(Worker):
    """For a program with `members`. A back end needs no other."""

    @abstractmethod
    def run(self, lanes: int, body: Callable[[Operand], None]) -> None:
        """Loops over this thread's members, `lanes` at once or, for 0, as scalars."""


class RefillingWorker(Worker):
    """For a program with `lanes`, which asks for members one by one."""

    @abstractmethod
    def run(self, body: Callable[[], None]) -> None:
        """Runs `body` once, which goes on until no member is left."""

    @abstractmethod
    def next_member(self, idle: Operand) -> Operand:
        """A member for each idle lane, or -1 if there is none for now."""

    @abstractmethod
    def pending(self) -> Operand:
        """Whether members are left to hand out."""

    @abstractmethod
    def worth_going_on(self, active: Operand) -> Operand:
        """False once enough lanes are idle to refill them, or all are."""
