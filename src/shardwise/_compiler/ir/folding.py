"""Constant folding and algebraic identities. None of them changes a result's bits."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from .bounds import bounds_of, limits
from .nodes import Value
from .opcodes import Opcode

Number = float | np.number | np.bool_


def _divide(a: int, b: int) -> int:
    """Towards zero, and -1 for a zero divisor, as in XLA."""
    return -1 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_COMMON: dict[Opcode, Callable[..., Any]] = {
    Opcode.ADD: operator.add,
    Opcode.SUB: operator.sub,
    Opcode.MUL: operator.mul,
    Opcode.NEG: operator.neg,
    Opcode.ABS: operator.abs,
    Opcode.EQ: operator.eq,
    Opcode.NE: operator.ne,
    Opcode.LT: operator.lt,
    Opcode.LE: operator.le,
}
_INTEGER = _COMMON | {
    Opcode.AND: operator.and_,
    Opcode.OR: operator.or_,
    Opcode.XOR: operator.xor,
    Opcode.MIN: min,
    Opcode.MAX: max,
    Opcode.DIV: _divide,
    Opcode.REM: lambda a, b: a if b == 0 else a - b * _divide(a, b),
    Opcode.SHL: operator.lshift,
    Opcode.CONVERT: lambda a: a,
}
# These take the width in bits first.
_BITWISE: dict[Opcode, Callable[..., int]] = {
    Opcode.LSHR: lambda bits, a, b: a % (1 << bits) >> b,
    Opcode.ASHR: lambda bits, a, b: wrap(a, np.dtype(f"int{bits}")) >> b,
    Opcode.MULHI: lambda bits, a, b: a * b >> bits,
    Opcode.CLZ: lambda bits, a: bits - (a % (1 << bits)).bit_length(),
    Opcode.POPULATION_COUNT: lambda bits, a: (a % (1 << bits)).bit_count(),
}


def _fused(a: np.floating, b: np.floating, c: np.floating) -> np.floating:
    """`a * b + c`, rounded once."""
    if not np.isfinite([a, b, c]).all():
        return a * b + c
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    if exact == 0:
        return a * b + c  # This has the zero's sign.
    if abs(exact) > sys.float_info.max:
        return type(a)(np.nan)  # Run time decides whether it overflows.
    double = np.float64(float(exact))
    # Rounded to odd, a double can be rounded again without error (Boldo and Melquiond).
    if a.itemsize == 4 and float(double) != exact and not double.view(np.int64) & 1:
        double = np.nextafter(double, np.inf if exact > float(double) else -np.inf)
    return type(a)(double)


def _extreme(choose: Callable[..., np.floating]) -> Callable[..., np.floating]:
    """`min` or `max`, with -0 below 0."""
    return lambda a, b: choose(a, b, key=lambda x: (x, math.copysign(1, x)))


# These change a sign bit and nothing else, whatever the operand.
SIGN_OPERATIONS: dict[Opcode, Callable[..., Any]] = {
    Opcode.NEG: operator.neg,
    Opcode.ABS: abs,
    Opcode.COPYSIGN: math.copysign,
}
_FLOAT = _COMMON | {
    Opcode.DIV: operator.truediv,
    Opcode.REM: np.fmod,
    Opcode.FMA: _fused,
    Opcode.SQRT: np.sqrt,
    Opcode.FLOOR: np.floor,
    Opcode.CEIL: np.ceil,
    Opcode.ROUND_EVEN: np.rint,
    Opcode.ROUND: lambda a: np.trunc(a) + np.copysign(abs(a - np.trunc(a)) >= 0.5, a),
    Opcode.MIN: _extreme(min),
    Opcode.MAX: _extreme(max),
}


def wrap(number: int, dtype: np.dtype) -> int:
    """An integer reduced to the range of `dtype`, as the hardware does."""
    if dtype.kind == "b":
        return int(number != 0)
    low, high = limits(dtype)
    return (number - low) % (high - low + 1) + low


def is_subnormal(value: Value) -> bool:
    return bool(value.const) and abs(value.const) < float(np.finfo(value.dtype).tiny)


def _on_floats(code: Opcode, args: Sequence[Value], dtype: np.dtype) -> Number | None:
    if code in SIGN_OPERATIONS:
        return SIGN_OPERATIONS[code](*(a.const for a in args))
    # Kernels flush subnormals and NumPy does not. A NaN's bits are the CPU's choice.
    numbers = [a.dtype.type(a.const) for a in args]
    if any(map(is_subnormal, args)):
        return None
    if dtype.kind == "b":
        return _FLOAT[code](*numbers)
    if any(map(math.isnan, numbers)):
        return None
    if dtype.kind != "f":
        low, high = limits(dtype)
        return min(max(args[0].const, low), high)
    with np.errstate(all="ignore"):
        result = dtype.type(
            numbers[0] if code is Opcode.CONVERT else _FLOAT[code](*numbers)
        )
    # Even the least normal number may be what a flushed one would have rounded to.
    return result if result == 0 or abs(result) > np.finfo(dtype).tiny else None


def evaluate(code: Opcode, args: Sequence[Value], dtype: np.dtype) -> Number | None:
    """The result of an operation on constants, or None to leave it to run time."""
    source = args[0].dtype
    if source.kind == "f":
        return _on_floats(code, args, dtype)
    if code in _BITWISE:
        return _BITWISE[code](8 * source.itemsize, *(a.const for a in args))
    if code is Opcode.CONVERT and dtype.kind == "f":
        return source.type(args[0].const).astype(dtype)
    return _INTEGER[code](*(a.const for a in args))


# An identity returns an operand, a number, or None when it does not apply. The builder
# puts the constant operand of a commutative operation second.
_Simpler = Value | int | None


def _all_ones(value: Value) -> bool:
    return value.const == wrap(-1, value.dtype)


def _and(a: Value, b: Value) -> _Simpler:
    return a if a is b or _all_ones(b) else b if b.const == 0 else None


def _or(a: Value, b: Value) -> _Simpler:
    return a if a is b or b.const == 0 else b if _all_ones(b) else None


def _xor(a: Value, b: Value) -> _Simpler:
    if b.const is not None and a.op and a.op.code is Opcode.XOR and a.op.args[1] is b:
        return a.op.args[0]
    return a if b.const == 0 else None


def _less(a: Value, b: Value, margin: int) -> int | None:
    """Whether `a < b + margin`, if the bounds decide it."""
    (a_low, a_high), (b_low, b_high) = bounds_of(a), bounds_of(b)
    return 1 if a_high < b_low + margin else 0 if a_low >= b_high + margin else None


def _equal(a: Value, b: Value) -> int | None:
    return 1 if a is b else 0 if _less(a, b, 0) or _less(b, a, 0) else None


def _unequal(a: Value, b: Value) -> _Simpler:
    equal = _equal(a, b)
    return None if equal is None else 1 - equal


def _remainder(a: Value, b: Value) -> _Simpler:
    return a if bounds_of(a)[0] >= 0 and _less(a, b, 0) else None


def _unless_zero(a: Value, b: Value) -> _Simpler:
    return a if b.const == 0 else None


def _unless_one(a: Value, b: Value) -> _Simpler:
    return a if b.const == 1 else None


INTEGER_IDENTITIES: dict[Opcode, Callable[..., _Simpler]] = {
    Opcode.ADD: _unless_zero,
    Opcode.SUB: _unless_zero,
    Opcode.SHL: _unless_zero,
    Opcode.LSHR: _unless_zero,
    Opcode.ASHR: _unless_zero,
    Opcode.MUL: lambda a, b: b if b.const == 0 else _unless_one(a, b),
    Opcode.DIV: _unless_one,
    Opcode.REM: _remainder,
    Opcode.AND: _and,
    Opcode.OR: _or,
    Opcode.XOR: _xor,
    Opcode.LT: lambda a, b: _less(a, b, 0),
    Opcode.LE: lambda a, b: _less(a, b, 1),
    Opcode.EQ: _equal,
    Opcode.NE: _unequal,
    Opcode.MIN: lambda a, b: a if _less(a, b, 1) else b if _less(b, a, 1) else None,
    Opcode.MAX: lambda a, b: b if _less(a, b, 1) else a if _less(b, a, 1) else None,
}
# No more, for floats: x + 0 changes -0.0, and x * 0 may be NaN.
FLOAT_IDENTITIES: dict[Opcode, Callable[..., _Simpler]] = {Opcode.MUL: _unless_one}
