"""Gives a lane the next member as soon as it has finished its last.

A member of the form `before; while go: step; after` becomes a worker that stays in its
lane, and the loop pauses whenever enough lanes are idle to be worth refilling:

    while any member is left or in progress:
        if not go: member = next_member(); before
        while go, and few lanes are idle: step
        if member is real and not go: after

That is still a program for one lane, so masks and buffers are found as for any other.
"""

from ..analysis.cost import cost
from ..ir import BOOL, INDEX, UNDEFINED, Block, Op, Opcode, Program, Value, nested
from ..ir.editing import (
    append,
    branch,
    define,
    literal,
    operands,
    substitute,
    values_like,
)

_LEAST_STEP = 100  # A shorter step is not worth the bookkeeping.
_MOST_AROUND = 6  # The code around the loop may cost as much as this many steps.


def refillable(program: Program) -> Op | None:
    """The `while` that is nearly all of a member's work, if there is one."""
    ops = program.member.ops
    loops = [op for op in ops if op.code is Opcode.WHILE and not op.attr]
    loop = max(loops, key=lambda op: cost([op]), default=None)
    if loop is None or any(op.code is Opcode.WRITE for op in ops[: ops.index(loop)]):
        return None
    step, around = cost(loop.blocks[0].ops), cost(op for op in ops if op is not loop)
    return loop if step >= _LEAST_STEP and around <= _MOST_AROUND * step else None


def blank(value: Value, block: Block) -> Value:
    """What a lane holds before its first member. Bounds must hold even then."""
    if value.size is None:
        return literal(block, value.bounds[0] if value.bounds else 0, value.dtype)
    blank = Value(value.dtype, block, value.size)
    blank.const = UNDEFINED
    return blank


def refill_lanes(program: Program) -> None:
    loop = refillable(program) if program.mode == "refill" else None
    if loop is None:
        return
    members = program.members
    (old,), (step,) = members.blocks, loop.blocks
    at, member = old.ops.index(loop), old.params[0]
    before, after = old.ops[:at], old.ops[at + 1 :]
    made = {member, *(result for op in before for result in op.results)}
    uses = [*operands(step.ops), *step.results, *operands(after)]
    start = Block(Opcode.IF, old.depth + 2)
    given = append(start, Opcode.NEXT_MEMBER, dtype=INDEX)
    real = append(start, Opcode.LE, literal(start, 0, INDEX), given)
    # A lane given none starts a copy of member 0, as stale values could loop for ever.
    start.ops.append(define(member, Opcode.MAX, given, literal(start, 0, INDEX)))
    if any(op.code is Opcode.CALL for op in nested(before)):  # The copy makes no call.
        spare = append(start, Opcode.XOR, real, literal(start, True, BOOL))
        start.ops.append(Op(Opcode.FAIL, [spare, given]))
    start.ops += before
    kept = list(dict.fromkeys([real, member, *(v for v in uses if v in made)]))

    # A lane's state is `go`, the loop's carries, and what else is needed from `before`.
    worker, body = Block(Opcode.LANES, old.depth), Block(Opcode.WHILE, old.depth + 1)
    started = [*loop.args, *kept]
    body.params = values_like([loop.args[0], *loop.results, *kept], body)
    go, true = body.params[0], literal(body, True, BOOL)
    go.bounds = None

    started[0] = append(start, Opcode.AND, real, started[0])
    state = branch(
        body, append(body, Opcode.XOR, go, true), start.ops, started, body.params
    )

    count = len(loop.args)
    substitute([loop, *after], dict(zip(kept, state[count:])))
    # One more carry hands out each lane's `go`, to tell paused from finished.
    paused = Value(BOOL, body)
    loop.args, loop.role = [*state[:count], state[0]], "pauses"
    step.params.append(Value(BOOL, step))
    step.results.append(step.results[0])
    finished = list(loop.results)
    loop.results.append(paused)
    body.ops.append(loop)

    go = append(body, Opcode.AND, paused, append(body, Opcode.HEALTHY, dtype=BOOL))
    real, member = state[count : count + 2]
    done = append(body, Opcode.AND, real, append(body, Opcode.XOR, go, true))
    branch(body, done, [*after, Op(Opcode.RETIRE, [member])], [], [])
    body.results = [append(body, Opcode.BUSY, go), go, *finished, *state[count:]]

    outer = Op(
        Opcode.WHILE, [true, *(blank(p, worker) for p in body.params)], 0, [body]
    )
    outer.results, outer.role = values_like(body.params, worker), "feeds"
    worker.ops.append(outer)
    members.code, members.blocks = Opcode.LANES, [worker]
