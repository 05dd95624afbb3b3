"""Small tools for passes that change a finished program."""

from collections.abc import Iterable

import numpy as np

from .nodes import BOOL, Block, Op, Value, nested
from .opcodes import Opcode


def literal(block: Block, number: int, dtype: np.dtype) -> Value:
    value = Value(dtype, block)
    value.const, value.bounds = int(number), (int(number), int(number))
    return value


def append(
    block: Block, code: Opcode, *args: Value, dtype: np.dtype | None = None
) -> Value:
    """Adds a scalar operation to the end of a block."""
    if dtype is None:
        dtype = BOOL if code.signature.gives_bool else args[-1].dtype
    result = Value(dtype, block)
    block.ops.append(define(result, code, *args))
    return result


def define(result: Value, code: Opcode, *args: Value) -> Op:
    """An operation that makes `result` from now on, so that its uses need no change."""
    result.op = Op(code, args)
    result.op.results.append(result)
    return result.op


def values_like(values: list[Value], block: Block) -> list[Value]:
    made = [Value(value.dtype, block, value.size) for value in values]
    for new, old in zip(made, values):
        new.bounds = old.bounds
    return made


def branch(
    block: Block, test: Value, ops: list[Op], yes: list[Value], no: list[Value]
) -> list[Value]:
    """Adds an `if` to the end of a block: `ops` and then `yes`, or else `no`."""
    sides = Block(Opcode.IF, block.depth + 1), Block(Opcode.IF, block.depth + 1)
    sides[0].ops, sides[0].results, sides[1].results = ops, list(yes), list(no)
    block.ops.append(op := Op(Opcode.IF, [test], 0, sides))
    op.results = values_like(no, block)
    for result, other in zip(op.results, yes):
        if result.bounds != other.bounds:
            result.bounds = None
    return list(op.results)


def operands(ops: Iterable[Op]) -> list[Value]:
    """Every use of a value by some operations or inside them, in order."""
    found: list[Value] = []
    for op in nested(ops):
        found += op.args
        for block in op.blocks:
            found += block.results
    return found


def substitute(ops: Iterable[Op], replacements: dict[Value, Value]) -> None:
    for op in nested(ops):
        op.args = [replacements.get(value, value) for value in op.args]
        for block in op.blocks:
            block.results = [replacements.get(value, value) for value in block.results]


def affine(value: Value, index: Value) -> tuple[int, int] | None:
    """The integers (a, b) for which `value` is `a * index + b`, if there are any."""
    if value is index:
        return 1, 0
    if value.const is not None:
        return 0, value.const
    # Bounds are known only where the operation cannot wrap round.
    if not (
        value.bounds
        and value.op
        and value.op.code in (Opcode.ADD, Opcode.SUB, Opcode.MUL)
    ):
        return None
    left, right = (affine(arg, index) for arg in value.op.args)
    if not (left and right):
        return None
    if value.op.code is Opcode.MUL:
        return None if right[0] else (left[0] * right[1], left[1] * right[1])
    sign = 1 if value.op.code is Opcode.ADD else -1
    return left[0] + sign * right[0], left[1] + sign * right[1]
