"""The data types of the lane IR.

A program describes one member and knows nothing of lanes. It is in SSA form, arrays
included: `store` returns a new array, and a later pass decides what is updated in
place. Beside scalar arithmetic there are these operations:

    load(array, index) -> scalar
    store(array, index, scalar) -> array
    for(*carries) -> carries           block: (index, *carries) -> carries
    while(go, *carries) -> carries     block: (*carries) -> (go, *carries)
    if(predicate) -> results           blocks: () -> results, for true and for false
    members()                          block: (member) -> (); what precedes it is shared
    shared() -> array                  an argument that all members share
    read(member) -> array              a member's row of an argument
    write(member, array)               a member's row of a result
    fail(predicate, detail)            records an error, and ends the member's loops
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

BOOL = np.dtype(bool)
INDEX = np.dtype(np.int32)

# What the lanes are: members in blocks, members that replace each other as they finish,
# or the trips of one member's loops. The mode never changes a result's bits.
Mode = Literal["across", "refill", "within"]


class Block:
    """A sequence of operations, with parameters and results."""

    __slots__ = ("depth", "effects", "kind", "open", "ops", "params", "refs", "results")

    def __init__(self, kind: str, depth: int) -> None:
        self.kind = kind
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

    __slots__ = ("args", "attr", "blocks", "name", "period", "results", "role")

    def __init__(
        self,
        name: str,
        args: Sequence[Value],
        attr: Any = None,
        blocks: Sequence[Block] = (),
    ) -> None:
        self.name = name
        self.args = list(args)
        self.attr = attr
        self.blocks = blocks
        self.results: list[Value] = []
        # Any `period` consecutive trips of a `for` are independent of each other.
        self.period = 1
        # The two loops of a lane that is refilled: see `passes.refill`.
        self.role: Literal["feeds", "pauses"] | None = None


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
    if op.name == "for":
        return list(zip(op.args, body.params[1:], body.results, op.results))
    return list(zip(op.args[1:], body.params, body.results[1:], op.results))
