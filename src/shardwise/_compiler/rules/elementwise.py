"""Arithmetic, logic and comparisons, with XLA's results at every edge."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from ..graph.nodes import Graph, Node, graphs_in
from ..ir import BOOL, Builder, Element, Opcode, Value, parts_of
from ..lower.arrays import (
    SMALL,
    Array,
    Scalars,
    element_of,
    is_unrolled,
    part_dtypes,
    remember,
)
from ..lower.context import Context, rule
from ..lower.indices import Index
from ..lower.loops import in_memory
from ..parameters import accepts, among


def mapped(
    cx: Context, node: Node, function: Callable[..., Element], *operands: Array
) -> Array:
    """`function` of the operands' elements, which are broadcast as in `lax`."""
    (out,) = node.outs
    if not out.shape:
        return Scalars(cx.b, (), out.dtype, [function(*[x.get(()) for x in operands])])

    def compute(index: Index) -> Element:
        return function(*[x.broadcast_get(index) for x in operands])

    return cx.computed(out, compute, *operands)


def _on_elements(
    function: Callable[..., Element],
    cx: Context,
    node: Node,
    *operands: Array,
    **params: object,
) -> Array:
    return mapped(cx, node, partial(function, cx.b, node, **params), *operands)


# Registers `function(builder, node, *elements, **params)`.
elementwise = partial(rule, adapter=_on_elements, access="map")


@rule("scalar", access="map")
def _scalar(cx: Context, node: Node, *operands: Array, function: Graph) -> list[Array]:
    def compute(index: Index) -> list[Element]:
        return cx.apply(function, [x.broadcast_get(index) for x in operands])

    return spread(cx, node, compute, *operands)


def spread(
    cx: Context, node: Node, compute: Callable[[Index], list[Element]], *operands: Array
) -> list[Array]:
    """A node's results, from a function that gives an element, or word, of each."""
    shared = remember(cx.b, compute)
    if len(node.outs) == 1:
        array = cx.computed(node.outs[0], lambda i: element_of(shared(i)), *operands)
        length = sum(len(graph.nodes) for graph in graphs_in(node.params["function"]))
        if array.size <= SMALL and not is_unrolled(array.size, length):
            array = in_memory(
                array
            )  # A long function gets a loop even when it is small.
        return [array]
    return [
        cx.computed(out, lambda index, k=k: shared(index)[k], *operands)
        for k, out in enumerate(node.outs)
    ]


_ON_BOOLS = {
    Opcode.ADD: Opcode.OR,
    Opcode.MUL: Opcode.AND,
    Opcode.MAX: Opcode.OR,
    Opcode.MIN: Opcode.AND,
}


def binary(b: Builder, code: Opcode, x: Value, y: Value) -> Value:
    return b.op(_ON_BOOLS.get(code, code) if x.dtype == BOOL else code, x, y)


@elementwise("max", "min", "and", "or", "xor")
def _binary(b: Builder, node: Node, x: Value, y: Value) -> Value:
    return binary(b, Opcode[node.name.upper()], x, y)


@elementwise("mul")
@accepts("out_dtype")
def _mul(b: Builder, node: Node, x: Value, y: Value) -> Value:
    (dtype,) = part_dtypes(node.outs[0].dtype)
    return binary(b, Opcode.MUL, b.convert(x, dtype), b.convert(y, dtype))


def _constants(node: Node, *operands: Value) -> list[Any]:
    """Each operand's number if a rule may round differently for it, or else None."""
    return [None if node.exact else x.const for x in operands]


@elementwise("add", "add_any")
def _add(b: Builder, node: Node, x: Value, y: Value) -> Value:
    # XLA drops a constant zero too, although adding it would turn -0.0 into 0.0.
    numbers = _constants(node, x, y)
    if 0 in numbers and None in numbers:
        return x if numbers[1] == 0 else y
    return binary(b, Opcode.ADD, x, y)


