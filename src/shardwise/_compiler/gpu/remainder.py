"""The exact remainder of two floats, by long division of their significands."""

import numpy as np

from ..ir import BOOL
from ..llvm import structure
from ..llvm.text import I64, Operand, Writer, constant


def _divided(w: Writer, x: Operand, y: Operand, digits: int) -> Operand:
    """On the bits of finite, positive numbers, whose fractions have so many digits."""

    def parts(bits: Operand) -> tuple[Operand, Operand]:
        field = w.intrinsic("umax", w.binary("lshr", bits, digits), bits.like(1))
        scale = w.binary("sub", field, 1)
        return w.binary("sub", bits, w.binary("shl", scale, digits)), scale

    (dividend, high), (divisor, low) = parts(x), parts(y)
    room = constant(63 - digits, I64)

    def step(carried: list[Operand]) -> tuple[Operand, list[Operand]]:
        rest, left = carried
        shift = w.intrinsic("umin", left, room)
        rest = w.binary("urem", w.binary("shl", rest, shift), divisor)
        left = w.binary("sub", left, shift)
        return w.compare("ne", left, 0), [rest, left]

    rest, _ = structure.do_while(w, [dividend, w.binary("sub", high, low)], step)
    zeros = w.binary("sub", w.intrinsic("ctlz", rest, constant(False, BOOL)), room)
    shift = w.intrinsic("umin", zeros, low)
    # The leading one, unless the result is subnormal, carries into the exponent.
    exponent = w.binary("shl", w.binary("sub", low, shift), digits)
    bits = w.binary("add", w.binary("shl", rest, shift), exponent)
    return w.select(w.compare("eq", rest, 0), rest, bits)


def _define(w: Writer, x: Operand, y: Operand) -> Operand:
    """Integer operations alone, on 64 bits for either float."""
    info, word = np.finfo(x.dtype), np.dtype(f"i{x.dtype.itemsize}")
    narrow = word != I64
    magnitude, least = (1 << info.bits - 1) - 1, 1 << info.nmant
    infinity = magnitude + 1 - least
    signed, other = (w.cast("bitcast", z, word) for z in (x, y))
    if narrow:
        signed, other = (w.cast("zext", z, I64) for z in (signed, other))
    size, modulus = (w.binary("and", z, magnitude) for z in (signed, other))
    # A subnormal divisor counts as zero, as it does in any other arithmetic.
    invalid = w.compare("ugt", w.binary("sub", modulus, least), infinity - least)
    invalid = w.binary("or", invalid, w.compare("uge", size, infinity))
    done = w.binary("or", invalid, w.compare("ult", size, modulus))
    divided = lambda: [_divided(w, size, modulus, info.nmant)]
    (bits,) = structure.either(w, done, lambda: [size], divided)
    bits = w.binary("or", bits, w.binary("xor", signed, size))
    bits = w.select(invalid, bits.like(infinity | least >> 1), bits)
    return w.cast("bitcast", w.cast("trunc", bits, word) if narrow else bits, x.dtype)


def remainder(w: Writer, x: Operand, y: Operand) -> Operand:
    """C's `fmod`, as a call of a function that the module defines once."""
    name = f"remainder_{x.suffix}"
    if name not in w.globals:
        with w.aside():
            params = x._replace(text="%x"), y._replace(text="%y")
            result = _define(w, *params)
            head = f"define internal {x.type} @{name}({params[0]}, {params[1]}) #0 {{"
            w.globals[name] = w.function(head, result)
    return x._replace(text=w.call(name, x.type, x, y))
