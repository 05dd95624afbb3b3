"""The IR's scalar operations as LLVM instructions, on scalars and vectors alike.

No instruction has a fast-math flag, and none is undefined for any operand: idle lanes
keep computing on stale values.
"""

from collections.abc import Callable

import numpy as np

from ..ir import BOOL, Op, Opcode
from ..ir.bounds import limits
from .text import Operand, Writer, constant

_F64 = np.dtype(np.float64)


def _by_kind(x: Operand, *names: str) -> str:
    """One of the names for floats, signed and unsigned. The last serves the rest."""
    position = {"f": 0, "i": 1}.get(x.dtype.kind, 2)
    return names[min(position, len(names) - 1)]


def _instruction(*names: str) -> Callable[..., Operand]:
    return lambda w, x, y: w.binary(_by_kind(x, *names), x, y)


def _intrinsic(*names: str) -> Callable[..., Operand]:
    return lambda w, *xs: w.intrinsic(_by_kind(xs[0], *names), *xs)


def _comparison(*names: str) -> Callable[..., Operand]:
    return lambda w, x, y: w.compare(_by_kind(x, *names), x, y)


def _negate(w: Writer, x: Operand) -> Operand:
    if x.dtype.kind == "f":
        return w.negate(x)
    return w.binary("sub", x.like(0), x)


def _absolute(w: Writer, x: Operand) -> Operand:
    if x.dtype.kind == "f":
        return w.intrinsic("fabs", x)
    return w.intrinsic("abs", x, constant(False, BOOL))


def _quotient(w: Writer, x: Operand, y: Operand) -> Operand:
    """`x / y`, where that neither divides by zero nor overflows."""
    signed = x.dtype.kind == "i"
    if x.lanes and x.dtype.itemsize <= 4 and y.text.startswith("%"):
        # No CPU divides vectors of integers, and in float64 this is exact.
        wide = [w.cast("sitofp" if signed else "uitofp", v, _F64) for v in (x, y)]
        return w.cast(
            "fptosi" if signed else "fptoui", w.binary("fdiv", *wide), x.dtype
        )
    return w.binary("sdiv" if signed else "udiv", x, y)


def _divide(w: Writer, x: Operand, y: Operand, remainder: bool = False) -> Operand:
    if x.dtype.kind == "f":
        return w.binary("frem" if remainder else "fdiv", x, y)
    zero = None
    # The hardware traps on x / 0 and on the least integer / -1. XLA gives -1 and x.
    if y.text.startswith("%") or y in (y.like(0), y.like(-1)):
        zero = unsafe = w.compare("eq", y, 0)
        if x.dtype.kind == "i":
            least = w.compare("eq", x, limits(x.dtype)[0])
            unsafe = w.binary(
                "or", zero, w.binary("and", least, w.compare("eq", y, -1))
            )
        y = w.select(unsafe, y.like(1), y)
    result = _quotient(w, x, y)
    if remainder:
        result = w.binary("sub", x, w.binary("mul", result, y))
    return w.select(zero, x if remainder else x.like(-1), result) if zero else result


def _high_product(w: Writer, x: Operand, y: Operand) -> Operand:
    bits = 8 * x.dtype.itemsize
    wide = f"<{x.lanes} x i{2 * bits}>" if x.lanes else f"i{2 * bits}"
    shift = f"splat (i{2 * bits} {bits})" if x.lanes else bits
    a, b = (w.let(f"{_by_kind(x, '', 'sext', 'zext')} {v} to {wide}") for v in (x, y))
    high = w.let(f"lshr {wide} {w.let(f'mul {wide} {a}, {b}')}, {shift}")
    return x._replace(text=w.let(f"trunc {wide} {high} to {x.type}"))