@elementwise("sub")
def _sub(b: Builder, node: Node, x: Value, y: Value) -> Value:
    return x if _constants(node, x, y)[1] == 0 else b.op(Opcode.SUB, x, y)


@elementwise("fma", "fmuladd")
def _fma(b: Builder, node: Node, x: Value, y: Value, z: Value) -> Value:
    return b.op(Opcode.FMA, x, y, z)


@elementwise("multiply_add")
def _multiply_add(b: Builder, node: Node, *terms: Value, negated: int | None) -> Value:
    x, y, z = (
        b.op(Opcode.NEG, term) if k == negated else term for k, term in enumerate(terms)
    )
    if _constants(node, x, y, z)[2] == 0:
        return b.op(Opcode.MUL, x, y)
    if 1 in (x.const, y.const):
        return b.op(Opcode.ADD, b.op(Opcode.MUL, x, y), z)
    return b.op(Opcode.FMA, x, y, z)


@elementwise("div")
def _div(b: Builder, node: Node, x: Value, y: Value) -> Value:
    dividend, divisor = _constants(node, x, y)
    if y.dtype.kind == "f" and divisor and dividend is None:
        # As XLA does. Division is several times slower.
        tiny = float(np.finfo(y.dtype).tiny)
        if tiny <= abs(divisor) <= 1 / tiny:
            return b.op(Opcode.MUL, x, y.dtype.type(1) / y.dtype.type(divisor))
    return b.op(Opcode.DIV, x, y)


@elementwise("rem")
def _rem(b: Builder, node: Node, x: Value, y: Value) -> Value:
    if x.dtype.kind != "f":
        return b.op(Opcode.REM, x, y)
    info, size, modulus = np.finfo(x.dtype), b.op(Opcode.ABS, x), b.op(Opcode.ABS, y)
    whole = b.op(Opcode.FLOOR, b.op(Opcode.DIV, size, modulus))
    # This is exact, and `whole` at most one too large, within the limits below.
    rest = b.op(Opcode.FMA, b.op(Opcode.NEG, whole), modulus, size)
    rest = b.select(b.op(Opcode.LT, rest, 0), b.op(Opcode.ADD, rest, modulus), rest)
    quick = b.op(Opcode.LT, whole, 1 / info.eps)
    quick = b.op(Opcode.AND, quick, b.op(Opcode.LT, info.tiny / info.eps, modulus))
    quick = b.op(Opcode.AND, quick, b.op(Opcode.LT, modulus, np.inf))
    # The C library's function takes one lane at a time.
    exact = b.select(b.op(Opcode.LT, size, modulus), x, b.op(Opcode.COPYSIGN, rest, x))
    return b.branch(quick, lambda: [exact], lambda: [b.op(Opcode.REM, x, y)])[0]


@elementwise("sqrt")
@accepts("accuracy")  # It is correctly rounded, which meets any demand.
def _sqrt(b: Builder, node: Node, x: Value) -> Value:
    return b.op(Opcode.SQRT, x)


@elementwise("neg", "floor", "ceil", "clz", "population_count")
def _unary(b: Builder, node: Node, x: Value) -> Value:
    return b.op(Opcode[node.name.upper()], x)


@elementwise("abs")
def _abs(b: Builder, node: Node, x: Value) -> Value:
    return x if x.dtype.kind in "ub" else b.op(Opcode.ABS, x)


@elementwise("not")
def _not(b: Builder, node: Node, x: Value) -> Value:
    return b.invert(x)


@elementwise("round")
@accepts(rounding_method=among("AWAY_FROM_ZERO", "TO_NEAREST_EVEN"))
def _round(
    b: Builder, node: Node, x: Value, *, rounding_method: lax.RoundingMethod
) -> Value:
    even = rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
    return b.op(Opcode.ROUND_EVEN if even else Opcode.ROUND, x)


