"""Dot products and small matrix products."""

from collections.abc import Sequence
from math import prod

from ..graph.nodes import Node
from ..ir import Value
from ..lowering import indices
from ..lowering.arrays import SMALL, Array, Scalars, Stored, part_dtypes
from ..lowering.context import Context, rule
from ..lowering.indices import Index, all_indices
from ..lowering.loops import LONG, each, fold, in_memory
from .elementwise import binary

# Results that are summed side by side, so that they share their operands' loads.
_TILE = 4
_MOST_COPIED = 2**23  # elements, for each thread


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
    if cx.mode != "within" or not isinstance(x, Stored) or len(x.shape) != 2:
        return x
    in_loop = len(cx.b.stack) - 1 > max(x.parts[0].block.depth, 1)
    if not (in_loop and x.shape[0] >= LONG > x.shape[1] > 1 and x.size <= _MOST_COPIED):
        return x
    key = (x.parts[0], x.shape)
    if key not in cx.copies or not cx.copies[key].parts[0].block.open:
        cx.copies[key] = in_memory(x.view(x.shape[::-1], lambda i: x.get(i[::-1])))
    columns = cx.copies[key]
    return columns.view(x.shape, lambda index: columns.get(index[::-1]))


@rule("dot_general", access="compute", rereads=_rereads, sequential=_is_short)
def _dot(cx: Context, node: Node, left: Array, right: Array) -> Array:
    b, (out,) = cx.b, node.outs
    (dtype,) = part_dtypes(out.dtype)
    left, right = _by_columns(cx, left), _by_columns(cx, right)
    contracted, batch = node.params["dimension_numbers"]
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
        return [binary(b, "add", x, y) for x, y in zip(totals, others)]

    def sums(results: Sequence[Index]) -> list[Value]:
        def step(summed: Index, totals: list[Value]) -> list[Value]:
            pairs = [(operand(0, i, summed), operand(1, i, summed)) for i in results]
            if dtype.kind == "f":
                return [b.op("fma", *pair, total) for pair, total in zip(pairs, totals)]
            return add(totals, [binary(b, "mul", *pair) for pair in pairs])

        zeros = [b.const(0, dtype)] * len(results)
        return fold(
            b, inner, zeros, step, add, out.size > SMALL and cx.mode != "within"
        )

    if out.size <= SMALL:
        return Scalars(b, out.shape, out.dtype, sums(all_indices(out.shape)))
    if prod(inner) <= SMALL:
        return cx.computed(out, lambda index: sums([index])[0], left, right)

    # Rows are tiled where there are any, which leaves the columns to be vectorised.
    axes = [a for a, n in enumerate(out.shape) if n > 1]
    rows = [a for a in axes[:-1] if a >= len(batch[0]) and out.shape[a] >= _TILE]
    axis = (rows or axes)[-1]
    tiles, rest = divmod(out.shape[axis], _TILE)
    result = Stored.empty(b, out.shape, out.dtype)
    for count, width, start in ((tiles, _TILE, 0), (min(rest, 1), rest, tiles * _TILE)):

        def tile(
            index: Index, parts: list[Value], width: int = width, start: int = start
        ) -> list[Value]:
            first = indices.add(b, indices.times(b, index[axis], width), start)
            places = [
                (*index[:axis], indices.add(b, first, k), *index[axis + 1 :])
                for k in range(width)
            ]
            stored = Stored(b, out.shape, out.dtype, parts)
            for place, total in zip(places, sums(places)):
                stored = stored.set(place, total)
            return stored.parts

        grid = (*out.shape[:axis], count, *out.shape[axis + 1 :])
        result = result.holding(each(b, grid, result.parts, tile, unrolled=1))
    return result
