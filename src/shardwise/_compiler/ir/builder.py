"""Builds lane IR, and optimises it on the way.

Each operation is folded if it can be, shared with an equal one, and put in the
outermost block where its operands exist. So rules can be naive, and invariants leave
their loops.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from . import bounds, folding
from .folding import Number
from .nodes import BOOL, INDEX, UNDEFINED, Block, Op, Turn, Value
from .opcodes import Opcode

# One element of a JAX array. Keys and complex numbers have several parts.
Element = Any


def parts_of(element: Element) -> tuple[Value, ...]:
    return element if isinstance(element, tuple) else (element,)


def _depths(values: Sequence[Value]) -> int:
    """The bits for `Block.refs`."""
    refs = 0
    for value in values:
        refs |= 1 << value.block.depth
    return refs


def _conjuncts(value: Value) -> set[Value]:
    found, pending = set(), [value]
    while pending:
        value = pending.pop()
        if value.op and value.op.code is Opcode.AND:
            pending += value.op.args
        elif value.const != 1:
            found.add(value)
    return found


def _implies(premise: Value, conclusion: Value) -> bool:
    return _conjuncts(conclusion) <= _conjuncts(premise)


class Builder:
    def __init__(self) -> None:
        self.root = Block(None, 0)
        self.stack = [self.root]
        self._made: dict[Hashable, Value] = {}
        self._facts: dict[Value, bool] = {}
        self._may_fail = False
        self._lanes: set[Value] = set()  # indices of loops whose trips may be lanes

    # Constants

    def const(self, number: Number | np.ndarray, dtype: np.dtype = INDEX) -> Value:
        if dtype.kind == "f":
            number = float(dtype.type(number))
            # By its bits, since 0.0 == -0.0 and a NaN equals nothing.
            key = (dtype, np.float64(number).tobytes())
        else:
            number = folding.wrap(int(number), dtype)
            key = (dtype, number)
        value = self._made.get(key)
        if value is None:
            value = self._made[key] = Value(dtype, self.root)
            value.const, value.counted = number, True
            if dtype.kind != "f":
                value.bounds = (int(number), int(number))
        return value

    def table(self, numbers: np.ndarray) -> Value:
        key = (numbers.dtype, "table", numbers.tobytes())
        if key not in self._made:
            value = self._made[key] = Value(numbers.dtype, self.root, numbers.size)
            value.const = numbers.ravel()
        return self._made[key]

    def undefined(self, dtype: np.dtype, size: int) -> Value:
        value = Value(dtype, self.root, size)
        value.const = UNDEFINED
        return value

    # Scalars

    def op(
        self, code: Opcode, *operands: Value | Number, dtype: np.dtype | None = None
    ) -> Value:
        """Scalar arithmetic. A Python number takes the dtype of the other operands."""
        like = next(a for a in operands if type(a) is Value).dtype
        args = [a if isinstance(a, Value) else self.const(a, like) for a in operands]
        if dtype is None:
            dtype = BOOL if code.signature.gives_bool else like
        if self._facts and like.kind == "b":
            args = [self.known(a) for a in args]
        floating = like.kind == "f"
        if all(a.const is not None for a in args):
            number = folding.evaluate(code, args, dtype)
            if number is not None:
                return self.const(number, dtype)
            # LLVM would fold it after all, and not as the CPU computes it.
            args = list(map(self.opaque, args))
        elif floating and code not in folding.SIGN_OPERATIONS:
            # The CPU flushes a subnormal operand, but LLVM would reason with its value.
            args = [self.opaque(a) if folding.is_subnormal(a) else a for a in args]
        if code.signature.commutes and args[0].const is not None:
            args.reverse()
        table = folding.FLOAT_IDENTITIES if floating else folding.INTEGER_IDENTITIES
        if code in table and (simple := table[code](*args)) is not None:
            return simple if isinstance(simple, Value) else self.const(simple, dtype)
        return self.pure(code, args, dtype)

    def opaque(self, value: Value) -> Value:
        """A float of which neither this builder nor LLVM knows anything."""
        return self.pure(Opcode.OPAQUE, [value], value.dtype)

    def invert(self, value: Value) -> Value:
        return self.op(Opcode.XOR, value, -1)

    def convert(self, value: Value, dtype: np.dtype) -> Value:
        if value.dtype == dtype:
            return value
        # An earlier conversion that changed no value can be skipped.
        if value.op and value.op.code is Opcode.CONVERT and dtype.kind != "f":
            (source,) = value.op.args
            if source.dtype.kind != "f" and value.bounds == bounds.bounds_of(source):
                return self.convert(source, dtype)
        if dtype == BOOL:
            return self.op(Opcode.NE, value, 0)
        return self.op(Opcode.CONVERT, value, dtype=dtype)

    def bitcast(self, value: Value, dtype: np.dtype) -> Value:
        if value.dtype == dtype:
            return value
        if value.const is not None:
            number = np.array(value.const, value.dtype).view(dtype)
            # A Python float would not keep every NaN's bits.
            if not np.isnan(number):
                return self.const(number, dtype)
        return self.pure(Opcode.BITCAST, [value], dtype)

    def select(self, predicate: Value, yes: Element, no: Element) -> Element:
        if isinstance(yes, tuple):
            return tuple(self.select(predicate, a, b) for a, b in zip(yes, no))
        predicate = self.known(predicate)
        if predicate.const is not None or yes is no:
            return no if predicate.const == 0 else yes
        if yes.dtype == BOOL and no.const == 0:
            return self.op(Opcode.AND, predicate, yes)
        if yes.dtype == BOOL and yes.const == 1:
            return self.op(Opcode.OR, predicate, no)
        if yes.dtype.kind == "f":  # LLVM would fold later arithmetic into each side.
            yes, no = (
                self.opaque(x) if folding.is_subnormal(x) else x for x in (yes, no)
            )
        return self.pure(Opcode.SELECT, [predicate, yes, no], yes.dtype)

    def clamp(self, value: Value, low: int, high: int) -> Value:
        """An integer of any dtype as an index between `low` and `high`."""
        if value.dtype.itemsize < INDEX.itemsize:
            # `high` may not fit a narrow dtype. A wide one is narrowed after the clamp.
            value = self.convert(value, INDEX)
        value = self.op(Opcode.MIN, self.op(Opcode.MAX, value, low), high)
        return self.convert(value, INDEX)

    # Arrays. Every index is clamped unless its bounds show it to be safe, so no rule
    # can make a kernel touch memory that is not its own.

    def load(self, array: Value, index: Value) -> Value:
        assert array.size
        index = self.clamp(index, 0, array.size - 1)
        if array.op and array.op.code is Opcode.STORE and array.op.args[1] is index:
            return array.op.args[2]
        if array.const is UNDEFINED:
            return self.const(0, array.dtype)
        if array.const is not None and index.const is not None:
            return self.const(array.const[index.const], array.dtype)
        return self.pure(Opcode.LOAD, [array, index], array.dtype)

    def store(self, array: Value, index: Value, value: Value) -> Value:
        assert array.size
        index = self.clamp(index, 0, array.size - 1)
        return self.pure(Opcode.STORE, [array, index, value], array.dtype, array.size)

    def transpose(self, array: Value, turn: Turn) -> Value:
        """A new array, with a row for each column of the matrix in `array`."""
        if array.op and array.op.turn:
            rows, columns, source_pitch, target_pitch = array.op.turn
            (source,), size = array.op.args, rows * source_pitch
            undone = turn == (columns, rows, target_pitch, source_pitch)
            if undone and source.size == size:
                return source
        size = turn.columns * turn.target_pitch
        return self.pure(Opcode.TRANSPOSE, [array], array.dtype, size, turn=turn)

    # Control flow

    def loop(
        self,
        count: int,
        initial: Sequence[Value],
        body: Callable[[Value, list[Value]], Sequence[Value]],
        period: int = 1,
    ) -> list[Value]:
        if count <= 1:
            return list(body(self.const(0), list(initial)) if count else initial)
        block = self._enter(Opcode.FOR, [self.const(0), *initial])
        index = block.params[0]
        index.bounds, index.counted = (0, count - 1), True
        if period > 1:
            self._lanes.add(index)
        self._leave(body(index, block.params[1:]))
        op = Op(Opcode.FOR, initial, count, [block])
        op.period = period
        return self._finish_loop(op, initial, block.params[1:], block.results)

    def span(
        self,
        start: Value,
        stop: Value,
        initial: Sequence[Value],
        body: Callable[[Value, list[Value]], Sequence[Value]],
    ) -> list[Value]:
        """A loop from `start` up to `stop`, which may be known only at run time."""
        (low, latest), (soonest, end) = map(bounds.bounds_of, (start, stop))
        if start.const is not None and stop.const is not None:
            return self.loop(
                max(end - low, 0),
                initial,
                lambda i, values: body(self.op(Opcode.ADD, i, start), values),
            )
        go = self.known(self.op(Opcode.LT, start, stop))
        if go.const == 0:
            return list(initial)
        uniform = self._is_uniform(start)

        def bounded(index: Value) -> Value:
            # A lane that never starts, or has finished, still loads by its own index.
            return index if uniform else self.op(Opcode.MIN, index, end - 1)

        start = bounded(start)
        block = self._enter(Opcode.WHILE, [start, *initial])
        index, *params = block.params
        index.bounds, index.counted = (low, end - 1), uniform
        carried = body(index, params)
        following = self.op(Opcode.ADD, index, 1)
        again = self.op(Opcode.LT, following, stop)
        self._leave([again, bounded(following), *carried])
        trips = max((soonest + end - low - latest) // 2, 1)
        op = Op(Opcode.WHILE, [go, start, *initial], trips, [block])
        lists = [start, *initial], block.params, block.results[1:]
        return self._finish_loop(op, *lists)[1:]

    def _is_uniform(self, value: Value) -> bool:
        """Whether an integer is the same in all lanes, whatever they turn out to be."""
        if not value.counted or value in self._lanes:
            return False
        return value.op is None or all(map(self._is_uniform, value.op.args))

    def repeat(
        self,
        go: Value,
        initial: Sequence[Value],
        body: Callable[[list[Value]], tuple[Value, Sequence[Value]]],
        flags: Sequence[int] = (),
    ) -> list[Value]:
        """Runs `body`, which returns the next `go` and carries, while `go` holds.

        `flags` are carries that may hold whenever the loop goes on. That is assumed,
        and the loop is built again without those for which induction fails.
        """
        go = self.known(go)
        if go.const == 0:
            return list(initial)
        flags = [k for k in flags if _implies(go, self.known(initial[k]))]
        facts = dict(self._facts)
        block = self._enter(Opcode.WHILE, initial)
        block.effects.add("loops")
        for k in flags:
            self.assume(block.params[k])
        again, carried = body(list(block.params))
        proved = [k for k in flags if _implies(again, self.known(carried[k]))]
        self._leave([again, *carried])
        self._facts = facts
        if proved != flags:
            return self.repeat(go, initial, body, proved)
        op = Op(Opcode.WHILE, [go, *initial], 0, [block])
        return self._finish_loop(op, initial, block.params, carried)

    def branch(
        self,
        predicate: Value,
        yes: Callable[[], Sequence[Value]],
        no: Callable[[], Sequence[Value]],
        rare: bool = False,
    ) -> list[Value]:
        predicate = self.known(predicate)
        if predicate.const is not None:
            return list(yes() if predicate.const else no())
        blocks = []
        for holds, body in ((True, yes), (False, no)):
            facts = dict(self._facts)
            blocks.append(self._enter(Opcode.IF, []))
            self.assume(predicate, holds)
            self._leave(body())
            self._facts = facts
        op = Op(Opcode.IF, [predicate], 0, blocks)
        op.role = "rare" if rare else None
        results = self._place(op, blocks[0].results)
        pairs = zip(blocks[0].results, blocks[1].results, results)
        return [a if a is b else result for a, b, result in pairs]

    def members(self, body: Callable[[Value], None]) -> None:
        block = self._enter(Opcode.MEMBERS, [self.const(0)])
        block.params[0].bounds = (0, bounds.limits(INDEX)[1])
        body(block.params[0])
        self._leave([])
        self.root.ops.append(Op(Opcode.MEMBERS, [], 0, [block]))

    def effect(self, code: Opcode, args: Sequence[Value], attr: int) -> None:
        """An operation that stays where it is, and is never removed."""
        block = self.stack[-1]
        block.effects.add("writes")
        self._may_fail |= code is Opcode.FAIL
        block.ops.append(Op(code, args, attr))
        block.refs |= _depths(args)

    def call(self, args: Sequence[Value], site: int, first: bool) -> Value:
        """The host's answer. Like an `effect`, a call stays where it is."""
        self.effect(Opcode.CALL, args, site)
        block = self.stack[-1]
        op, answer = block.ops[-1], Value(args[0].dtype, block, args[0].size)
        op.results, op.role, answer.op = [answer], "first" if first else None, op
        return answer

    def assume(self, predicate: Value, holds: bool = True) -> None:
        """Records what is true for the rest of the current `while` or `if` block."""
        self._facts[predicate] = holds
        op = predicate.op
        if op and op.code == (Opcode.AND if holds else Opcode.OR):
            for arg in op.args:
                self.assume(arg, holds)
        elif op and op.code is Opcode.XOR and op.args[1].const == 1:
            self.assume(op.args[0], not holds)

    # Placement

    def pure(
        self,
        code: Opcode,
        args: Sequence[Value],
        dtype: np.dtype,
        size: int | None = None,
        attr: int = 0,
        turn: Turn | None = None,
    ) -> Value:
        key = (code, dtype, attr, turn, *args)
        value = self._made.get(key)
        # A value from a block that has ended is out of scope here.
        if value is not None and value.block.open:
            return value
        # Out of a branch it would run for members that do not take it.
        block = self._home(_depths(args), (Opcode.IF,))
        op = Op(code, args, attr)
        op.turn = turn
        value = self._made[key] = Value(dtype, block, size)
        value.op = op
        op.results.append(value)
        block.ops.append(op)
        if size is None and dtype.kind != "f":
            value.counted = all(arg.counted for arg in args)
            value.bounds = bounds.infer(code, args, dtype)
        return value

    def known(self, predicate: Value) -> Value:
        holds = self._facts.get(predicate)
        return predicate if holds is None else self.const(holds, BOOL)

    def _home(self, refs: int, barriers: tuple[Opcode | None, ...]) -> Block:
        """The outermost block that sees `refs`, without leaving a barrier block."""
        depth, needed = len(self.stack) - 1, max(refs.bit_length() - 1, 0)
        while depth > needed and self.stack[depth].kind not in barriers:
            depth -= 1
        self.stack[depth].refs |= refs
        return self.stack[depth]

    def _enter(self, kind: Opcode, like: Sequence[Value]) -> Block:
        block = Block(kind, len(self.stack))
        block.params = [Value(v.dtype, block, v.size) for v in like]
        self.stack.append(block)
        return block

    def _leave(self, results: Sequence[Value]) -> None:
        block = self.stack.pop()
        block.results, block.open = list(results), False
        block.refs |= _depths(results)

    def _place(self, op: Op, like: Sequence[Value]) -> list[Value]:
        refs, effects = _depths(op.args), set()
        for inner in op.blocks:
            refs |= inner.refs & ((1 << inner.depth) - 1)
            effects |= inner.effects
        barriers: tuple[Opcode | None, ...] = (Opcode.IF,)
        # After an error a `while` ends early, so it must keep its place too.
        if "writes" in effects or ("loops" in effects and self._may_fail):
            barriers = (self.stack[-1].kind,)
        elif "loops" in effects:
            # It might never end, so it must not run where the program would skip it.
            barriers = (Opcode.IF, Opcode.WHILE)
        block = self._home(refs, barriers)
        block.effects |= effects
        block.ops.append(op)
        op.results = [Value(v.dtype, block, v.size) for v in like]
        for result in op.results:
            result.op = op
        return op.results

    def _finish_loop(
        self,
        op: Op,
        initial: Sequence[Value],
        params: Sequence[Value],
        carried: Sequence[Value],
    ) -> list[Value]:
        # A carry that never changes is its first value, which may be a constant.
        rows = zip(initial, params, carried, self._place(op, initial))
        return [
            first if following in (param, first) else result
            for first, param, following, result in rows
        ]
