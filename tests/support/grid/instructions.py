"""The PTX arithmetic that kernels may hold, each with the meaning that NVIDIA gives it.

This is the reviewed list, read against the chapter "Instruction Set" of the PTX ISA.
Any other instruction is refused. So is a float one that is approximate, that lacks
`.rn` and so might be fused, or that is for float32 and lacks `.ftz`. Where the ISA
leaves a result open, the one here is chosen to differ from a CPU's.

A register is an i64. An instruction reads its low bits, and extends its own result.
"""

import re
from functools import cache

import numpy as np

from shardwise._compiler.ir import BOOL
from shardwise._compiler.llvm.text import I64, Operand, Writer, constant

_INTEGER = r"([su](?:16|32|64))"
_FLOAT = r"(?:ftz\.(?=f32)|(?=f64))(f32|f64)"
_ANY = r"(pred|[bsuf](?:16|32|64))"
_ROUNDINGS = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_ORDERS = "eq|ne|lt|le|gt|ge"
_MEANINGS = {}


class UnreviewedInstruction(AssertionError):
    pass


def dtype_of(name):
    if name == "pred":
        return BOOL
    kind = {"s": "i", "b": "u"}.get(name[0], name[0])
    return np.dtype(f"{kind}{int(name[1:]) // 8}")


def _resized(w, x, dtype):
    """An integer, cut short, or extended as its own type asks."""
    old, new = (1 if d == BOOL else 8 * d.itemsize for d in (x.dtype, dtype))
    if old == new:
        return x._replace(dtype=dtype)
    how = "trunc" if new < old else "sext" if x.dtype.kind == "i" else "zext"
    return w.cast(how, x, dtype)


def from_register(w, x, dtype):
    if dtype.kind != "f":
        return _resized(w, x, dtype)
    return w.cast("bitcast", _resized(w, x, np.dtype(f"u{dtype.itemsize}")), dtype)


def to_register(w, x):
    if x.dtype.kind == "f":
        x = w.cast("bitcast", x, np.dtype(f"u{x.dtype.itemsize}"))
    return _resized(w, x, I64)


class _Step(Writer):
    """One instruction's function. Its operands are read in turn."""

    arity = 0

    def take(self, *types):
        found = []
        for name in types:
            register = Operand(f"%x{self.arity}", I64)
            found.append(from_register(self, register, dtype_of(name)))
            self.arity += 1
        return found

    def flushed(self, x):
        """Every float32 instruction here has `.ftz`, and none for float64 can."""
        if x.dtype != np.float32:
            return x
        small = self.compare("olt", self.intrinsic("fabs", x), np.finfo(x.dtype).tiny)
        return self.select(small, self.intrinsic("copysign", x.like(0), x), x)

    def numbers(self, name, count):
        return [self.flushed(x) for x in self.take(*[name] * count)]

    def computed(self, x):
        """Which NaN an instruction gives is not specified."""
        word = np.dtype(f"i{x.dtype.itemsize}")
        strange = self.cast("bitcast", constant(np.iinfo(word).max, word), x.dtype)
        return self.select(self.compare("uno", x, x), strange, self.flushed(x))


def _means(pattern):
    return lambda meaning: _MEANINGS.setdefault(pattern, meaning)


def _signed(name, yes, no):
    return yes if name[0] == "s" else no


# Floats


@_means(rf"(add|sub|mul|div)\.rn\.{_FLOAT}")
def _rounded(w, name, t):
    return w.computed(w.binary(f"f{name}", *w.numbers(t, 2)))


@_means(rf"(fma|sqrt)\.rn\.{_FLOAT}")
def _function(w, name, t):
    return w.computed(w.intrinsic(name, *w.numbers(t, 3 if name == "fma" else 1)))


@_means(rf"rcp\.rn\.{_FLOAT}")
def _reciprocal(w, t):
    (x,) = w.numbers(t, 1)
    return w.computed(w.binary("fdiv", x.like(1), x))


@_means(rf"(neg|abs)\.{_FLOAT}")
def _sign(w, name, t):
    (x,) = w.numbers(t, 1)
    return w.computed(w.negate(x) if name == "neg" else w.intrinsic("fabs", x))


