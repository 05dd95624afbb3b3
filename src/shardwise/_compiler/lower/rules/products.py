"""Dot products and small matrix products."""

from collections.abc import Sequence
from math import prod

import numpy as np
from jax import lax

from shardwise._jaxpr.types import Aval

from ...graph.nodes import Node, part_dtypes
from ...ir import Opcode, Value
from ...registry import ANY_ORDER, Advice, harmless, in_own_precision
from .. import indices
from ..arrays import SMALL, Array, Scalars, Stored
from ..context import Context
from ..indices import Index, all_indices
from ..layouts import copying_cost, innermost, is_invariant
from ..loops import LONG, each, fold
from ..rule import Access, rule
from .arithmetic import binary

# Results that are summed side by side, so that they share their operands' loads.
_TILE = 4
_LANES = 16  # A guess is enough: it only weighs one layout against another.
_THICK, _WIDE = 48, 192
_LIMIT = f"One of its three sizes under {_THICK}, and two under {_WIDE}"


def _free_axes(node: Node, side: int) -> list[int]:
    contracted, batch = node.params["dimension_numbers"]
    taken = (*contracted[side], *batch[side])
    return [axis for axis in range(len(node.ins[side].shape)) if axis not in taken]


def _rereads(node: Node) -> list[int]:
    if node.outs[0].size <= SMALL:
        return []  # All results are summed in one loop.
    return [
        1 - side
        for side in (0, 1)
        if any(node.ins[side].shape[axis] > 1 for axis in _free_axes(node, side))
    ]


def _is_short(node: Node) -> bool:
    (contracted, _), _ = node.params["dimension_numbers"]
    return all(node.ins[0].shape[axis] < LONG for axis in contracted)


def _by_columns(cx: Context, x: Array) -> Array:
    """A tall matrix that a loop reads again and again, laid out for vectors of rows."""
    if len(x.shape) != 2 or not is_invariant(cx, x):
        return x
    short, long = sorted(x.shape)
    return innermost(cx, x, x.shape.index(long)) if long >= LONG > short > 1 else x


