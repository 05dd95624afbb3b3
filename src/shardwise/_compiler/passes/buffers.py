"""Gives each array a buffer, and updates it in place when its old value is dead.

Afterwards blocks pass only scalars, and arrays are buffers that `store`, `copy` and
`read` change. No operation defines a buffer, so `hold` marks the start of one that a
loop carries: it must live across the whole loop, not within one trip.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import compress

from ..ir import (
    ACCESSES,
    LOOPS,
    UNDEFINED,
    Block,
    Op,
    Opcode,
    Program,
    Value,
    carries,
    nested,
    walk,
)


def _arrays(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.size is not None]


def _overwrites_in_step(op: Op, old: Value, new: Value, names: "_Assigner") -> bool:
    """Whether a loop fills `new`, and reads `old` only where it then writes."""
    ops = nested([op])
    if any(inner.code is Opcode.FOR and inner.period < inner.attr for inner in ops):
        return False
    written: set[Value] = set()
    read: set[Value] = set()
    for inner in ops:
        buffers = [names.final(buffer) for buffer in _arrays(inner.args)]
        if inner.code is Opcode.WHILE:
            return False
        unwritten = inner.code in ACCESSES and inner.args[1] not in written
        if unwritten and inner.code is Opcode.LOAD and buffers == [old]:
            read.add(inner.args[1])
        elif unwritten and inner.code is Opcode.STORE and buffers == [new]:
            written.add(inner.args[1])
        elif old in buffers or (new in buffers and inner.code is not Opcode.HOLD):
            return False
    return len(written) == 1 and read <= written and op.attr == new.size


class _Assigner:
    def __init__(self) -> None:
        self.home: dict[Value, Value] = {}  # each array's buffer
        self.merged: dict[Value, Value] = {}  # buffers that turned out to be one
        self.needed: dict[Op, set[Value]] = {}
        self.wished: dict[Value, Value] = {}  # the buffer where an array will end up

    def final(self, buffer: Value) -> Value:
        while buffer in self.merged:
            buffer = self.merged[buffer]
        return buffer

    def buffer(self, array: Value) -> Value:
        return self.final(self.home.get(array, array))

    def uses(self, op: Op) -> set[Value]:
        return {*_arrays(op.args), *self.inner_uses(op)}

    def inner_uses(self, op: Op) -> set[Value]:
        if op not in self.needed:
            found = self.needed[op] = set()
            for block in op.blocks:
                found.update(_arrays(block.results), *map(self.uses, block.ops))
        return self.needed[op]

    def wish(self, block: Block) -> None:
        """Passes each array's destination back to the arrays that become it."""
        for op in reversed(block.ops):
            if op.code is Opcode.IF:
                sources = [side.results for side in op.blocks]
            else:
                sources = [op.args[op.code is Opcode.WHILE :]]
            if op.code in (Opcode.IF, Opcode.STORE, *LOOPS):
                for result, *arrays in zip(op.results, *sources):
                    for array in arrays if result in self.wished else ():
                        self.wished.setdefault(array, self.wished[result])

    def block(
        self, block: Block, owned: set[Value], free: Collection[Value] = ()
    ) -> None:
        """The block may overwrite the arrays `owned`, and the buffers `free`."""
        self.wish(block)
        last = {array: op for op in block.ops for array in self.uses(op)}
        for array in block.results:
            last.pop(array, None)
        ops, block.ops, owned = block.ops, [], set(owned)
        alive = {array for array in owned if array in last or array in block.results}
        for op in ops:
            dying = {a for a in self.uses(op) if a in owned and last.get(a) is op}
            alive -= dying
            made = _arrays(op.results)
            if op.code in LOOPS:
                # An array that the body also reads by its old name must survive.
                self.loop(block, op, dying - self.inner_uses(op), last)
            elif op.code is Opcode.IF:
                taken = {self.buffer(array) for array in (*alive, *dying)}
                unused = {*map(self.final, free), *map(self.buffer, owned)} - taken
                self.branch(block, op, dying, unused)
            elif op.code in (Opcode.MEMBERS, Opcode.LANES):
                # Every member needs the shared arrays, so none may overwrite them.
                self.block(op.blocks[0], set())
            elif op.code in (Opcode.STORE, Opcode.CALL):
                op.args[0] = self.home[op.results.pop()] = self.take(
                    block, op.args[0], dying
                )
            elif op.code is Opcode.READ:
                array = op.results.pop()
                self.home[array] = self.fresh(block, array)
                op.args.append(self.home[array])
            elif op.code is Opcode.TRANSPOSE:
                array = op.results.pop()
                self.home[array] = self.fresh(block, array)
                op.code = Opcode.COPY
                op.args = [self.home[array], self.buffer(op.args[0])]
            else:
                op.args = [self.buffer(a) if a.size else a for a in op.args]
            if op.code is not Opcode.SHARED:
                owned.update(made)
                alive.update(a for a in made if a in last or a in block.results)
            block.ops.append(op)

    def fresh(self, block: Block, like: Value) -> Value:
        return Value(like.dtype, block, like.size)

    def take(self, block: Block, array: Value, dying: set[Value]) -> Value:
        """A buffer that holds `array` and may be overwritten."""
        if array in dying:
            dying.remove(array)
            return self.buffer(array)
        buffer = self.fresh(block, array)
        if array.const is not UNDEFINED:
            block.ops.append(Op(Opcode.COPY, [buffer, self.buffer(array)]))
        return buffer

    def loop(
        self, block: Block, op: Op, dying: set[Value], last: dict[Value, Op]
    ) -> None:
        (body,), rows = op.blocks, [row for row in carries(op) if row.first.size]
        for first, param, following, result in rows:
            self.home[param] = self.home[result] = self.take(block, first, dying)
            self.wished.setdefault(following, self.home[param])
        block.ops += [Op(Opcode.HOLD, [self.home[row.param]]) for row in rows]
        if op.code is Opcode.WHILE:
            # Finished lanes may spoil these, so writes to them need no mask.
            unread = [r for *_, r in rows if r not in last and r not in block.results]
            op.unread = [self.home[result] for result in unread]
        self.block(body, {row.param for row in rows})
        self.deliver(body, [(self.home[param], after) for _, param, after, _ in rows])
        for values in (op.args, op.results, body.params, body.results):
            values[:] = [value for value in values if value.size is None]

    def branch(self, block: Block, op: Op, dying: set[Value], free: set[Value]) -> None:
        # A result takes over the buffer where it will end up, or else a dying one that
        # either side returns.
        spare = {self.buffer(array) for array in dying} | free
        for result in _arrays(op.results):
            if (target := self.final(self.wished.get(result, result))) in spare:
                self.home[result] = target
                spare.remove(target)
        for inner in op.blocks:
            self.block(inner, dying, free)
        scalar = [result.size is None for result in op.results]
        for k, result in enumerate(op.results):
            if result.size and result not in self.home:
                sources = [self.buffer(inner.results[k]) for inner in op.blocks]
                target = next((s for s in sources if s in spare), None)
                self.home[result] = target or self.fresh(block, result)
                spare.discard(self.home[result])
        for inner in op.blocks:
            pairs = zip(op.results, inner.results)
            self.deliver(inner, [(self.home[r], array) for r, array in pairs if r.size])
            inner.results = list(compress(inner.results, scalar))
        op.results = list(compress(op.results, scalar))

    def deliver(self, block: Block, results: list[tuple[Value, Value]]) -> None:
        """Ends a block with each array in its target buffer."""
        moves = {
            target: self.buffer(array)
            for target, array in results
            if array.const is not UNDEFINED and self.buffer(array) is not target
        }
        if moves:
            self.build_in_place(block, moves)
        # The moves happen at once, so a target is written only after it is read.
        while moves:
            sources = set(moves.values())
            target = next((t for t in moves if t not in sources), None)
            if target is None:  # The moves form a cycle, which a spare buffer breaks.
                saved = next(iter(moves))
                spare = self.fresh(block, saved)
                block.ops.append(Op(Opcode.COPY, [spare, saved]))
                moves = {t: spare if s is saved else s for t, s in moves.items()}
            else:
                block.ops.append(Op(Opcode.COPY, [target, moves.pop(target)]))

    def build_in_place(self, block: Block, moves: dict[Value, Value]) -> None:
        """Saves a move where the block can make its source in the target at once."""
        touches: dict[Value, list[int]] = defaultdict(list)
        for position, op in enumerate(block.ops):
            for inner in nested([op]):
                if inner.code is not Opcode.HOLD:
                    for buffer in _arrays(inner.args):
                        touches[self.final(buffer)].append(position)
        for target, source in list(moves.items()):
            source = moves[target]
            local = source.is_scratch and source.block is block and touches[source]
            if not local or target in moves.values():
                continue
            born, freed = touches[source][0], max(touches[target], default=-1)
            if freed < born or (
                freed == born
                and block.ops[born].code is Opcode.FOR
                and _overwrites_in_step(block.ops[born], target, source, self)
            ):
                self.merged[source] = target
                del moves[target]
                moves.update({t: target for t, s in moves.items() if s is source})


def assign_buffers(program: Program) -> None:
    assigner = _Assigner()
    assigner.block(program.body, set())
    for op in walk(program.body):
        op.args = [assigner.final(arg) for arg in op.args]
        if op.code is Opcode.WHILE:
            op.unread = {assigner.final(buffer) for buffer in op.unread}
    program.in_place = True
