"""Changes of dtype, and the parts of complex numbers."""

import numpy as np

from ...graph.nodes import Node, part_dtypes
from ...ir import BOOL, Builder, Element, Opcode, Value, parts_of
from ...registry import Numbers, harmless
from ..arrays import Array
from ..context import Context
from ..indices import Index, as_value
from ..rule import Access, rule
from .elementwise import mapped, on_elements


def convert(b: Builder, x: Element, dtype: np.dtype) -> Element:
    parts, dtypes = parts_of(x), part_dtypes(dtype)
    if dtype == BOOL and len(parts) == 2:
        return b.op(Opcode.OR, *(b.convert(part, BOOL) for part in parts))
    if len(dtypes) == 1:
        return b.convert(parts[0], dtypes[0])
    imaginary = parts[1] if len(parts) == 2 else b.const(0, dtypes[0])
    return b.convert(parts[0], dtypes[0]), b.convert(imaginary, dtypes[0])


@on_elements(
    "convert_element_type",
    on=Numbers.ANY,
    accepts=harmless("new_dtype", "weak_type", "sharding"),
)
def _convert(b: Builder, node: Node, x: Element) -> Element:
    return convert(b, x, node.outs[0].dtype)


@on_elements("complex", on=Numbers.ANY)
def _complex(b: Builder, node: Node, real: Value, imaginary: Value) -> Element:
    return real, imaginary


@on_elements("real", "imag", on=Numbers.ANY)
def _part(b: Builder, node: Node, x: Element) -> Value:
    return x[node.name == "imag"]


def _rereads(node: Node) -> tuple[int, ...]:
    return (0,) if node.ins[0].shape != node.outs[0].shape else ()


@rule(
    "bitcast_convert_type",
    access=Access.MAP,
    rereads=_rereads,
    accepts=harmless("new_dtype"),
)
def _bitcast(cx: Context, node: Node, x: Array) -> Array:
    b, (out,) = cx.b, node.outs
    (old,), (new,) = part_dtypes(x.dtype), part_dtypes(out.dtype)
    old_bits, new_bits = np.dtype(f"u{old.itemsize}"), np.dtype(f"u{new.itemsize}")

    # Between widths, a last axis holds the pieces, the least significant first.
    def piece(index: Index) -> Value:
        shift = b.convert(
            b.op(Opcode.MUL, as_value(b, index[-1]), 8 * new.itemsize), old_bits
        )
        bits = b.op(Opcode.LSHR, b.bitcast(x.get(index[:-1]), old_bits), shift)
        return b.bitcast(b.convert(bits, new_bits), new)

    def joined(index: Index) -> Value:
        bits = b.const(0, new_bits)
        for k in range(x.shape[-1]):
            part = b.convert(b.bitcast(x.get((*index, k)), old_bits), new_bits)
            bits = b.op(Opcode.OR, b.op(Opcode.SHL, part, 8 * old.itemsize * k), bits)
        return b.bitcast(bits, new)

    if old.itemsize == new.itemsize:
        return mapped(cx, node, lambda value: b.bitcast(value, new), x)
    return cx.computed(out, piece if new.itemsize < old.itemsize else joined, x)
