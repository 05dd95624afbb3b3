"""Keeps a block's hardware vectors in step, so that each hides the others' latency.

Short of registers, LLVM finishes a long chain of operations for one vector before it
starts the next. An empty instruction that needs all of them at once prevents that.
"""

from ..ir import Block, Op, Opcode, Value
from ..llvm.text import Operand, Writer

_CYCLES = {
    Opcode.FMA: 4,
    Opcode.MUL: 3,
    Opcode.DIV: 11,
    Opcode.SQRT: 14,
    Opcode.BITCAST: 0,
}
# About the longest chain that a CPU overlaps with the next one by itself.
_LONGEST = 24
# After any other operation, a tie could hide a pattern that is one instruction.
_TIED = (Opcode.FMA, Opcode.MUL, Opcode.ADD, Opcode.SUB, Opcode.XOR)


def _cycles(op: Op) -> int:
    if op.results[0].dtype.kind == "f" and op.code in (Opcode.ADD, Opcode.SUB):
        return 3
    return _CYCLES.get(op.code, 1)


def meeting_points(block: Block) -> set[Value]:
    """The values that cut the block's chains of dependent operations short."""
    ops = [op for op in block.ops if op.results and not op.blocks]
    ahead: dict[Value, int] = {}
    for op in reversed(ops):
        length = ahead.get(op.results[0], 0) + _cycles(op)
        for arg in op.args:
            ahead[arg] = max(ahead.get(arg, 0), length)
    behind: dict[Value, int] = {}
    found = set()
    for op in ops:
        result = op.results[0]
        behind[result] = max((behind.get(a, 0) for a in op.args), default=0)
        behind[result] += _cycles(op)
        worth = behind[result] >= _LONGEST and ahead.get(result, 0) >= _LONGEST // 2
        if worth and op.code in _TIED and result.dtype.itemsize >= 4:
            found.add(result)
            behind[result] = 0
    return found


def tie(w: Writer, x: Operand, vector_bytes: int) -> Operand:
    """`x`, once all of its hardware vectors are in x86 registers."""
    lanes = vector_bytes // x.dtype.itemsize
    if not 1 < x.lanes // lanes <= 4:
        return x
    parts = [w.shuffle(x, None, range(k, k + lanes)) for k in range(0, x.lanes, lanes)]
    places = range(len(parts))
    all_types = "{" + ", ".join(part.type for part in parts) + "}"
    constraints = ",".join(["=x"] * len(parts) + [str(k) for k in places])
    listed = ", ".join(map(str, parts))
    tied = w.let(f'call {all_types} asm "", "{constraints}"({listed})')
    texts = [w.let(f"extractvalue {all_types} {tied}, {k}") for k in places]
    return w.concatenate([parts[0]._replace(text=text) for text in texts])