@elementwise("sign")
def _sign(b: Builder, node: Node, x: Value) -> Value:
    if x.dtype.kind == "f":
        nonzero = b.convert(b.op(Opcode.NE, x, 0), x.dtype)
        return b.select(b.op(Opcode.NE, x, x), x, b.op(Opcode.COPYSIGN, nonzero, x))
    at_most_one = b.op(Opcode.MIN, x, 1)
    return at_most_one if x.dtype.kind == "u" else b.op(Opcode.MAX, at_most_one, -1)


@elementwise("square")
def _square(b: Builder, node: Node, x: Value) -> Value:
    return binary(b, Opcode.MUL, x, x)


@elementwise("integer_pow")
def _integer_pow(b: Builder, node: Node, x: Value, *, y: int) -> Value:
    result = b.const(1, x.dtype)
    for bit in reversed(f"{abs(y):b}"):
        result = binary(b, Opcode.MUL, result, x) if bit == "1" else result
        x = binary(b, Opcode.MUL, x, x)
    return b.op(Opcode.DIV, 1, result) if y < 0 else result


@elementwise("is_finite")
def _is_finite(b: Builder, node: Node, x: Value) -> Value:
    return b.op(Opcode.LT, b.op(Opcode.ABS, x), np.inf)


@elementwise("clamp")
def _clamp(b: Builder, node: Node, low: Value, x: Value, high: Value) -> Value:
    return binary(b, Opcode.MIN, binary(b, Opcode.MAX, low, x), high)


def _unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


@elementwise("shift_left", "shift_right_logical", "shift_right_arithmetic")
def _shift(b: Builder, node: Node, x: Value, count: Value) -> Value:
    # In LLVM a shift by the width or more is undefined. In XLA it shifts all bits out.
    last, unsigned = 8 * x.dtype.itemsize - 1, b.convert(count, _unsigned(x.dtype))
    limited = b.convert(b.op(Opcode.MIN, unsigned, last), x.dtype)
    if node.name == "shift_right_arithmetic":
        return b.op(Opcode.ASHR, x, limited)
    shifted = b.op(Opcode.SHL if node.name == "shift_left" else Opcode.LSHR, x, limited)
    return b.select(b.op(Opcode.LE, unsigned, last), shifted, b.const(0, x.dtype))


@elementwise("mulhi")
def _mulhi(b: Builder, node: Node, x: Value, y: Value) -> Value:
    return b.op(Opcode.MULHI, x, y)


def compare(b: Builder, name: str, x: Value, y: Value) -> Value:
    if name in ("gt", "ge"):
        name, x, y = name.replace("g", "l"), y, x
    if x.dtype != BOOL:
        return b.op(Opcode[name.upper()], x, y)
    if name in ("lt", "le"):
        return b.op(Opcode.AND if name == "lt" else Opcode.OR, b.invert(x), y)
    return b.op(Opcode.XOR, x, y) if name == "ne" else b.invert(b.op(Opcode.XOR, x, y))


@elementwise("lt", "le", "gt", "ge")
def _order(b: Builder, node: Node, x: Value, y: Value) -> Value:
    return compare(b, node.name, x, y)


@elementwise("eq", "ne", any_dtype=True)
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


@elementwise("eq_to", "lt_to", "le_to")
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
        if not node.exact:
            cases = tuple(_unlike_a_maximum(b, which, x) for x in cases)
        return b.select(which, cases[-1], cases[0])
    result = cases[-1]
    for k in reversed(range(len(cases) - 1)):
        result = b.select(b.op(Opcode.LE, which, k), cases[k], result)
    return result


@rule("select_n", "select_if_vmap", access="map", any_dtype=True)
def _select(cx: Context, node: Node, which: Array, *cases: Array) -> Array:
    if node.name == "select_if_vmap":
        cases = cases[::-1]
    if which.dtype == BOOL and which.only is not None:
        # A known predicate passes a whole array on, so it is not copied.
        choice = cx.b.known(which.only).const
        if choice is not None:
            return cases[-choice]
    return mapped(cx, node, partial(_choose, cx.b, node), which, *cases)
