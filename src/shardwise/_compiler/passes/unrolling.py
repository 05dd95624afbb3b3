"""Unrolls the short loops that keep a small array in memory, and forwards its stores.

A Runge-Kutta step loops over its stages, and each waits for the last one's row to pass
through memory. Unrolled, every index is a constant, so the rows stay in registers and
the array is dead.
"""

import math
from copy import copy

from ..analysis.cost import cost
from ..ir import (
    LOOPS,
    UNDEFINED,
    Block,
    Builder,
    Op,
    Opcode,
    Program,
    Value,
    carries,
    walk,
)

_LARGEST = 128  # elements of an array
_MOST_STAGES = 8
# The instructions that unrolling may make: of stages, and of a loop over one array.
_LONGEST_STAGES, _LONGEST_SWEEP = 1200, 300


def _trips(loop: Op) -> int:
    inner = [_trips(op) for op in loop.blocks[0].ops if op.code is Opcode.FOR]
    return loop.attr * max(inner, default=1)


def _filling(array: Value, start: Value | None = None) -> Value | None:
    """The one constant that loops have stored in an array that was undefined."""
    op = array.op
    if op and op.code is Opcode.STORE:
        before, _, stored = op.args
        alike = before is start or _filling(before, start) is stored
        return stored if alike and stored.const is not None else None
    if not (op and op.code is Opcode.FOR):
        return None
    first, param, following, _ = carries(op)[op.results.index(array)]
    fresh = first is start or first.const is UNDEFINED
    return _filling(following, param) if fresh else None


def _stored_at(array: Value, position: int) -> Value | None:
    while array.op and array.op.code is Opcode.STORE:
        array, index, value = array.op.args
        if index.const is None or index.const == position:
            return None if index.const is None else value
    return _filling(array)


def _number(value: Value) -> float | None:
    hidden = value.op and value.op.code is Opcode.OPAQUE
    return (value.op.args[0] if value.op and hidden else value).const


def _is_plus_zero(number: float | None) -> bool:
    return number is not None and number == 0 and math.copysign(1, number) > 0


def _is_pure(op: Op) -> bool:
    return bool(op.results) and not op.blocks and op.code is not Opcode.CALL


class _Unroller:
    """Builds again what changes, so that the builder folds it and moves it."""

    def __init__(self, root: Block) -> None:
        self.b = Builder()
        self.b.root, self.b.stack = root, []
        self.new: dict[Value, Value] = {}

    def get(self, values: list[Value]) -> list[Value]:
        return [self.new.get(value, value) for value in values]

    def wants(self, loop: Op) -> bool:
        if loop.code is not Opcode.FOR or loop.attr > _LARGEST:
            return False
        if not any(block.kind in LOOPS for block in self.b.stack):
            return False
        sizes = [value.size for value in loop.args if value.size]
        if loop.period == 1 and loop.attr <= _MOST_STAGES and sizes:
            return min(sizes) <= _LARGEST and cost([loop]) <= _LONGEST_STAGES
        # A loop over registers that were stored only so that it could index them.
        loaded = (op.args[0] for op in walk(loop.blocks[0]) if op.code is Opcode.LOAD)
        sizes = [
            array.size or 0
            for array in self.get(list(loaded))
            if array.op and array.op.code is Opcode.STORE
            if array.op.args[1].const is not None
        ]
        return (
            any(size <= _LARGEST and _trips(loop) <= size for size in sizes)
            and cost([loop]) <= _LONGEST_SWEEP
        )

    def block(self, block: Block, source: Block) -> None:
        """Fills `block` from `source`, which is either itself or its original."""
        ops, block.ops, block.open = source.ops, [], True
        self.b.stack.append(block)
        for op in ops:
            self.operation(op, cloning=block is not source)
        block.results, block.open = self.get(source.results), False
        self.b.stack.pop()

    def fresh(self, values: list[Value], block: Block, op: Op | None) -> list[Value]:
        for value in values:
            made = self.new[value] = copy(value)
            made.block, made.op = block, op
        return self.get(values)

    def operation(self, op: Op, cloning: bool) -> None:
        here, args = self.b.stack[-1], self.get(op.args)
        if self.wants(op):
            (body,) = op.blocks
            for trip in range(op.attr):
                carried = map(self.veiled, args)
                self.new.update(zip(body.params, [self.b.const(trip), *carried]))
                for inner in body.ops:
                    self.operation(inner, cloning=True)
                args = self.get(body.results)
            self.new.update(zip(op.results, map(self.veiled, args)))
        elif _is_pure(op) and (cloning or args != op.args):
            self.new[op.results[0]] = self.veiled(self.rebuilt(op, args))
        else:
            sources = op.blocks
            if cloning:
                op = copy(op)
                op.blocks = [Block(op.code, len(self.b.stack)) for _ in sources]
                op.results = self.fresh(op.results, here, op)
                for block, source in zip(op.blocks, sources):
                    block.params = self.fresh(source.params, block, None)
            op.args = args
            for block, source in zip(op.blocks, sources):
                self.block(block, source)
            here.ops.append(op)

    def veiled(self, value: Value) -> Value:
        """Hides a new constant that would shorten arithmetic and change its bits."""
        if value.dtype.kind != "f" or value.size or value.const is None:
            return value
        plain = 1e-30 < abs(value.const) < math.inf and abs(value.const) != 1
        return value if plain else self.b.opaque(value)

    def rebuilt(self, op: Op, args: list[Value]) -> Value:
        b, (result,) = self.b, op.results
        if op.code is Opcode.LOAD:
            array, index = args
            if index.const is not None and array.const is not UNDEFINED:
                if array.const is None:
                    if (array.size or 0) <= _LARGEST:
                        return _stored_at(array, index.const) or b.load(array, index)
                elif math.isnan(array.const[index.const]):  # A constant loses its bits.
                    return b.pure(op.code, args, result.dtype)
            return b.load(array, index)
        if op.code is Opcode.STORE:
            return b.store(*args)
        if result.size or op.attr or op.code is Opcode.OPAQUE:
            return b.pure(op.code, args, result.dtype, result.size, op.attr, op.turn)
        if op.code is Opcode.SELECT:
            return b.select(*args)
        if op.code is Opcode.BITCAST:
            return b.bitcast(args[0], result.dtype)
        if op.code is Opcode.FMA and all(map(_is_plus_zero, map(_number, args[:2]))):
            # A row that is still zero adds nothing to a sum, but turns -0.0 into 0.0.
            total = args[2].op
            done = total and total.code is Opcode.ADD
            if total and done and _is_plus_zero(total.args[1].const):
                return args[2]
            return b.op(Opcode.ADD, args[2], 0.0)
        return b.op(op.code, *args, dtype=result.dtype)


def unroll_small_loops(program: Program) -> None:
    """It relies on the depths that the builder gave blocks, so it comes early."""
    _Unroller(program.body).block(program.body, program.body)