OPERATIONS: dict[Opcode, Callable[..., Operand]] = {
    Opcode.ADD: _instruction("fadd", "add"),
    Opcode.SUB: _instruction("fsub", "sub"),
    Opcode.MUL: _instruction("fmul", "mul"),
    Opcode.DIV: _divide,
    Opcode.REM: lambda w, x, y: _divide(w, x, y, remainder=True),
    Opcode.MULHI: _high_product,
    Opcode.NEG: _negate,
    Opcode.ABS: _absolute,
    # `minimum` passes a NaN on and puts -0 below 0, which `minnum` does not.
    Opcode.MIN: _intrinsic("minimum", "smin", "umin"),
    Opcode.MAX: _intrinsic("maximum", "smax", "umax"),
    Opcode.EQ: _comparison("oeq", "eq"),
    Opcode.NE: _comparison("une", "ne"),
    Opcode.LT: _comparison("olt", "slt", "ult"),
    Opcode.LE: _comparison("ole", "sle", "ule"),
    Opcode.OPAQUE: _intrinsic("arithmetic.fence"),
    Opcode.ROUND_EVEN: _intrinsic("roundeven"),
    Opcode.POPULATION_COUNT: _intrinsic("ctpop"),
    Opcode.CLZ: lambda w, x: w.intrinsic("ctlz", x, constant(False, BOOL)),
    Opcode.AND: _instruction("and"),
    Opcode.OR: _instruction("or"),
    Opcode.XOR: _instruction("xor"),
    Opcode.SHL: _instruction("shl"),
    Opcode.LSHR: _instruction("lshr"),
    Opcode.ASHR: _instruction("ashr"),
    Opcode.FMA: _intrinsic("fma"),
    Opcode.SQRT: _intrinsic("sqrt"),
    Opcode.FLOOR: _intrinsic("floor"),
    Opcode.CEIL: _intrinsic("ceil"),
    Opcode.ROUND: _intrinsic("round"),
    Opcode.COPYSIGN: _intrinsic("copysign"),
}


def operation(w: Writer, op: Op, args: list[Operand]) -> Operand:
    bounds = op.args[0].bounds
    by_count = op.code in (Opcode.DIV, Opcode.REM) and (op.args[1].const or 0) > 0
    if by_count and bounds and bounds[0] >= 0:  # Without a sign it is shorter.
        return w.binary(f"u{op.code}", *args)
    if op.code is Opcode.MAX and op.args[0].dtype.kind == "f":
        for x, zero in (args, args[::-1]):
            if zero == zero.like(0.0):  # A ReLU needs no blend to pass a NaN on.
                return w.select(w.compare("ole", x, zero), zero, x)
    (result,), linear = op.results, op.code in (Opcode.ADD, Opcode.SUB, Opcode.MUL)
    is_index = result.counted and result.bounds and result.dtype.kind == "i"
    if linear and is_index and not args[0].lanes:
        # Told that it cannot wrap round, LLVM steps a pointer in its place.
        return w.binary(f"{op.code} nsw", *args)
    return OPERATIONS[op.code](w, *args)


def _saturate(w: Writer, x: Operand, dtype: np.dtype) -> Operand:
    # LLVM's own saturating conversions handle a vector one lane at a time.
    low, high = limits(dtype)
    result = w.cast("fptosi" if dtype.kind == "i" else "fptoui", x, dtype)
    # Out of range the cast is poison, which these selects never choose.
    result = w.select(w.compare("ole", x, low), result.like(low), result)
    result = w.select(w.compare("oge", x, high + 1), result.like(high), result)
    return w.select(w.compare("uno", x, x), result.like(0), result)


def convert(w: Writer, x: Operand, dtype: np.dtype) -> Operand:
    signed, grows = x.dtype.kind == "i", dtype.itemsize > x.dtype.itemsize
    if x.dtype == BOOL:
        return w.select(x, constant(1, dtype, x.lanes), constant(0, dtype, x.lanes))
    if x.dtype.kind == "f":
        if dtype.kind != "f":
            return _saturate(w, x, dtype)
        return w.cast("fpext" if grows else "fptrunc", x, dtype)
    if dtype.kind == "f":
        return w.cast("sitofp" if signed else "uitofp", x, dtype)
    if dtype.itemsize == x.dtype.itemsize:
        return x._replace(dtype=dtype)
    return w.cast(("sext" if signed else "zext") if grows else "trunc", x, dtype)