@_means(rf"(min|max)\.{_FLOAT}")
def _extreme(w, name, t):
    """A NaN gives way to a number, and -0 is less than 0."""
    x, y = w.numbers(t, 2)
    ordered = w.intrinsic(f"{name}imum", x, y)
    ordered = w.select(w.compare("uno", y, y), x, ordered)
    return w.computed(w.select(w.compare("uno", x, x), y, ordered))


@_means(r"copysign\.(f32|f64)")
def _copysign(w, t):
    sign, size = w.take(t, t)
    return w.intrinsic("copysign", size, sign)


@_means(rf"setp\.(?:({_ORDERS})(u?)|(num|nan))\.{_FLOAT}")
def _compare_floats(w, order, unordered, other, t):
    how = f"{unordered or 'o'}{order}" if order else {"num": "ord", "nan": "uno"}[other]
    return w.compare(how, *w.numbers(t, 2))


# Conversions


@_means(rf"cvt\.(r[nzmp]i)\.{_FLOAT}\.\2")
def _whole(w, rounding, t):
    return w.computed(w.intrinsic(_ROUNDINGS[rounding], *w.numbers(t, 1)))


@_means(r"cvt\.(?:ftz\.(?=f64\.f32)|rn\.ftz\.(?=f32\.f64))(f32|f64)\.(f32|f64)")
def _other_float(w, to, t):
    how = "fpext" if to == "f64" else "fptrunc"
    return w.computed(w.cast(how, *w.numbers(t, 1), dtype_of(to)))


@_means(rf"cvt\.rzi\.(?:ftz\.(?=.*f32)|(?=.*f64)){_INTEGER}\.(f32|f64)")
def _to_integer(w, to, t):
    """It saturates. What a NaN gives depends on the types."""
    (x,), result = w.numbers(t, 1), constant(0x5A5A, dtype_of(to))
    name = f"llvm.fpto{_signed(to, 's', 'u')}i.sat.{result.suffix}.{x.suffix}"
    saturated = result._replace(text=w.call(name, result.type, x))
    return w.select(w.compare("uno", x, x), result, saturated)


@_means(rf"cvt\.rn\.(f32|f64)\.{_INTEGER}")
def _to_float(w, to, t):
    return w.cast(_signed(t, "sitofp", "uitofp"), *w.take(t), dtype_of(to))


@_means(r"cvt\.([su](?:8|16|32|64))\.([su](?:8|16|32|64))")
def _other_integer(w, to, t):
    return _resized(w, *w.take(t), dtype_of(to))


# Moves. On a CPU every state space has the same addresses.


@_means(rf"(?:mov|cvta(?:\.to)?\.(?:global|local))\.{_ANY}")
def _move(w, t):
    return w.take(t)[0]


@_means(rf"selp\.{_ANY}")
def _select(w, t):
    yes, no, which = w.take(t, t, "pred")
    return w.select(which, yes, no)


# Integers


@_means(rf"(add|sub|mul(?=\.lo))(?:\.lo)?\.{_INTEGER}")
def _wrapping(w, name, t):
    return w.binary(name, *w.take(t, t))


@_means(rf"(mul|mad)\.(hi|wide|lo)\.{_INTEGER}")
def _product(w, name, part, t):
    x, y = w.take(t, t)
    bits, extend = 8 * x.dtype.itemsize, _signed(t, "sext", "zext")
    a, b = (w.let(f"{extend} {z} to i128") for z in (x, y))
    whole = w.let(f"lshr i128 {w.let(f'mul i128 {a}, {b}')}, {bits * (part == 'hi')}")
    to = f"{t[0]}{2 * bits}" if part == "wide" else t
    result = constant(0, dtype_of(to))
    result = result._replace(text=w.let(f"trunc i128 {whole} to {result.type}"))
    return w.binary("add", result, *w.take(to)) if name == "mad" else result


