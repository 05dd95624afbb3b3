"""Writes a program as text.

    %2: f32 = for[20] 0.0 with %3: i32, %4: f32
      %5: f32 = load %1, %3
      %6: f32 = add %4, %5
      yield %6

A value has its type where it first appears. A bare number is an `i32` or an `f32`, and
any other is written like `u8(3)`. An operation's `attr` stands in brackets.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from .nodes import BOOL, UNDEFINED, Block, Op, Program, Value
from .opcodes import Opcode

_WITH_ATTR = {
    *(Opcode.FOR, Opcode.SHARED, Opcode.READ, Opcode.WRITE, Opcode.FAIL, Opcode.CALL)
}


def _type(value: Value) -> str:
    dtype = value.dtype
    name = "bool" if dtype == BOOL else f"{dtype.kind}{8 * dtype.itemsize}"
    name += f"x{value.parts}" if value.parts else ""
    return name if value.size is None else f"{name}[{value.size}]"


def _constant(value: Value) -> str:
    if value.const is UNDEFINED:
        return f"{_type(value)}(undefined)"
    if value.dtype == BOOL:
        return "true" if value.const else "false"
    number = str(value.dtype.type(value.const))
    return number if _type(value) in ("i32", "f32") else f"{_type(value)}({number})"


def show(program: Program, names: Mapping[Value, str] | None = None) -> str:
    """Values are numbered in order, unless `names` has them."""
    given, seen = names or {}, dict[Value, str]()
    numbered: list[Value] = []

    def name(value: Value) -> str:
        is_table = isinstance(value.const, np.ndarray)
        if value in seen:
            return seen[value]
        if value.const is not None and not is_table:
            return _constant(value)
        seen[value] = (
            given.get(value) or f"{'table' if is_table else '%'}{len(numbered)}"
        )
        if value not in given:
            numbered.append(value)
        return f"{seen[value]}: {_type(value)}"

    def listed(values: Sequence[Value], form: str) -> str:
        return form.format(", ".join(map(name, values))) if values else ""

    def lines(block: Block, indent: str) -> Iterator[str]:
        for op in block.ops:
            head = listed(op.results, "{} = ") + _code(op) + listed(op.args, " {}")
            params = op.blocks[0].params if op.blocks else []
            yield indent + head + listed(params, " with {}")
            for position, inner in enumerate(op.blocks):
                if position and (inner.ops or inner.results):
                    yield f"{indent}else"
                yield from lines(inner, indent + "  ")
        if block.results:
            yield indent + listed(block.results, "yield {}")

    return "\n".join(lines(program.body, ""))


def _code(op: Op) -> str:
    notes = [str(op.attr)] if op.code in _WITH_ATTR or op.attr else []
    notes += [f"turn={'x'.join(map(str, op.turn))}"] if op.turn else []
    notes += [f"period={op.period}"] if op.period > 1 else []
    notes += [f"{operand}.{part}" for operand, part in op.picks]
    notes += [op.role] if op.role else []
    return f"{op.code}[{' '.join(notes)}]" if notes else str(op.code)
