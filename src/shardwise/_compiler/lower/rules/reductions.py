"""Reductions and running totals along axes."""

from collections.abc import Sequence
from math import prod

import numpy as np

from ...graph.nodes import Node, part_dtypes
from ...ir import INDEX, Builder, Opcode, Value
from ...ir.bounds import limits
from ...registry import ANY_ORDER, harmless
from .. import indices
from ..arrays import SMALL, Array, Stored
from ..context import Context
from ..indices import Index, Position
from ..loops import LONG, each, fold
from ..rule import Access, rule
from .arithmetic import binary
from .comparisons import compare

_OPERATIONS = {
    "sum": Opcode.ADD,
    "prod": Opcode.MUL,
    "max": Opcode.MAX,
    "min": Opcode.MIN,
    "and": Opcode.AND,
    "or": Opcode.OR,
    "xor": Opcode.XOR,
}
_FEW_VECTORS = 48


def _identity(b: Builder, code: Opcode, dtype: np.dtype) -> Value:
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else limits(dtype)
    numbers = {Opcode.MUL: 1, Opcode.AND: -1, Opcode.MAX: low, Opcode.MIN: high}
    return b.const(numbers.get(code, 0), dtype)


def _is_short(node: Node) -> bool:
    return all(node.ins[0].shape[axis] < LONG for axis in node.params["axes"])


def _merge(kept: Index, reduced: Index, axes: Sequence[int]) -> Index:
    sources = (iter(kept), iter(reduced))
    return tuple(next(sources[a in axes]) for a in range(len(kept) + len(reduced)))


@rule(
    *("reduce_sum", "reduce_prod", "reduce_max", "reduce_min"),
    *("reduce_and", "reduce_or", "reduce_xor"),
    access=Access.COMPUTE,
    sequential=_is_short,
    accepts=harmless("out_sharding", reduction_order=ANY_ORDER),
)
def _reduce(cx: Context, node: Node, x: Array, *, axes: Sequence[int]) -> Array:
    b, axes = cx.b, sorted(axes)
    code = _OPERATIONS[node.name.removeprefix("reduce_")]
    shape = [x.shape[axis] for axis in axes]
    identity = _identity(b, code, *part_dtypes(x.dtype))

    # Where the order cannot matter, a shorter axis is worth vectorising.
    any_order = code in (Opcode.MAX, Opcode.MIN) or x.dtype.kind != "f"
    long = _FEW_VECTORS if any_order and cx.mode == "within" else LONG

    def combine(left: list[Value], right: list[Value]) -> list[Value]:
        # Only a sum's identity can change a value: it turns -0.0 into 0.0.
        if left[0] is identity and code is not Opcode.ADD:
            return right
        return [binary(b, code, left[0], right[0])]

    def compute(kept: Index) -> Value:
        def step(reduced: Index, totals: list[Value]) -> list[Value]:
            return combine(totals, [x.get(_merge(kept, reduced, axes))])

        if prod(shape) == 1:  # XLA makes this a reshape, so a -0.0 stays.
            total = x.get(_merge(kept, (0,) * len(axes), axes))
        else:
            (total,) = fold(b, shape, [identity], step, combine, long=long)
        # Within one member `x` is in memory, where no constant shows. Modes must agree.
        by_chance = isinstance(total.const, float) and x.size > SMALL
        return b.opaque(total) if by_chance else total

    return cx.computed(node.outs[0], compute, x)


@rule(
    "argmax",
    "argmin",
    access=Access.COMPUTE,
    sequential=lambda node: True,
    accepts=harmless("index_dtype"),
)
def _argument(cx: Context, node: Node, x: Array, *, axes: Sequence[int]) -> Array:
    b, (out,) = cx.b, node.outs
    size, largest = x.shape[axes[0]], node.name == "argmax"
    worst = _identity(b, Opcode.MAX if largest else Opcode.MIN, *part_dtypes(x.dtype))

    def compute(kept: Index) -> Value:
        def step(index: Index, best: list[Value]) -> list[Value]:
            value = x.get(_merge(kept, index, axes))
            # The first NaN wins: nothing beats one, and one is never "no better".
            no_better = compare(b, "le" if largest else "ge", value, best[0])
            wins = b.op(
                Opcode.AND, b.invert(no_better), compare(b, "eq", best[0], best[0])
            )
            position = indices.as_value(b, *index)
            return [b.select(wins, value, best[0]), b.select(wins, position, best[1])]

        start = [worst, b.const(0, INDEX)]
        best = each(b, (size,), start, step, independent=False, unrolled=SMALL)
        return b.convert(best[1], *part_dtypes(out.dtype))

    return cx.computed(out, compute, x)


@rule(
    "cumsum",
    "cumprod",
    "cummax",
    "cummin",
    access=Access.STORE,
    sequential=lambda node: True,
)
def _cumulative(
    cx: Context, node: Node, x: Array, *, axis: int, reverse: bool
) -> Array:
    b, (out,) = cx.b, node.outs
    code, size = _OPERATIONS[node.name.removeprefix("cum")], x.shape[axis]
    identity = _identity(b, code, *part_dtypes(x.dtype))

    def at(kept: Index, i: Position) -> Index:
        if reverse:
            i = indices.add(b, indices.times(b, i, -1), size - 1)
        return _merge(kept, (indices.known(i),), [axis])

    others = [n for a, n in enumerate(x.shape) if a != axis]
    if x.size <= SMALL:
        totals: dict[Index, Value] = {}
        for kept in indices.all_indices(others):
            total = identity
            for i in range(size):
                total = totals[at(kept, i)] = binary(b, code, total, x.get(at(kept, i)))
        return cx.computed(out, totals.__getitem__)

    empty = Stored.empty(b, x.shape, x.dtype)
    # A long sum restarts every so often from a base, which bounds its rounding error.
    stretch = 1 << (size.bit_length() // 2) if code is Opcode.ADD and size > 1024 else 0

    def row(kept: Index, parts: list[Value]) -> list[Value]:
        def step(i: Value, carries: list[Value]) -> list[Value]:
            memory, base, recent = carries
            total = recent = binary(b, code, recent, x.get(at(kept, i)))
            if stretch:
                total = binary(b, code, base, recent)
                restart = b.op(Opcode.EQ, b.op(Opcode.AND, i, stretch - 1), stretch - 1)
                base, recent = b.select(restart, (total, identity), (base, recent))
            (memory,) = empty.holding([memory]).set(at(kept, i), total).parts
            return [memory, base, recent]

        return b.loop(size, [*parts, identity, identity], step)[:1]

    return empty.holding(each(b, others, empty.parts, row))
