"""Merges loops of equal length, so that what one stores the next need not load.

Lowering already fuses an array into its only reader. This catches arrays with several
readers, such as the logits that both a likelihood and its gradient use.
"""

from ..ir import Block, Op, Opcode, Program, Value, carries, nested
from ..ir.editing import affine, operands, substitute

# Beyond these a merged loop would spill more registers than it saves loads.
_MAX_OPS = 400
_MAX_SCALAR_CARRIES = 12
# Between loops of so few trips an array stays in the cache, and costs next to nothing.
_CACHED = 512
_SHORT_CHAIN, _LONG_CHAIN = 5, 12  # in operations
_MAX_DISTANCE = 300  # keeps the search linear in the length of the program

Written = dict[tuple[int, int], Value]  # by the (a, b) of its index, a * trip + b


def _written(loop: Op, param: Value, array: Value) -> Written | None:
    """What one trip stores in a carried array, if no other trip writes there too."""
    index, found = loop.blocks[0].params[0], {}
    while array is not param:
        if not (array.op and array.op.code is Opcode.STORE):
            return None
        array, position, value = array.op.args
        if not (place := affine(position, index)):
            return None
        # The walk goes backwards, so the first store found is the one that stays.
        found.setdefault(place, value)
    steps, offsets = {a for a, _ in found}, [b for _, b in found]
    return (
        found if len(steps) == 1 and max(offsets) - min(offsets) < abs(*steps) else None
    )


def _forwarded(first: Op, second: Op) -> dict[Value, Value] | None:
    """What `second` loads from `first`, if it needs only the same trip's stores."""
    made = {result: (param, after) for _, param, after, result in carries(first)}
    index, found = second.blocks[0].params[0], {}
    for op in nested([second]):
        if any(value in made for block in op.blocks for value in block.results):
            return None
        if made.keys().isdisjoint(op.args):
            continue
        if op.code is not Opcode.LOAD or op.args[1] in made:
            return None
        written = _written(first, *made[op.args[0]]) or {}
        if (place := affine(op.args[1], index)) not in written:
            return None
        found[op.results[0]] = written[place]
    return found


def _is_ordered(ops: list[Op]) -> bool:
    """Errors and calls must keep their order, and an error might end a `while`."""
    return any(op.code in (Opcode.FAIL, Opcode.CALL, Opcode.WHILE) for op in ops)


def _depth(loop: Op) -> int:
    """The longest chain of float operations in one trip."""
    depths: dict[Value, int] = {}
    for op in loop.blocks[0].ops:
        sources = [*op.args, *(x for block in op.blocks for x in block.results)]
        before = max((depths.get(x, 0) for x in sources), default=0)
        depths.update((x, before + (x.dtype.kind == "f")) for x in op.results)
    return max(depths.values(), default=0)


def _overlap_better_apart(first: Op, second: Op) -> bool:
    """A CPU overlaps trips only while their chains fit its scheduler."""
    shorter, longer = sorted(map(_depth, (first, second)))
    return first.attr <= _CACHED and shorter >= _SHORT_CHAIN and longer >= _LONG_CHAIN


def _worthwhile(first: Op, second: Op, keep_parallel: bool) -> bool:
    pair = (first, second)
    # Merged with a sequential loop, the other's trips could not be lanes.
    if keep_parallel and (first.period > 1) != (second.period > 1):
        return False
    # It would also have fewer vectors in flight, which an inner loop needs most.
    wider = max(pair, key=lambda loop: loop.period)
    nests = any(op.code is Opcode.FOR for op in wider.blocks[0].ops)
    if keep_parallel and nests and first.period != second.period:
        return False
    if _overlap_better_apart(first, second):
        return False
    scalars = sum(result.size is None for op in pair for result in op.results)
    inside = nested(pair)
    small = scalars <= _MAX_SCALAR_CARRIES and len(inside) <= _MAX_OPS
    return small and not _is_ordered(inside)


def _merge(first: Op, second: Op, forwarded: dict[Value, Value]) -> None:
    (body,), (other,) = first.blocks, second.blocks
    substitute([second], forwarded | {other.params[0]: body.params[0]})
    for block in (block for op in nested([second]) for block in op.blocks):
        block.ops = [op for op in block.ops if forwarded.keys().isdisjoint(op.results)]
    first.args += second.args
    first.results += second.results
    first.period = min(first.period, second.period)
    body.params += other.params[1:]
    body.results += other.results
    body.ops += other.ops
    for result in second.results:
        result.op = first


def _fuse_earlier(block: Block, position: int, keep_parallel: bool) -> int | None:
    """Merges a loop into one of its producers. Returns where the merged loop stands."""
    second = block.ops[position]
    needed = set(operands([second]))
    for earlier in reversed(range(max(position - _MAX_DISTANCE, 0), position)):
        first = block.ops[earlier]
        if first.code is not Opcode.FOR or first.attr != second.attr:
            continue
        if needed.isdisjoint(first.results):
            continue
        forwarded = _forwarded(first, second)
        if not forwarded or not _worthwhile(first, second, keep_parallel):
            continue
        # What stands between them goes before the merged loop, or after if it must.
        tainted, before, after = set(first.results), [], []
        for op in block.ops[earlier + 1 : position]:
            depends = not tainted.isdisjoint(operands([op]))
            if depends or (after and _is_ordered(nested([op]))):
                after.append(op)
                tainted.update(op.results)
            else:
                before.append(op)
        # Reading an array during or after its update would cost a copy of it.
        updated = {arg for arg in second.args if arg.size and arg.const is None}
        in_place = updated.isdisjoint(operands([first, *after]))
        if in_place and needed.isdisjoint(tainted.difference(first.results)):
            _merge(first, second, forwarded)
            block.ops[earlier : position + 1] = [*before, first, *after]
            return earlier + len(before)
    return None


def _fuse(block: Block, keep_parallel: bool) -> None:
    for op in list(block.ops):
        for inner in op.blocks:
            _fuse(inner, keep_parallel)
        position = block.ops.index(op) if op.code is Opcode.FOR else None
        while position is not None:
            position = _fuse_earlier(block, position, keep_parallel)


def fuse_loops(program: Program) -> None:
    _fuse(program.body, program.mode == "within")