def _laid_out(
    cx: Context, node: Node, operands: list[Array]
) -> tuple[int | None, list[Array]]:
    """Within one member: the result's axis that fills the lanes, and operands to suit.

    None means that the lanes are the partial sums of one result.
    """
    (out,), (contracted, batch) = node.outs, node.params["dimension_numbers"]
    inner = [operands[0].shape[axis] for axis in contracted[0]]
    if min(out.size, prod(inner)) <= SMALL:
        return None, [_by_columns(cx, x) for x in operands]
    options: list[tuple[float, int | None, dict[int, int]]] = []
    if inner[-1] >= LONG:
        work = out.size * (2 * prod(inner) / _LANES + 2 * _LANES)
        options.append((work, None, {side: contracted[side][-1] for side in (0, 1)}))
    sources = [(side, axis) for side in (0, 1) for axis in _free_axes(node, side)]
    for position, (side, axis) in enumerate(sources, len(batch[0])):
        length = out.shape[position]
        work = out.size / length * -(-length // _LANES) * prod(inner)
        scattered = prod(out.shape[position + 1 :]) > 1
        options.append((work + 2 * out.size * scattered, position, {side: axis}))

    def total(option: tuple[float, int | None, dict[int, int]]) -> float:
        moves = option[2].items()
        return option[0] + sum(copying_cost(cx, operands[k], a) for k, a in moves)

    _, along, axes = min(options, key=total, default=(0, None, {}))
    return along, [
        innermost(cx, x, axes[side]) if side in axes else x
        for side, x in enumerate(operands)
    ]


def _sum_type(node: Node) -> np.dtype:
    """As in XLA, operands are widened first, but a narrower result is rounded last."""
    (left, right), (out,) = node.ins, node.outs
    narrows = out.kind != "f" or out.dtype.itemsize < left.dtype.itemsize
    wide = left if left.kind == "f" and left.dtype == right.dtype and narrows else out
    return part_dtypes(wide.dtype)[0]


def _too_large(
    *operands: Aval, dimension_numbers: lax.DotDimensionNumbers
) -> str | None:
    contracted, batch = dimension_numbers
    rows, columns = (
        prod(n for axis, n in enumerate(x.shape) if axis not in (*inner, *outer))
        for x, inner, outer in zip(operands, contracted, batch)
    )
    depth = prod(operands[0].shape[axis] for axis in contracted[0])
    least, middle, _ = sorted((rows, columns, depth))
    if least >= _THICK or middle >= _WIDE:
        return f"XLA is faster at a matrix product of {rows} x {depth} x {columns}"
    return None


@rule(
    "dot_general",
    access=Access.COMPUTE,
    rereads=_rereads,
    sequential=_is_short,
    advice=Advice(_too_large, _LIMIT),
    accepts=harmless(
        "preferred_element_type",
        "out_sharding",
        precision=in_own_precision,
        reduction_order=ANY_ORDER,
    ),
)
def _dot(
    cx: Context,
    node: Node,
    left: Array,
    right: Array,
    *,
    dimension_numbers: lax.DotDimensionNumbers,
) -> Array:
    b, (out,) = cx.b, node.outs
    dtype = _sum_type(node)
    along = None
    if cx.mode == "within":
        along, (left, right) = _laid_out(cx, node, [left, right])
    contracted, batch = dimension_numbers
    free = [_free_axes(node, 0), _free_axes(node, 1)]
    inner = [left.shape[axis] for axis in contracted[0]]

    def operand(side: int, result: Index, summed: Index) -> Value:
        first = len(batch[0]) + side * len(free[0])
        positions = dict(zip(batch[side], result)) | dict(
            zip(free[side], result[first:])
        )
        positions.update(zip(contracted[side], summed))
        index = tuple(positions[axis] for axis in range(len(positions)))
        return b.convert((left, right)[side].get(index), dtype)

    def add(totals: list[Value], others: list[Value]) -> list[Value]:
        return [binary(b, Opcode.ADD, x, y) for x, y in zip(totals, others)]

    def sums(results: Sequence[Index]) -> list[Value]:
        def step(summed: Index, totals: list[Value]) -> list[Value]:
            pairs = [(operand(0, i, summed), operand(1, i, summed)) for i in results]
            if dtype.kind == "f":
                return [
                    b.op(Opcode.FMA, *pair, total) for pair, total in zip(pairs, totals)
                ]
            return add(totals, [binary(b, Opcode.MUL, *pair) for pair in pairs])

        zeros = [b.const(0, dtype)] * len(results)
        # Partial sums would go through memory for each of many results.
        by_ways = out.size > SMALL and (cx.mode != "within" or along is not None)
        totals = fold(b, inner, zeros, step, add, by_ways)
        return [b.convert(total, *part_dtypes(out.dtype)) for total in totals]

    if out.size <= SMALL:
        return Scalars(b, out.shape, out.dtype, sums(all_indices(out.shape)))
    if prod(inner) <= SMALL:
        return cx.computed(out, lambda index: sums([index])[0], left, right)

    # Rows are tiled where there are any, which leaves the columns to be vectorised.
    order = sorted(range(len(out.shape)), key=lambda a: a == along)
    axes = [a for a in order if out.shape[a] > 1]
    rows = [a for a in axes[:-1] if a >= len(batch[0]) and out.shape[a] >= _TILE]
    axis = (rows or axes)[-1]
    most = 1 if axis == along else _TILE
    tiles, rest = divmod(out.shape[axis], most)
    result = Stored.empty(b, out.shape, out.dtype)
    for count, width, start in ((tiles, most, 0), (min(rest, 1), rest, tiles * most)):

        def tile(
            trip: Index, parts: list[Value], width: int = width, start: int = start
        ) -> list[Value]:
            index = [trip[order.index(a)] for a in range(len(order))]
            first = indices.add(b, indices.times(b, index[axis], width), start)
            places = [
                (*index[:axis], indices.add(b, first, k), *index[axis + 1 :])
                for k in range(width)
            ]
            stored = Stored(b, out.shape, out.dtype, parts)
            for place, total in zip(places, sums(places)):
                stored = stored.set(place, total)
            return stored.parts

        grid = [count if a == axis else out.shape[a] for a in order]
        result = result.holding(each(b, grid, result.parts, tile, unrolled=1))
    return result
