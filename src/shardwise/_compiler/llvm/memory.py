"""Loads, stores and copies of buffers.

A varying buffer has its lanes innermost, so an index that all lanes share is one vector
access. It has one spare element at its end, where idle lanes scatter to.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ..analysis.access import FEW
from ..analysis.arrangement import Arrangement
from ..ir import BOOL, Op, Opcode, Value
from ..ir.bounds import bounds_of
from . import structure
from .scattered import Scattered
from .strided import Strided
from .text import I32, I64, Operand, constant, sequence, type_name
from .values import Values

SCRATCH = "%scratch"  # the thread's own memory, aligned to `lifetimes.ALIGNMENT`
_BYTE = np.dtype(np.uint8)


class Memory:
    contiguous = True  # whether the elements of a buffer without lanes are adjacent

    def __init__(self, values: Values, arrangement: Arrangement) -> None:
        self.values, self.w, self.arrangement = values, values.w, arrangement
        self.pointers: dict[Value, str] = {}  # of the buffers outside the scratch area
        self.scattered = Scattered(self.w, arrangement.vectors.has_masks)
        self.strided = Strided(values, arrangement.vectors.bytes)
        self.changing: set[Value] = set()  # the buffers that the spread loop writes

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
            name = self.pointers[buffer] = self.w.name("@table")
            data = buffer.const.tobytes()
            text = "\\" + data.hex("\\")
            self.w.globals[name] = (
                f'{name} = private constant [{len(data)} x i8] c"{text}", align 64'
            )
        return self.pointers[buffer]

    def poison(self) -> None:
        """Fills the scratch area, so that reading what was never written shows."""
        size = constant(self.arrangement.scratch, I64)
        fill = constant(-1, _BYTE), size, constant(False, BOOL)
        self.w.call("llvm.memset.p0.i64", "void", f"ptr {SCRATCH}", *fill)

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
        stride = self.arrangement.strides.get(op)
        if not index.lanes:
            x = self.read(buffer, index)
        elif stride and not (stride.apart and buffer.size <= FEW):
            x = self.strided.load(buffer, self._first(op), dtype, stride)
        elif found := self._looked_up(buffer, index):
            x = found
        elif buffer.size <= FEW:
            x = w.splat(self.read(buffer, constant(0, I32)), index.lanes)
            for k in range(1, buffer.size):
                other = w.splat(self.read(buffer, constant(k, I32)), index.lanes)
                x = w.select(w.compare("eq", index, k), other, x)
        elif listed := self._listed(buffer, position):
            x = self.scattered.collect(*listed, dtype, index.lanes)
        else:
            x = self.scattered.gather(
                self.base(buffer), self._places(buffer, index), dtype
            )
        assert x.dtype == dtype
        return self._decode(buffer, x)

    def _looked_up(self, buffer: Value, index: Operand) -> Operand | None:
        if self.values.lanes(buffer):
            return None
        base, size, dtype = self.base(buffer), buffer.size or 0, self.dtype(buffer)
        vector_bytes = self.arrangement.vectors.bytes
        return self.scattered.look_up(base, size, index, dtype, vector_bytes)

    def _first(self, op: Op) -> str:
        return self._element(op.args[0], self.values.first(op.args[1]))

    def _listed(
        self, buffer: Value, position: Value
    ) -> tuple[str, Iterator[Operand]] | None:
        """A pointer, and each lane's offset as a scalar, if an array lists those."""
        values, shifts, source = self.values, [], position.op
        while source and source.code is Opcode.ADD and source.results[0].bounds:
            shift, moving = sorted(source.args, key=values.lanes)
            if values.lanes(shift) or bounds_of(moving)[0] < 0:
                return None
            shifts, source = [*shifts, shift], moving.op
        stride = source and self.arrangement.strides.get(source)
        if not (source and stride) or stride.seam or stride.swap or stride.strip:
            return None
        if values.lanes(buffer) or source.args[0] in self.changing:
            return None
        base, element = self.base(buffer), type_name(self.dtype(buffer))
        # Not `inbounds`: only the whole sum need be in the buffer.
        for shift in shifts:
            base = self.w.let(
                f"getelementptr {element}, ptr {base}, {values.get(shift)}"
            )
        places = self.strided.places(self._first(source), I32, stride)
        return base, (self.w.load(place, I32) for place in places)

    def store(self, op: Op, mask: Operand | None) -> None:
        w, values, (buffer, position, value) = self.w, self.values, op.args
        index, stride = values.get(position), self.arrangement.strides.get(op)
        x = self._encode(buffer, values.get(value, values.lanes(buffer) or index.lanes))
        self._check(buffer, index)
        assert buffer.size
        blended = value.op is not None and value.op.code is Opcode.SELECT
        strided, repeated = self.strided, self.strided.piece.repeated
        if not index.lanes:
            self._put(x, self._element(buffer, index), mask, blended)
        elif stride and buffer not in strided.held and strided.is_dense(stride):
            # A mask is in the loop's order, so it is applied before the lanes move.
            if mask and stride.step < 0:
                old = strided.load(buffer, self._first(op), x.dtype, stride)
                x, mask, blended = values.blend(mask, x, old), None, True
            put = partial(self._put, mask=mask, blended=blended or repeated > 0)
            strided.store_dense(self._first(op), stride, x, put)
        elif stride and not mask:
            strided.store(buffer, self._first(op), stride, x)
        elif values.lanes(buffer) and buffer.size <= FEW:
            for k in range(buffer.size):
                hit = values.both(mask, values.held(w.compare("eq", index, k)))
                self.write(buffer, constant(k, I32), x, hit)
        else:
            if mask:
                index = values.blend(mask, index, index.like(buffer.size))
            places = self._places(buffer, index)
            if repeated and not values.lanes(buffer):
                fresh = range(repeated, x.lanes)
                places, x = w.shuffle(places, None, fresh), w.shuffle(x, None, fresh)
            self.scattered.scatter(self.base(buffer), places, x)

    def copy(self, op: Op, mask: Operand | None) -> None:
        w, (target, source) = self.w, op.args
        lanes, size = self.values.lanes(target), target.size or 0
        if not lanes:
            self.copy_whole(target, source)
            return

        def step(index: Operand, _: list[Operand]) -> None:
            x = self.read(source, index)
            if not x.lanes:
                x = self._encode(target, self._decode(source, w.splat(x, lanes)))
            self.write(target, index, x, mask)

        structure.count(w, constant(0, I32), constant(size, I32), step)

    def copy_whole(self, target: Value, source: Value) -> None:
        """Between buffers that have no lanes."""
        self.copy_bytes(self.base(target), self.base(source), target)

    def copy_bytes(self, target: str, source: str, buffer: Value) -> None:
        size = constant((buffer.size or 0) * buffer.dtype.itemsize, I64)
        self.w.globals["memcpy"] = (
            "declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)"
        )
        operands = f"ptr {target}, ptr {source}, {size}, i1 0"
        self.w.do(f"call void @llvm.memcpy.p0.p0.i64({operands})")
