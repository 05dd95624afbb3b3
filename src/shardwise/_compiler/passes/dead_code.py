"""Removes operations, carries and branch results that nothing needs."""

from collections.abc import Sequence
from itertools import compress

from ..ir import LOOPS, Block, Op, Opcode, Program, Value, carries

_EFFECTS = (Opcode.WRITE, Opcode.FAIL)
# A loop can be needed while some of its carries are not, so both are tracked.
_Item = Value | Op | None


def _collect(
    block: Block,
    needs: dict[_Item, Sequence[_Item]],
    roots: list[_Item],
    parent: Op | None,
) -> None:
    for op in block.ops:
        if not op.blocks:
            if op.code in _EFFECTS:
                roots += [op, *op.args, parent]
            else:
                needs[op.results[0]] = op.args
            continue
        needs[op] = [parent]
        if op.code is Opcode.IF:
            needs[op] = [parent, *op.args]
            for k, result in enumerate(op.results):
                needs[result] = [op, *(inner.results[k] for inner in op.blocks)]
        elif op.code is not Opcode.MEMBERS:
            if op.code is Opcode.WHILE:
                needs[op] = [parent, op.args[0], op.blocks[0].results[0]]
            for first, param, following, result in carries(op):
                needs[param], needs[result] = [first, following], [op, param]
        for inner in op.blocks:
            _collect(inner, needs, roots, op)


def _sweep(block: Block, live: set[_Item]) -> None:
    block.ops = [
        op for op in block.ops if op in live or not live.isdisjoint(op.results)
    ]
    for op in block.ops:
        if op.code is Opcode.IF:
            kept = [result in live for result in op.results]
            op.results = list(compress(op.results, kept))
            for inner in op.blocks:
                inner.results = list(compress(inner.results, kept))
        elif op.code in LOOPS:
            (body,), kept = op.blocks, [row.param in live for row in carries(op)]
            # Carries come last in each list, after an index or a `go`.
            for values in (op.args, op.results, body.params, body.results):
                values[:] = compress(values, [True] * (len(values) - len(kept)) + kept)
        for inner in op.blocks:
            _sweep(inner, live)


def remove_dead_code(program: Program) -> None:
    needs: dict[_Item, Sequence[_Item]] = {}
    pending: list[_Item] = [program.members]
    _collect(program.body, needs, pending, None)
    seen = set()
    while pending:
        item = pending.pop()
        if item not in seen:
            seen.add(item)
            pending += needs.get(item, ())
    _sweep(program.body, seen)
