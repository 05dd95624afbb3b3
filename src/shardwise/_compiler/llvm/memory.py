"""Loads, stores and copies of buffers.

A varying buffer has its lanes innermost, so an index that all lanes share is one vector
access. It has one spare element at its end, where idle lanes scatter to.
"""

import numpy as np

from ..analysis.access import FEW, Stride
from ..analysis.arrangement import Arrangement
from ..ir import BOOL, Op, Opcode, Value
from . import structure
from .scattered import Scattered
from .text import I32, I64, Operand, constant, sequence, type_name
from .values import Values

SCRATCH = "%scratch"  # the thread's own memory, aligned to `lifetimes.ALIGNMENT`
_BYTE = np.dtype(np.uint8)


class Memory:
    def __init__(self, values: Values, arrangement: Arrangement) -> None:
        self.values, self.w, self.arrangement = values, values.w, arrangement
        self.pointers: dict[Value, str] = {}  # of the buffers outside the scratch area
        self.scattered = Scattered(self.w, arrangement.vectors.has_masks)

    def dtype(self, buffer: Value) -> np.dtype:
        """As it is stored: a bool is a byte, or a whole lane where masks are wide."""
        if buffer.dtype != BOOL:
            return buffer.dtype
        wide = self.values.lanes(buffer) and self.values.mask_dtype != BOOL
        return self.values.mask_dtype if wide else _BYTE

    def base(self, buffer: Value) -> str:
        if buffer in self.arrangement.offsets:
            offset = constant(self.arrangement.offsets[buffer], I64)
            return self.w.address(SCRATCH, "i8", offset)
        if buffer not in self.pointers:
            name = self.pointers[buffer] = f"@table{len(self.pointers)}"
            data = buffer.const.tobytes()
            text = "\\" + data.hex("\\")
            self.w.globals[name] = (
                f'{name} = private constant [{len(data)} x i8] c"{text}", align 64'
            )
        return self.pointers[buffer]

    def _element(self, buffer: Value, index: Operand) -> str:
        element = type_name(self.dtype(buffer), self.values.lanes(buffer))
        return self.w.address(self.base(buffer), element, index)

    def _decode(self, buffer: Value, x: Operand) -> Operand:
        if buffer.dtype == BOOL and x.dtype == _BYTE:
            return self.values.held(self.w.compare("ne", x, 0))
        return x

    def _encode(self, buffer: Value, x: Operand) -> Operand:
        if buffer.dtype == BOOL and self.dtype(buffer) == _BYTE:
            return self.w.cast("zext", self.values.bits(x), _BYTE)
        return x

    def read(self, buffer: Value, index: Operand) -> Operand:
        """The element at an index that all lanes share, as it is stored."""
        lanes = self.values.lanes(buffer)
        return self.w.load(self._element(buffer, index), self.dtype(buffer), lanes)

    def write(
        self, buffer: Value, index: Operand, x: Operand, mask: Operand | None = None
    ) -> None:
        self._put(x, self._element(buffer, index), mask)

    def _put(
        self, x: Operand, pointer: str, mask: Operand | None, blended: bool = False
    ) -> None:
        if mask:
            x = self.values.blend(mask, x, self.w.load(pointer, x.dtype, x.lanes))
        # LLVM would make a masked store of a blend, and AVX2's is very slow on AMD.
        kept = (mask or blended) and x.lanes and not self.arrangement.vectors.has_masks
        self.w.store(x, pointer, volatile=bool(kept))

    def _places(self, buffer: Value, index: Operand) -> Operand:
        """Each lane's element, counted from the buffer's start."""
        w, lanes = self.w, index.lanes
        if not self.values.lanes(buffer):
            return index
        return w.binary("add", w.binary("mul", index, lanes), sequence(range(lanes)))

    def _check(self, buffer: Value, index: Operand) -> None:
        if self.arrangement.checked:
            outside = self.w.any(self.w.compare("uge", index, buffer.size or 0))
            structure.trap_if(self.w, outside)

    def load(self, op: Op) -> Operand:
        w, (buffer, position) = self.w, op.args
        index, dtype = self.values.get(position), self.dtype(buffer)
        self._check(buffer, index)
        assert buffer.size
        if not index.lanes:
            x = self.read(buffer, index)
        elif op in self.arrangement.strides:
            x = self._strided(op, self.arrangement.strides[op])
        elif buffer.size <= FEW:
            x = w.splat(self.read(buffer, constant(0, I32)), index.lanes)
            for k in range(1, buffer.size):
                other = w.splat(self.read(buffer, constant(k, I32)), index.lanes)
                x = w.select(w.compare("eq", index, k), other, x)
        else:
            x = self.scattered.gather(
                self.base(buffer), self._places(buffer, index), dtype
            )
        assert x.dtype == dtype
        return self._decode(buffer, x)

    def _rows(self, op: Op, stride: Stride) -> str:
        start = self.w.binary("sub", self.values.first(op.args[1]), stride.skew)
        return self._element(op.args[0], start)

    def _strided(self, op: Op, stride: Stride) -> Operand:
        w, lanes, (step, skew, seam) = self.w, self.values.width, stride
        if seam:
            return self._across_seam(op, seam)
        rows = w.load(self._rows(op, stride), self.dtype(op.args[0]), lanes * step)
        if step == 1:
            return rows
        return w.shuffle(rows, None, range(skew, lanes * step, step))

    def _across_seam(self, op: Op, seam: Value) -> Operand:
        """Consecutive elements, of which the last may come from the row's start."""
        assert seam.op
        w, lanes, length = self.w, self.values.width, seam.op.args[1].const
        at = self.values.first(seam)
        left = w.splat(w.binary("sub", at.like(length), at), lanes)
        start, order = self._rows(op, Stride(1)), sequence(range(lanes), at.dtype)
        x = constant(0, self.dtype(op.args[0]), lanes)
        for how, shift in (("ult", 0), ("uge", -length)):
            element = type_name(x.dtype)
            # Not `inbounds`: only the lanes that the mask keeps lie in the buffer.
            pointer = w.let(f"getelementptr {element}, ptr {start}, i64 {shift}")
            text = w.call(
                f"llvm.masked.load.{x.suffix}.p0",
                x.type,
                f"ptr {pointer}",
                constant(x.dtype.itemsize, I32),
                w.compare(how, order, left),
                x,
            )
            x = x._replace(text=text)
        return x

    def _put_strided(self, op: Op, stride: Stride, x: Operand) -> None:
        """Rewrites whole rows, with the elements between the lanes unchanged."""
        w, pointer, count = self.w, self._rows(op, stride), x.lanes * stride.step
        wide = w.shuffle(x, None, [k // stride.step for k in range(count)])
        order = [k + count * (k % stride.step == stride.skew) for k in range(count)]
        w.store(w.shuffle(w.load(pointer, x.dtype, count), wide, order), pointer)

    def store(self, op: Op, mask: Operand | None) -> None:
        w, values, (buffer, position, value) = self.w, self.values, op.args
        index, stride = values.get(position), self.arrangement.strides.get(op)
        x = self._encode(buffer, values.get(value, values.lanes(buffer) or index.lanes))
        self._check(buffer, index)
        assert buffer.size
        blended = value.op is not None and value.op.code is Opcode.SELECT
        if not index.lanes:
            self._put(x, self._element(buffer, index), mask, blended)
        elif stride and stride.step == 1:
            self._put(x, self._rows(op, stride), mask, blended)
        elif stride and not mask:
            self._put_strided(op, stride, x)
        elif values.lanes(buffer) and buffer.size <= FEW:
            for k in range(buffer.size):
                hit = values.both(mask, values.held(w.compare("eq", index, k)))
                self.write(buffer, constant(k, I32), x, hit)
        else:
            if mask:
                index = values.blend(mask, index, index.like(buffer.size))
            self.scattered.scatter(self.base(buffer), self._places(buffer, index), x)

    def copy(self, op: Op, mask: Operand | None) -> None:
        w, (target, source) = self.w, op.args
        lanes, size = self.values.lanes(target), target.size or 0
        if not lanes:
            self.copy_bytes(self.base(target), self.base(source), target)
            return

        def step(index: Operand, _: list[Operand]) -> None:
            x = self.read(source, index)
            if not x.lanes:
                x = self._encode(target, self._decode(source, w.splat(x, lanes)))
            self.write(target, index, x, mask)

        structure.count(w, constant(0, I32), constant(size, I32), step)

    def copy_bytes(self, target: str, source: str, buffer: Value) -> None:
        size = constant((buffer.size or 0) * buffer.dtype.itemsize, I64)
        self.w.globals["memcpy"] = (
            "declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)"
        )
        operands = f"ptr {target}, ptr {source}, {size}, i1 0"
        self.w.do(f"call void @llvm.memcpy.p0.p0.i64({operands})")
