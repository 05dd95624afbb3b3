"""Applies a function to each element: one that writes IR, or a graph of scalars."""

from collections.abc import Callable, Sequence
from functools import partial

from ...graph.nodes import Graph, Node, nodes_in
from ...ir import Element
from ..arrays import SMALL, Array, Scalars, element_of, is_unrolled, remember
from ..context import Context
from ..indices import Index
from ..loops import in_memory
from ..portable.underflow import flushed_late
from ..rule import RULES, Access, rule

_SLOW = {"div": 6, "sqrt": 6, "rem": 20, "integer_pow": 2}  # in operations


def _elementwise(
    cx: Context,
    node: Node,
    compute: Callable[[Index], Element],
    operands: Sequence[Array],
    work: int,
) -> Array:
    (out,) = node.outs
    # A draw depends on each element's position too, so equal keys still have an axis.
    maps = RULES[node.name].access is Access.MAP
    varied = [x for x in operands if x.size > 1 and (x.only is None or not maps)]
    if out.size > SMALL and not varied and maps:
        only = compute((0,) * len(out.shape))
        result = cx.free(out, lambda index: only)
        result.only = only
        return result
    result = cx.computed(out, compute, *operands, work=work)
    # One long loop in place of short rows matters only where their trips are lanes.
    linear = all(x.linear and x.shape == out.shape for x in varied)
    result.linear = linear and cx.mode == "within"
    return result


def mapped(
    cx: Context, node: Node, function: Callable[..., Element], *operands: Array
) -> Array:
    """`function` of the operands' elements, which are broadcast as in `lax`."""
    (out,) = node.outs
    if not out.shape:
        return Scalars(cx.b, (), out.dtype, [function(*[x.get(()) for x in operands])])

    def compute(index: Index) -> Element:
        return function(*[x.broadcast_get(index) for x in operands])

    return _elementwise(cx, node, compute, operands, _SLOW.get(node.name, 1))


def _mapping(
    function: Callable[..., Element],
    cx: Context,
    node: Node,
    *operands: Array,
    **params: object,
) -> Array:
    compute = partial(function, cx.b, node, **params)
    if node in cx.exposed:
        late = partial(flushed_late, cx.b, gradual=cx.core.may_be_gradual)
        return mapped(cx, node, lambda *xs: late(compute(*xs)), *operands)
    return mapped(cx, node, compute, *operands)


# Registers `function(builder, node, *elements, **params)`.
on_elements = partial(rule, adapter=_mapping, access=Access.MAP)


@rule("scalar", access=Access.MAP, on=None)
def _scalar(cx: Context, node: Node, *operands: Array, function: Graph) -> list[Array]:
    def compute(index: Index) -> list[Element]:
        return cx.apply(function, [x.broadcast_get(index) for x in operands])

    return spread(cx, node, compute, *operands)


def spread(
    cx: Context, node: Node, compute: Callable[[Index], list[Element]], *operands: Array
) -> list[Array]:
    """A node's results, from a function that gives an element, or word, of each."""
    shared = remember(cx.b, compute)
    if len(node.outs) == 1:
        inner = nodes_in(node.params["function"])
        length, work = len(inner), sum(_SLOW.get(n.name, 1) for n in inner)
        whole = lambda index: element_of(shared(index))
        array = _elementwise(cx, node, whole, operands, work)
        # A long function gets a loop even when its array is small.
        looped = array.size <= SMALL and not is_unrolled(array.size, length)
        return [in_memory(array) if looped else array]
    return [
        cx.computed(out, lambda index, k=k: shared(index)[k], *operands)
        for k, out in enumerate(node.outs)
    ]
