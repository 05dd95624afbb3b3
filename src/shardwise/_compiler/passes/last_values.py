"""Computes only in a loop's last trip what only its last trip hands on.

A leapfrog integrator finds the log density at every step, beside its gradient, but the
next step reads only the gradient.
"""

from ..analysis.cost import cost
from ..ir import LOOPS, Op, Opcode, Program, Value, nested, walk
from ..ir.editing import append, branch, literal, operands

_LEAST_SAVING = 50  # in instructions; less is not worth a branch


def _needed(ops: list[Op], results: list[Value]) -> set[Op]:
    """Those of `ops` that have an effect, or that `results` depend on."""
    wanted, found = set(results), set()
    for op in reversed(ops):
        effect = any(inner.code is Opcode.FAIL for inner in nested([op]))
        if effect or not wanted.isdisjoint(op.results):
            found.add(op)
            wanted.update(operands([op]))
    return found


def _defer(loop: Op) -> None:
    (body,) = loop.blocks
    read = {*operands(body.ops), *body.results}
    unread = {
        k: param
        for k, param in enumerate(body.params[1:])
        if param.size is None and param not in read
    }
    if not unread:
        return
    always = _needed(
        body.ops, [v for k, v in enumerate(body.results) if k not in unread]
    )
    last = [op for op in body.ops if op not in always]
    # Reading an array after its update would cost a copy of it.
    updates = (op for op in nested(always) if op.code in (Opcode.STORE, *LOOPS))
    updated = {arg for op in updates for arg in op.args if arg.size}
    if cost(last) < _LEAST_SAVING or not updated.isdisjoint(operands(last)):
        return
    body.ops = [op for op in body.ops if op in always]
    index = body.params[0]
    is_last = append(body, Opcode.EQ, index, literal(body, loop.attr - 1, index.dtype))
    values = [body.results[k] for k in unread]
    deferred = branch(body, is_last, last, values, [*unread.values()])
    for k, value in zip(unread, deferred):
        body.results[k] = value


def defer_last_values(program: Program) -> None:
    for op in reversed(list(walk(program.body))):
        if op.code is Opcode.FOR:
            _defer(op)
