"""Constant folding and algebraic identities. None of them changes a result's bits."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .bounds import bounds_of, limits
from .nodes import Value


def _divide(a: int, b: int) -> int:
    return -1 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_COMMON: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name)
    for name in ("add", "sub", "mul", "neg", "abs", "eq", "ne", "lt", "le")
}
_INTEGER = _COMMON | {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": min,
    "max": max,
    "div": _divide,
    "rem": lambda a, b: a if b == 0 else a - b * _divide(a, b),
    "shl": operator.lshift,
    "convert": lambda a: a,
}
_FLOAT = _COMMON | {"div": operator.truediv, "sqrt": np.sqrt, "floor": np.floor}


def wrap(number: int, dtype: np.dtype) -> int:
    """An integer reduced to the range of `dtype`, as the hardware does."""
    if dtype.kind == "b":
        return int(number != 0)
    low, high = limits(dtype)
    return (number - low) % (high - low + 1) + low


def _ordinary(x: Any) -> bool:
    # Kernels flush subnormals and NumPy does not, so those are left to run time.
    return math.isfinite(x) and (x == 0 or abs(x) >= np.finfo(x.dtype).tiny)


def evaluate(name: str, args: Sequence[Value], dtype: np.dtype) -> Any:
    """The result of an operation on constants, or None to leave it to run time."""
    source = args[0].dtype
    if source.kind != "f":
        if name == "lshr":
            return (args[0].const % (1 << 8 * source.itemsize)) >> args[1].const
        if name == "convert" and dtype.kind == "f":
            return source.type(args[0].const).astype(dtype)
        rule = _INTEGER.get(name)
        return rule(*(a.const for a in args)) if rule else None
    numbers = [source.type(a.const) for a in args]
    if not all(map(_ordinary, numbers)):
        return None
    with np.errstate(all="ignore"):
        if name == "convert" and dtype.kind == "f":
            result = numbers[0].astype(dtype)
        elif name in _FLOAT:
            result = _FLOAT[name](*numbers)
        else:
            return None
    return result if dtype.kind == "b" or _ordinary(result) else None


# An identity returns an operand, a number, or None when it does not apply. The builder
# puts the constant operand of a commutative operation second.


def _all_ones(value: Value) -> bool:
    return value.const == wrap(-1, value.dtype)


def _and(a: Value, b: Value) -> Any:
    return a if a is b or _all_ones(b) else b if b.const == 0 else None


def _or(a: Value, b: Value) -> Any:
    return a if a is b or b.const == 0 else b if _all_ones(b) else None


def _xor(a: Value, b: Value) -> Any:
    if b.const is not None and a.op and a.op.name == "xor" and a.op.args[1] is b:
        return a.op.args[0]
    return a if b.const == 0 else None


def _less(a: Value, b: Value, margin: int) -> Any:
    (a_low, a_high), (b_low, b_high) = bounds_of(a), bounds_of(b)
    return 1 if a_high < b_low + margin else 0 if a_low >= b_high + margin else None


def _equal(a: Value, b: Value) -> Any:
    return 1 if a is b else 0 if _less(a, b, 0) or _less(b, a, 0) else None


def _unequal(a: Value, b: Value) -> Any:
    equal = _equal(a, b)
    return None if equal is None else 1 - equal


def _remainder(a: Value, b: Value) -> Any:
    return a if bounds_of(a)[0] >= 0 and _less(a, b, 0) else None


def _unless_zero(a: Value, b: Value) -> Any:
    return a if b.const == 0 else None


def _unless_one(a: Value, b: Value) -> Any:
    return a if b.const == 1 else None


INTEGER_IDENTITIES: dict[str, Callable[..., Any]] = {
    "add": _unless_zero,
    "sub": _unless_zero,
    "shl": _unless_zero,
    "lshr": _unless_zero,
    "ashr": _unless_zero,
    "mul": lambda a, b: b if b.const == 0 else _unless_one(a, b),
    "div": _unless_one,
    "rem": _remainder,
    "and": _and,
    "or": _or,
    "xor": _xor,
    "lt": lambda a, b: _less(a, b, 0),
    "le": lambda a, b: _less(a, b, 1),
    "eq": _equal,
    "ne": _unequal,
    "min": lambda a, b: a if _less(a, b, 1) else b if _less(b, a, 1) else None,
    "max": lambda a, b: b if _less(a, b, 1) else a if _less(b, a, 1) else None,
}
FLOAT_IDENTITIES: dict[str, Callable[..., Any]] = {"mul": _unless_one}