# The sign of a signed `rem` depends on the machine, so it is not among these.
@_means(rf"(div|rem(?=\.u))\.{_INTEGER}")
def _quotient(w, name, t):
    x, y = w.take(t, t)
    zero = w.compare("eq", y, 0)
    result = w.binary(f"{t[0]}{name}", x, w.select(zero, y.like(1), y))
    return w.select(zero, x.like(0x5A5A), result)


@_means(rf"(min|max)\.{_INTEGER}")
def _bound(w, name, t):
    return w.intrinsic(f"{t[0]}{name}", *w.take(t, t))


@_means(r"(neg|abs)\.(s(?:16|32|64))")
def _integer_sign(w, name, t):
    (x,) = w.take(t)
    negated = w.binary("sub", x.like(0), x)
    return negated if name == "neg" else w.select(w.compare("slt", x, 0), negated, x)


@_means(rf"setp\.({_ORDERS})\.([bsu](?:16|32|64))")
def _compare_integers(w, order, t):
    how = order if order in ("eq", "ne") else _signed(t, "s", "u") + order
    return w.compare(how, *w.take(t, t))


@_means(r"(and|or|xor|not)\.(pred|b16|b32|b64)")
def _logic(w, name, t):
    if name == "not":
        return w.binary("xor", *w.take(t), -1)
    return w.binary(name, *w.take(t, t))


@_means(r"sh([lr])\.([bsu](?:16|32|64))")
def _shift(w, way, t):
    """A count past the width is clamped to it."""
    x, count = w.take(t, "u32")
    last = count.like(8 * x.dtype.itemsize - 1)
    how = "shl" if way == "l" else _signed(t, "ashr", "lshr")
    shifted = w.binary(how, x, _resized(w, w.intrinsic("umin", count, last), x.dtype))
    if how == "ashr":
        return shifted
    return w.select(w.compare("ugt", count, last), x.like(0), shifted)


@_means(r"shf\.([lr])\.wrap\.b32")
def _funnel(w, way):
    low, high, count = w.take("b32", "b32", "b32")
    return w.intrinsic(f"fsh{way}", high, low, count)


@_means(r"(popc|clz)\.(b32|b64)")
def _count(w, name, t):
    if name == "popc":
        return w.intrinsic("ctpop", *w.take(t))
    return w.intrinsic("ctlz", *w.take(t), constant(False, BOOL))


@_means(r"bfe\.([su](?:32|64))")
def _field(w, t):
    """LLVM asks only for a field that is not empty and lies within the number."""
    x, start, length = w.take(t, "u32", "u32")
    start, length = (_resized(w, z, x.dtype) for z in (start, length))
    spare = w.binary("sub", x.like(8 * x.dtype.itemsize), length)
    high = w.binary("shl", x, w.binary("sub", spare, start))
    return w.binary(_signed(t, "ashr", "lshr"), high, spare)


@_means(r"prmt\.b32")
def _permute(w):
    """Each 4 bits of the third operand pick a byte of the others, or only its sign."""
    low, high, picks = (_resized(w, x, I64) for x in w.take("b32", "b32", "b32"))
    source, result = w.binary("or", low, w.binary("shl", high, 32)), low.like(0)
    for k in range(4):
        pick = w.binary("lshr", picks, 4 * k)
        start = w.binary("shl", w.binary("and", pick, 7), 3)
        byte = _resized(w, w.binary("lshr", source, start), np.dtype(np.uint8))
        plain = w.compare("eq", w.binary("and", pick, 8), 0)
        byte = w.select(plain, byte, w.binary("ashr", byte, 7))
        result = w.binary("or", result, w.binary("shl", _resized(w, byte, I64), 8 * k))
    return result


@cache
def definition(opcode):
    """What a module needs to call `@"opcode"`, each line by a name of its own."""
    for pattern, meaning in _MEANINGS.items():
        if found := re.fullmatch(pattern, opcode):
            w = _Step()
            with w.aside():
                result = to_register(w, meaning(w, *found.groups()))
                listed = ", ".join(f"i64 %x{k}" for k in range(w.arity))
                text = w.function(
                    f'define internal i64 @"{opcode}"({listed}) {{', result
                )
            return w.globals | {opcode: text}
    raise UnreviewedInstruction(f"{opcode} is not among the reviewed instructions.")
