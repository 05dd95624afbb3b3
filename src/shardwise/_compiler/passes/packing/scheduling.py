"""Orders a block so that the parts of each pack stand together."""

from collections import defaultdict
from heapq import heappop, heappush

from ...ir import ACCESSES, Block, Op, Opcode, Value, nested
from ...ir.editing import operands
from .cells import Pack, address

_Address = tuple[Value | None, int] | None  # None is the whole buffer.
# Errors and calls keep their order, and one might end a `while`. The rest feed lanes.
_ORDERED = {
    *(Opcode.FAIL, Opcode.CALL, Opcode.WHILE, Opcode.MEMBERS, Opcode.LANES),
    *(Opcode.NEXT_MEMBER, Opcode.RETIRE, Opcode.HEALTHY, Opcode.BUSY),
}


def _is_ordered(op: Op) -> bool:
    return any(inner.code in _ORDERED for inner in nested([op]))


def _may_meet(one: _Address, other: _Address) -> bool:
    return not (one and other) or one[0] is not other[0] or one[1] == other[1]


def _predecessors(ops: list[Op]) -> list[set[int]]:
    """For each operation, the positions of those that must come before it."""
    maker: dict[Value, int] = {}
    touches: dict[Value, list[tuple[int, bool, _Address]]] = defaultdict(list)
    found, fixed = [], set[int]()
    for position, op in enumerate(ops):
        used = operands([op]) if op.blocks else op.args
        before = {maker[value] for value in used if value in maker}
        maker.update(dict.fromkeys(op.results, position))
        at = address(op.args[1]) if op.code in ACCESSES else None
        arrays = {value: False for value in used if value.size is not None}
        if arrays:
            for inner in (
                inner for inner in nested([op]) if inner.code is not Opcode.LOAD
            ):
                arrays.update({value: True for value in inner.args if value.size})
        for buffer, writes in arrays.items():
            earlier = touches[buffer]
            before.update(
                k
                for k, wrote, place in earlier
                if (writes or wrote) and _may_meet(at, place)
            )
            if writes and not at:
                earlier.clear()
            earlier.append((position, writes, at))
        if op.code in _ORDERED or (op.blocks and _is_ordered(op)):
            before, fixed = before | fixed, {position}
        found.append(before)
    return found


def schedule(block: Block, packs: dict[Op, Pack]) -> list[Op | Pack]:
    """Packs that would wait for each other are dissolved, and leave `packs`."""
    ops = block.ops
    if not any(op in packs for op in ops):
        return list(ops)
    predecessors = _predecessors(ops)
    waiting = [len(before) for before in predecessors]
    successors: list[list[int]] = [[] for _ in ops]
    for position, before in enumerate(predecessors):
        for earlier in before:
            successors[earlier].append(position)
    ready: list[int] = []

    def offer(position: int) -> None:
        if ops[position] not in packs:
            heappush(ready, position)
            return
        parts = [cell.position for cell in packs[ops[position]]]
        if not any(waiting[part] for part in parts):
            heappush(ready, max(parts))

    for position in range(len(ops)):
        if not waiting[position]:
            offer(position)
    order: list[Op | Pack] = []
    left = dict.fromkeys(range(len(ops)))
    while left:
        if not ready:
            for cell in packs[ops[next(iter(left))]]:
                del packs[cell.op]
                if not waiting[cell.position]:
                    offer(cell.position)
        position = heappop(ready)
        if position not in left:
            continue
        pack = packs.get(ops[position])
        order.append(pack or ops[position])
        for done in [cell.position for cell in pack] if pack else [position]:
            del left[done]
            for later in successors[done]:
                waiting[later] -= 1
                if not waiting[later]:
                    offer(later)
    return order
