"""Writes LLVM IR as text, which is several times quicker than building objects."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np

from ..ir import BOOL

I32, I64 = np.dtype(np.int32), np.dtype(np.int64)


@cache
def type_name(dtype: np.dtype, lanes: int = 0) -> str:
    """The LLVM type of a scalar, or of a vector if `lanes` is not zero."""
    if dtype.kind == "f":
        scalar = "float" if dtype.itemsize == 4 else "double"
    else:
        scalar = "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"
    return f"<{lanes} x {scalar}>" if lanes else scalar


class Operand(NamedTuple):
    text: str
    dtype: np.dtype
    lanes: int = 0

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{type_name(self.dtype, self.lanes)} {self.text}"

    def __format__(self, _: str) -> str:
        return str(self)

    def like(self, number: float) -> "Operand":
        return constant(number, self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """How the name of an overloaded intrinsic spells this type."""
        bits = 1 if self.dtype == BOOL else 8 * self.dtype.itemsize
        scalar = f"{'f' if self.dtype.kind == 'f' else 'i'}{bits}"
        return f"v{self.lanes}{scalar}" if self.lanes else scalar


def _literal(number: float, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        # LLVM spells every float exactly, as the bits of a double.
        return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    if dtype == BOOL:
        return "true" if number else "false"
    half = 1 << 8 * dtype.itemsize - 1
    return str((int(number) + half) % (2 * half) - half)


def constant(number: float, dtype: np.dtype, lanes: int = 0) -> Operand:
    text = _literal(number, dtype)
    return Operand(
        f"splat ({type_name(dtype)} {text})" if lanes else text, dtype, lanes
    )


def sequence(numbers: Iterable[int], dtype: np.dtype = I32) -> Operand:
    items = [f"{type_name(dtype)} {number}" for number in numbers]
    return Operand(f"<{', '.join(items)}>", dtype, len(items))


class Writer:
    """The body of one function, and the declarations that it needs."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.globals: dict[str, str] = {}
        self.helpers: list[str] = []  # functions for modules of their own
        self.slots: list[str] = []  # of the stack; in a loop, `alloca` would grow it
        self.functions: list[str] = []  # finished ones, for the same module
        self.label = "entry"
        self._count = self._label_line = self._depth = 0
        self._splats: dict[tuple[Operand, int], Operand] = {}

    def function(self, head: str, result: Operand | None = None) -> str:
        """This function, after the globals and any others. Inside `aside`, it alone."""
        end = f"ret {result or 'void'}"
        body = [head, "entry:", *self.slots, *self.lines, end, "}"]
        before = [] if self._depth else [*self.globals.values(), *self.functions]
        return "\n".join([*before, *body])

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Writes another function of the module, and then goes on with this one."""
        paused = self.lines, self.slots, self.label, self._label_line, self._splats
        self.lines, self.slots, self._splats = [], [], {}
        self.label, self._label_line = "entry", 0
        self._depth += 1
        yield
        self._depth -= 1
        self.lines, self.slots, self.label, self._label_line, self._splats = paused

    @property
    def since_label(self) -> int:
        return len(self.lines) - self._label_line

    def name(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def let(self, instruction: str) -> str:
        name = self.name()
        self.lines.append(f"{name} = {instruction}")
        return name

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label, self._label_line = label, len(self.lines)
        # A splat from another basic block may not dominate this one.
        self._splats.clear()

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def fork(self, condition: Operand, yes: str, no: str, rare: bool = False) -> None:
        # LLVM moves a rare block out of line, and the spills that it needs into it.
        weights = ', !prof !{!"branch_weights", i32 1, i32 100000}' if rare else ""
        self.do(f"br {condition}, label %{yes}, label %{no}{weights}")

    def bound(self, stop: Operand) -> Operand:
        """Where a counted loop ends, as the back end's optimisers should see it."""
        return stop

    def reserve(self) -> int:
        """A line to be filled in later, for the phis at the head of a loop."""
        self.lines.append("")
        return len(self.lines) - 1

    def negate(self, x: Operand) -> Operand:
        return x._replace(text=self.let(f"fneg {x}"))

    def binary(self, instruction: str, x: Operand, y: Operand | int) -> Operand:
        y = y if isinstance(y, Operand) else x.like(y)
        return Operand(self.let(f"{instruction} {x}, {y.text}"), x.dtype, x.lanes)

    def compare(self, how: str, x: Operand, y: Operand | float) -> Operand:
        y = y if isinstance(y, Operand) else x.like(y)
        instruction = "fcmp" if x.dtype.kind == "f" else "icmp"
        return Operand(self.let(f"{instruction} {how} {x}, {y.text}"), BOOL, x.lanes)

    def select(self, which: Operand, yes: Operand, no: Operand) -> Operand:
        return Operand(self.let(f"select {which}, {yes}, {no}"), yes.dtype, yes.lanes)

    def cast(self, instruction: str, x: Operand, dtype: np.dtype) -> Operand:
        target = type_name(dtype, x.lanes)
        return Operand(self.let(f"{instruction} {x} to {target}"), dtype, x.lanes)

    def call(self, function: str, returns: str, *args: Operand | str) -> str:
        listed = ", ".join(map(str, args))
        if function not in self.globals:
            types = [
                a.type if isinstance(a, Operand) else a.split(" %")[0] for a in args
            ]
            self.globals[function] = (
                f"declare {returns} @{function}({', '.join(types)})"
            )
        if returns == "void":
            self.do(f"call void @{function}({listed})")
            return ""
        return self.let(f"call {returns} @{function}({listed})")

    def intrinsic(self, name: str, *args: Operand) -> Operand:
        x = args[0]
        return x._replace(text=self.call(f"llvm.{name}.{x.suffix}", x.type, *args))

    def shuffle(self, x: Operand, y: Operand | None, lanes: Iterable[int]) -> Operand:
        order = sequence(lanes)
        text = self.let(f"shufflevector {x}, {y or f'{x.type} poison'}, {order}")
        return Operand(text, x.dtype, order.lanes)

    def concatenate(self, vectors: Sequence[Operand]) -> Operand:
        """Vectors of equal type, end to end. The last repeats up to a power of two."""
        while len(vectors) > 1:
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
            vectors = [self.shuffle(x, y, range(2 * x.lanes)) for x, y in pairs]
        return vectors[0]

    def splat(self, x: Operand, lanes: int) -> Operand:
        if x.lanes == lanes:
            return x
        if not x.text.startswith("%"):
            return Operand(f"splat ({x})", x.dtype, lanes)
        if (x, lanes) not in self._splats:
            vector = type_name(x.dtype, lanes)
            one = self.let(f"insertelement {vector} poison, {x}, i32 0")
            zeros = f"<{lanes} x i32> zeroinitializer"
            text = self.let(f"shufflevector {vector} {one}, {vector} poison, {zeros}")
            self._splats[x, lanes] = Operand(text, x.dtype, lanes)
        return self._splats[x, lanes]

    def any(self, x: Operand) -> Operand:
        if not x.lanes:
            return x
        return Operand(self.call(f"llvm.vector.reduce.or.{x.suffix}", "i1", x), BOOL)

    def address(self, base: str, element: str, index: Operand) -> str:
        return self.let(f"getelementptr inbounds {element}, ptr {base}, {index}")

    def load(self, pointer: str, dtype: np.dtype, lanes: int = 0) -> Operand:
        text = f"load {type_name(dtype, lanes)}, ptr {pointer}, align {dtype.itemsize}"
        return Operand(self.let(text), dtype, lanes)

    def store(self, x: Operand, pointer: str, volatile: bool = False) -> None:
        how = "store volatile" if volatile else "store"
        self.do(f"{how} {x}, ptr {pointer}, align {x.dtype.itemsize}")

    def phi(self, *sources: tuple[Operand, str]) -> Operand:
        x = sources[0][0]
        return x._replace(text=self.let(phi_text(*sources)))


def phi_text(*sources: tuple[Operand, str]) -> str:
    listed = ", ".join(f"[{x.text}, %{label}]" for x, label in sources)
    return f"phi {sources[0][0].type} {listed}"
