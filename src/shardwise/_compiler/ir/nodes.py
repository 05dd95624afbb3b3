"""The data types of the lane IR.

A program describes one member and knows nothing of lanes. It is in SSA form, arrays
included: `store` returns a new array, and a later pass decides what is updated in
place.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from .opcodes import Opcode

BOOL = np.dtype(bool)
INDEX = np.dtype(np.int32)

# What the lanes are: members in blocks, members that replace each other as they finish,
# members that each go through nested loops at their own pace, or the trips of one
# member's loops. The mode never changes a result's bits.
# "narrow" asks lowering for "across", in blocks of at most one hardware vector.
Mode = Literal["across", "narrow", "refill", "nested", "within"]


class Block:
    """A sequence of operations, with parameters and results."""

    __slots__ = ("depth", "effects", "kind", "open", "ops", "params", "refs", "results")

    def __init__(self, kind: Opcode | None, depth: int) -> None:
        self.kind = kind  # of the operation that it belongs to
        self.params: list[Value] = []
        self.ops: list[Op] = []
        self.results: list[Value] = []
        # The rest serves the builder, which places operations while it makes them.
        self.depth = depth
        self.open = True
        self.refs = 0  # bit d is set if the block uses a value made at depth d
        self.effects: set[Literal["loops", "writes"]] = set()


class Value:
    """A scalar, or a flat array of `size` scalars."""

    __slots__ = ("block", "bounds", "const", "counted", "dtype", "op", "parts", "size")

    def __init__(self, dtype: np.dtype, block: Block, size: int | None = None) -> None:
        self.dtype = dtype
        self.size = size
        self.block = block
        self.op: Op | None = None
        self.const: Any = None  # a Python number, a NumPy table, or UNDEFINED
        # Inclusive, of an integer. An operation that has bounds cannot wrap round.
        self.bounds: tuple[int, int] | None = None
        self.counted = False  # made from constants and `for` indices alone
        self.parts = 0  # of a pack: scalars side by side, as `passes.packing` makes

    @property
    def is_scratch(self) -> bool:
        """Of a buffer: False for the read-only ones, tables and shared arguments."""
        return self.const is None and self.op is None


UNDEFINED = object()


class Turn(NamedTuple):
    """How a matrix is transposed. A pitch is the distance from one row to the next.

    Whatever else the target holds is undefined.
    """

    rows: int  # of the source
    columns: int
    source_pitch: int
    target_pitch: int


class Op:
    """One operation. `attr` is its static parameter: a trip count, a position."""

    __slots__ = (
        "args",
        "attr",
        "blocks",
        "code",
        "period",
        "picks",
        "results",
        "role",
        "rounds",
        "turn",
        "unread",
    )

    def __init__(
        self,
        code: Opcode,
        args: Sequence[Value],
        attr: int = 0,
        blocks: Sequence[Block] = (),
    ) -> None:
        self.code = code
        self.args = list(args)
        self.attr = attr
        self.blocks = blocks
        self.results: list[Value] = []
        # Any `period` consecutive trips of a `for` are independent of each other.
        self.period = 1
        # The two loops of a lane that is refilled: see `passes.refill`.
        # An `if` is "rare" if its first block hardly ever runs.
        # A `while` that "waits" pauses for lanes that left it: see `passes.nesting`.
        # A `call` is made only by the "first" member to reach it, each time.
        self.role: Literal["feeds", "first", "pauses", "rare", "waits"] | None = None
        self.rounds = 0  # of a `while` that was a `for`: the trips that it had
        self.turn: Turn | None = None
        # Of a `pack`: the operand that each part comes from, and its place there.
        self.picks: Sequence[tuple[int, int]] = ()
        # The buffers that a `while` carries and nothing reads after it.
        self.unread: Collection[Value] = ()

    @property
    def target(self) -> Value:
        """The buffer that one of `WRITES` changes."""
        return self.args[self.code is Opcode.READ]


@dataclass(eq=False)
class Program:
    """A whole kernel. `errors[site]` is the callback that holds a failure's text."""

    body: Block
    arguments: int
    results: int
    errors: list[Callable[..., object]]
    mode: Mode = "across"
    in_place: bool = False  # arrays have become buffers

    @property
    def members(self) -> Op:
        """The last operation, which runs each member. What precedes it is shared."""
        return self.body.ops[-1]

    @property
    def member(self) -> Block:
        return self.members.blocks[0]

    @property
    def calls_host(self) -> bool:
        ops = walk(self.body) if self.errors else ()
        return any(op.code is Opcode.CALL for op in ops)


def walk(block: Block) -> Iterator[Op]:
    """Every operation in a block, nested ones included, in program order."""
    for op in block.ops:
        yield op
        for inner in op.blocks:
            yield from walk(inner)


def nested(ops: Iterable[Op]) -> list[Op]:
    """Some operations, and all those inside them."""
    return [o for op in ops for o in (op, *(i for b in op.blocks for i in walk(b)))]


class Carry(NamedTuple):
    """What a loop passes from trip to trip."""

    first: Value
    param: Value
    following: Value
    result: Value


def carries(loop: Op) -> list[Carry]:
    (body,) = loop.blocks
    if loop.code is Opcode.FOR:
        return list(map(Carry, loop.args, body.params[1:], body.results, loop.results))
    return list(map(Carry, loop.args[1:], body.params, body.results[1:], loop.results))
