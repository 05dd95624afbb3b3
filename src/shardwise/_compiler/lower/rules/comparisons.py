"""Comparisons, and the choices that they make."""

from functools import partial

import numpy as np

from ...graph.nodes import SELECTS, Node
from ...ir import BOOL, Builder, Element, Opcode, Value, parts_of
from ...registry import Numbers
from ..arrays import Array
from ..context import Context
from ..rule import Access, rule
from .elementwise import mapped, on_elements


def compare(b: Builder, name: str, x: Value, y: Value) -> Value:
    if name in ("gt", "ge"):
        name, x, y = name.replace("g", "l"), y, x
    if x.dtype != BOOL:
        return b.op(Opcode[name.upper()], x, y)
    if name in ("lt", "le"):
        return b.op(Opcode.AND if name == "lt" else Opcode.OR, b.invert(x), y)
    return b.op(Opcode.XOR, x, y) if name == "ne" else b.invert(b.op(Opcode.XOR, x, y))


@on_elements("lt", "le", "gt", "ge")
def _order(b: Builder, node: Node, x: Value, y: Value) -> Value:
    return compare(b, node.name, x, y)


@on_elements("eq", "ne", on=Numbers.ANY)
def _equality(b: Builder, node: Node, x: Element, y: Element) -> Value:
    result = b.const(node.name == "eq", BOOL)
    for left, right in zip(parts_of(x), parts_of(y)):
        same = compare(b, node.name, left, right)
        result = b.op(Opcode.AND if node.name == "eq" else Opcode.OR, same, result)
    return result


def _rank(b: Builder, x: Value) -> Value:
    """An integer that orders floats totally: -NaN, -inf, ..., -0.0, 0.0, ..., NaN."""
    if x.dtype.kind != "f":
        return x
    bits = b.bitcast(x, np.dtype(f"i{x.dtype.itemsize}"))
    sign = b.op(Opcode.ASHR, bits, 8 * x.dtype.itemsize - 1)
    return b.op(Opcode.XOR, bits, b.op(Opcode.LSHR, sign, 1))


@on_elements("eq_to", "lt_to", "le_to")
def _total_order(b: Builder, node: Node, x: Value, y: Value) -> Value:
    return compare(b, node.name[:2], _rank(b, x), _rank(b, y))


def _beneath(value: Value, code: Opcode) -> Value:
    return value.op.args[0] if value.op and value.op.code is code else value


def _unlike_a_maximum(b: Builder, which: Value, x: Element) -> Element:
    """Hides `x` from LLVM, if `which` is a comparison with it.

    At some widths LLVM would make a maximum of the two, and that flushes a subnormal.
    """
    test = _beneath(which, Opcode.XOR).op
    if test and test.code in (Opcode.LT, Opcode.LE) and isinstance(x, Value):
        compared = [_beneath(arg, Opcode.NEG) for arg in test.args]
        if (
            x.dtype.kind == "f"
            and x.const is None
            and _beneath(x, Opcode.NEG) in compared
        ):
            return b.opaque(x)
    return x


def _choose(b: Builder, node: Node, which: Value, *cases: Element) -> Element:
    if which.dtype == BOOL:
        # A math function's selects are meant to become minima and maxima.
        if not node.exact:
            cases = tuple(_unlike_a_maximum(b, which, x) for x in cases)
        return b.select(which, cases[-1], cases[0])
    result = cases[-1]
    for k in reversed(range(len(cases) - 1)):
        result = b.select(b.op(Opcode.LE, which, k), cases[k], result)
    return result


@rule(*SELECTS, access=Access.MAP, on=Numbers.ANY)
def _select(cx: Context, node: Node, which: Array, *cases: Array) -> Array:
    if node.name == "select_if_vmap":
        cases = cases[::-1]
    if which.dtype == BOOL and which.only is not None:
        # A known predicate passes a whole array on, so it is not copied.
        choice = cx.b.known(which.only).const
        if choice is not None:
            return cases[-choice]
    return mapped(cx, node, partial(_choose, cx.b, node), which, *cases)
