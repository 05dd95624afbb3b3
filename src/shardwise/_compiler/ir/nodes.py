"""The data types of the lane IR.

A program describes one member and knows nothing of lanes. It is in SSA form, arrays
included: `store` returns a new array, and a later pass decides what is updated in
place.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .opcodes import Opcode

BOOL = np.dtype(bool)
INDEX = np.dtype(np.int32)

# What the lanes are: members in blocks, members that replace each other as they finish,
# or the trips of one member's loops. The mode never changes a result's bits.
Mode = Literal["across", "refill", "within"]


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
        self.effects: set[str] = set()


class Value:
    """A scalar, or a flat array of `size` scalars."""

    __slots__ = ("block", "bounds", "const", "counted", "dtype", "op", "size")

    def __init__(self, dtype: np.dtype, block: Block, size: int | None = None) -> None:
        self.dtype = dtype
        self.size = size
        self.block = block
        self.op: Op | None = None
        self.const: Any = None  # a Python number, a NumPy table, or UNDEFINED
        self.bounds: tuple[int, int] | None = None  # of an integer, inclusive
        self.counted = False  # made from constants and `for` indices alone


UNDEFINED = object()


class Op:
    """One operation. `attr` is its static parameter: a trip count, a position."""

    __slots__ = (
        "args",
        "attr",
        "blocks",
        "code",
        "period",
        "results",
        "role",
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
        self.role: Literal["feeds", "pauses"] | None = None
        # The buffers that a `while` carries and nothing reads after it.
        self.unread: Collection[Value] = ()


@dataclass(eq=False)
class Program:
    """A whole kernel. `errors[site]` is the callback that holds a failure's text."""

    body: Block
    arguments: int
    results: int
    errors: list[Any]
    mode: Mode = "across"
    in_place: bool = False  # arrays have become buffers


def walk(block: Block) -> Iterator[Op]:
    """Every operation in a block, nested ones included, in program order."""
    for op in block.ops:
        yield op
        for inner in op.blocks:
            yield from walk(inner)


def carries(op: Op) -> list[tuple[Value, Value, Value, Value]]:
    """A loop's carries, each as (initial value, parameter, next value, result)."""
    (body,) = op.blocks
    if op.code is Opcode.FOR:
        return list(zip(op.args, body.params[1:], body.results, op.results))
    return list(zip(op.args[1:], body.params, body.results[1:], op.results))
