"""Lowers a whole member: its arguments, its graph and its results."""

from collections.abc import Sequence

import numpy as np

from ..graph.nodes import Graph, Var, part_dtypes
from ..graph.rewrites.rolls import view_rolls
from ..ir import BOOL, Element, Mode, Opcode, Program, Value, parts_of
from . import indices
from .arrays import SMALL, Array, Lazy, Stored, element_of
from .constants import hide_chance_constants
from .context import Context
from .fusion import plan_fusion
from .indices import Index
from .invariants import find_invariants
from .loops import each, in_memory
from .pairs import join_pair_sums
from .portable.nans import settle_nans
from .portable.underflow import exposed_products
from .products.swaps import swap_transposed_products
from .products.sweeps import join_sweeps

# Outside a kernel, the parts of a key or a complex number lie side by side, and a
# bool is a byte.
_BYTE = np.dtype(np.uint8)


def _argument(cx: Context, var: Var, position: int, member: Value | None) -> Array:
    if var.size == 0:
        return cx.zeros(var)
    if var.const is not None:
        return cx.constant(var.const, var.shape, var.dtype)
    dtypes = part_dtypes(var.dtype)
    code, args = (Opcode.READ, [member]) if member else (Opcode.SHARED, [])
    held = _BYTE if var.dtype == BOOL else dtypes[0]
    memory = cx.b.pure(code, args, held, var.size * len(dtypes), position)
    # Then XLA's own row serves as the array, with no copy.
    if dtypes == (held,):
        return Stored(cx.b, var.shape, var.dtype, [memory])
    words = Stored(cx.b, (*var.shape, len(dtypes)), held, [memory])

    def get(index: Index) -> Element:
        parts = [words.get((*index, k)) for k in range(len(dtypes))]
        return element_of([cx.b.convert(part, dtypes[0]) for part in parts])

    return Lazy(cx.b, var.shape, var.dtype, get, False, 1)


def _result(array: Array) -> Value:
    b, dtypes = array.b, part_dtypes(array.dtype)
    held = _BYTE if array.dtype == BOOL else dtypes[0]
    if dtypes == (held,):
        return in_memory(array).parts[0]

    def step(index: Index, carries: list[Value]) -> list[Value]:
        (memory,) = carries
        first = indices.times(b, indices.ravel(b, index, array.shape), len(dtypes))
        for k, part in enumerate(parts_of(array.get(index))):
            at = indices.as_value(b, indices.add(b, first, k))
            memory = b.store(memory, at, b.convert(part, held))
        return [memory]

    empty = b.undefined(held, array.size * len(dtypes))
    unrolled = SMALL if array.size <= SMALL else 4
    return each(b, array.shape, [empty], step, unrolled=unrolled)[0]


def lower(
    graph: Graph, mapped: Sequence[bool], mode: Mode, vector_bytes: int = 32
) -> Program:
    # First, since what follows depends on the mode, and this decides bits.
    hide_chance_constants(graph)
    swap_transposed_products(graph)
    join_sweeps(graph)
    join_pair_sums(graph)
    settle_nans(graph)
    view_rolls(graph, mode == "within")
    cx = Context(mode, vector_bytes)
    if not cx.core.flushes_late:
        cx.exposed = exposed_products(graph)
    cx.invariants = find_invariants(graph, mapped)
    cx.often = plan_fusion(graph, mode == "within", cx.invariants.hoisted)

    def body(member: Value) -> None:
        cx.member = member
        args = [
            _argument(cx, var, position, member if mapped[position] else None)
            for position, var in enumerate(graph.ins)
        ]
        for position, array in enumerate(cx.run(graph, args)):
            if array.size:
                cx.b.effect(Opcode.WRITE, [member, _result(array)], position)

    cx.b.members(body)
    return Program(cx.b.root, len(graph.ins), len(graph.outs), cx.errors, mode)
