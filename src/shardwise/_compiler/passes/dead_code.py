"""Removes operations, carries and branch results that nothing needs."""

from itertools import compress

from ..ir import Block, Op, Opcode, Program, Value, carries

_EFFECTS = (Opcode.WRITE, Opcode.FAIL)


def _collect(
    block: Block, needs: dict[Value | Op, list], roots: list, parent: Op | None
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
            needs[op] += op.args
            for k, result in enumerate(op.results):
                needs[result] = [op, *(inner.results[k] for inner in op.blocks)]
        elif op.code is not Opcode.MEMBERS:
            if op.code is Opcode.WHILE:
                needs[op] += [op.args[0], op.blocks[0].results[0]]
            for first, param, following, result in carries(op):
                needs[param], needs[result] = [first, following], [op, param]
        for inner in op.blocks:
            _collect(inner, needs, roots, op)


def _sweep(block: Block, live: set) -> None:
    block.ops = [
        op for op in block.ops if op in live or not live.isdisjoint(op.results)
    ]
    for op in block.ops:
        if op.code is Opcode.IF:
            kept = [result in live for result in op.results]
            op.results = list(compress(op.results, kept))
            for inner in op.blocks:
                inner.results = list(compress(inner.results, kept))
        elif op.code in (Opcode.FOR, Opcode.WHILE):
            (body,), kept = op.blocks, [row[1] in live for row in carries(op)]
            for values in (op.args, op.results, body.params, body.results):
                values[:] = compress(values, [True] * (len(values) - len(kept)) + kept)
        for inner in op.blocks:
            _sweep(inner, live)


def remove_dead_code(program: Program) -> None:
    needs: dict[Value | Op, list] = {}
    pending: list = [program.body.ops[-1]]
    _collect(program.body, needs, pending, None)
    seen = set()
    while pending:
        item = pending.pop()
        if item not in seen:
            seen.add(item)
            pending += needs.get(item, ())
    _sweep(program.body, seen)
