"""The nodes that `portable.nans` adds."""

from functools import partial, reduce

import numpy as np

from ...graph.nodes import Node
from ...ir import Builder, Element, Opcode, Value, parts_of
from ..arrays import element_of
from .elementwise import on_elements


@on_elements("settle_nan", on=None)
def _settle(b: Builder, node: Node, x: Element, *unless: Value) -> Element:
    def settled(part: Value) -> Value:
        tests = [b.op(Opcode.NE, part, part), *map(b.invert, unless)]
        due = reduce(partial(b.op, Opcode.AND), tests)
        return b.select(due, b.const(np.nan, part.dtype), part)

    return element_of(list(map(settled, parts_of(x))))


@on_elements("is_odd_nan", on=None)
def _is_odd(b: Builder, node: Node, x: Element) -> Value:
    def is_odd(part: Value) -> Value:
        bits = np.dtype(f"i{part.dtype.itemsize}")
        usual = np.array(np.nan, part.dtype).view(bits).item()
        other = b.op(Opcode.NE, b.bitcast(part, bits), usual)
        return b.op(Opcode.AND, b.op(Opcode.NE, part, part), other)

    return reduce(partial(b.op, Opcode.OR), map(is_odd, parts_of(x)))
