"""Writes float arithmetic so that a GPU gives the CPU's bits.

On a CPU, arithmetic reads a subnormal as zero and gives none, while a move or a change
of sign keeps every bit. PTX differs from that in these ways:

- `.ftz` flushes only float32, so float64 is flushed here, by integer operations.
- `neg` and `abs` are arithmetic: they flush, and give any NaN. So signs are changed by
  integer operations, from which LLVM is kept from making those instructions again.
- LLVM expands `frem` to `x - trunc(x / y) * y`, which is inexact.
"""

import math
import struct
from collections.abc import Sequence

import numpy as np

from ..llvm.text import Operand, Writer
from .remainder import remainder

# Each of these gives a normal number, a zero or no number, from operands that are such.
_SAFE = {"sqrt", "floor", "ceil", "round", "roundeven"}
# A sum with a term this large cancels to zero or to a normal number: even an exact
# product that is near the term has its last bit at most 107 places lower.
_LARGE = 2.0**-900


def _number(x: Operand) -> float:
    """A constant's value."""
    return struct.unpack(">d", bytes.fromhex(x.text[2:]))[0]


def _size(x: Operand) -> float | None:
    return None if x.text.startswith("%") else abs(_number(x))


def _any_at_least(xs: Sequence[Operand], least: float) -> bool:
    return any((_size(x) or 0) >= least for x in xs)


def _sign_bit(x: Operand) -> int:
    return 1 << 8 * x.dtype.itemsize - 1


class FloatWriter(Writer):
    def __init__(self) -> None:
        super().__init__()
        self._normal: set[Operand] = set()  # These are never subnormal.
        # What arithmetic may read in place of a value, since it would flush it anyway.
        self._equivalents: dict[Operand, Operand] = {}
        self._flushed: dict[tuple[Operand, str], Operand] = {}  # in each basic block

    def _is_normal(self, x: Operand) -> bool:
        size = _size(x)
        if size is None:
            return x in self._normal
        return not 0 < size < float(np.finfo(x.dtype).tiny)

    def _noted(self, x: Operand, normal: bool = True) -> Operand:
        if normal:
            self._normal.add(x)
        return x

    def _bits(self, x: Operand) -> Operand:
        return self.cast("bitcast", x, np.dtype(f"i{x.dtype.itemsize}"))

    def _flush(self, x: Operand) -> Operand:
        bits = self._bits(x)
        small = self.compare("eq", self.binary("and", bits, 0x7FF << 52), 0)
        bits = self.select(small, self.binary("and", bits, _sign_bit(x)), bits)
        return self._noted(super().cast("bitcast", bits, x.dtype))

    def _read(self, x: Operand) -> Operand:
        """`x`, as an operand of arithmetic."""
        x = self._equivalents.get(x, x)
        if x.dtype.itemsize == 4 or self._is_normal(x):
            return x
        if not x.text.startswith("%"):
            return x.like(math.copysign(0, _number(x)))
        key = x, self.label
        if key not in self._flushed:
            self._flushed[key] = self._flush(x)
        return self._flushed[key]

    def _result(self, x: Operand, normal: bool) -> Operand:
        return self._noted(x) if normal or x.dtype.itemsize == 4 else self._flush(x)

    def _with_sign(self, x: Operand, how: str, mask: int, cheap: Operand) -> Operand:
        """Changes the sign bit alone. Arithmetic reads `cheap`, which costs nothing."""
        exact = self.cast("bitcast", self.binary(how, self._bits(x), mask), x.dtype)
        self._equivalents[exact] = self._noted(cheap)
        return self._noted(exact, self._is_normal(x))

    def negate(self, x: Operand) -> Operand:
        return self._with_sign(x, "xor", _sign_bit(x), super().negate(self._read(x)))

    def binary(self, instruction: str, x: Operand, y: Operand | int) -> Operand:
        if x.dtype.kind != "f":
            return super().binary(instruction, x, y)
        y = y if isinstance(y, Operand) else x.like(y)
        if instruction == "frem":
            return remainder(self, x, y)
        least = 1 if instruction == "fmul" else _LARGE
        normal = instruction != "fdiv" and _any_at_least((x, y), least)
        return self._result(
            super().binary(instruction, *map(self._read, (x, y))), normal
        )

    def compare(self, how: str, x: Operand, y: Operand | float) -> Operand:
        y = y if isinstance(y, Operand) else x.like(y)
        if x.dtype.kind == "f":
            # A subnormal and a zero lie on the same side of any normal number.
            if how == "uno" or _any_at_least((x, y), _LARGE):
                x, y = (self._equivalents.get(z, z) for z in (x, y))
            else:
                x, y = self._read(x), self._read(y)
        return super().compare(how, x, y)

    def select(self, which: Operand, yes: Operand, no: Operand) -> Operand:
        normal = yes.dtype.kind == "f" and self._is_normal(yes) and self._is_normal(no)
        return self._noted(super().select(which, yes, no), normal)

    def cast(self, instruction: str, x: Operand, dtype: np.dtype) -> Operand:
        if instruction == "bitcast" and dtype.kind == "f" and x.text.startswith("%"):
            register = "r" if dtype.itemsize == 4 else "l"
            x = x._replace(text=self.let(f'call {x.type} asm "", "={register},0"({x})'))
        # A subnormal float64 becomes zero in every narrower type, flushed or not.
        converted = instruction != "bitcast" and dtype.kind == "f"
        return self._noted(super().cast(instruction, x, dtype), converted)

    def _extreme(self, name: str, x: Operand, y: Operand) -> Operand:
        # For a CPU, LLVM drops a bound at infinity, and so does not flush.
        for kept, bound in (x, y), (y, x):
            if bound == bound.like(np.inf if name == "minimum" else -np.inf):
                return kept
        x, y = self._read(x), self._read(y)
        # Here it would also drop the operation if it saw the same operand twice.
        hidden = super().intrinsic("arithmetic.fence", x)
        # PTX's `min` and `max` put -0 below 0, but prefer a number to a NaN.
        number = self._noted(super().intrinsic(f"{name}num", hidden, y))
        return self.select(self.compare("uno", x, y), x.like(np.nan), number)

    def intrinsic(self, name: str, *args: Operand) -> Operand:
        x = args[0]
        if x.dtype.kind != "f":
            return super().intrinsic(name, *args)
        if name == "arithmetic.fence":
            return self._noted(super().intrinsic(name, x), self._is_normal(x))
        if name == "copysign":
            size = self.binary("and", self._bits(x), ~_sign_bit(x))
            sign = self.binary("and", self._bits(args[1]), _sign_bit(x))
            signed = self.cast("bitcast", self.binary("or", size, sign), x.dtype)
            return self._noted(signed, self._is_normal(x))
        if name in ("minimum", "maximum"):
            return self._extreme(name, *args)
        read = list(map(self._read, args))
        if name == "fabs":
            cheap = super().intrinsic(name, *read)
            return self._with_sign(x, "and", ~_sign_bit(x), cheap)
        normal = name in _SAFE or (name == "fma" and _any_at_least(args[2:], _LARGE))
        return self._result(super().intrinsic(name, *read), normal)
