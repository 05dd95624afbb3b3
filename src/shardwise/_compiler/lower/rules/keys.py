"""Keys and their words. The generators themselves are traced JAX functions."""

from math import prod

import numpy as np

from ...graph.nodes import Graph, Node
from ...ir import Element, parts_of
from ...registry import harmless
from .. import indices
from ..arrays import Array, Lazy, Scalars, element_of
from ..context import Context
from ..indices import Index, all_indices
from ..rule import Access, if_it_grows, rule
from .elementwise import spread

_WORD = np.dtype(np.uint32)


@rule("draw", access=Access.COMPUTE, rereads=if_it_grows, on=None)
def _draw(cx: Context, node: Node, keys: Array, *, function: Graph) -> list[Array]:
    """A split or a draw of bits. Each element needs only the key and its position."""
    b, rank = cx.b, len(keys.shape)

    def compute(index: Index) -> list[Element]:
        flat = indices.ravel(b, index[rank:], node.outs[0].shape[rank:])
        position = b.convert(indices.as_value(b, flat), _WORD)
        words = parts_of(keys.get(index[:rank]))
        return cx.apply(function, [*words, position])

    return spread(cx, node, compute, keys)


@rule("random_wrap", access=Access.VIEW, accepts=harmless("impl"))
def _wrap(cx: Context, node: Node, words: Array) -> Array:
    (out,) = node.outs
    inner = all_indices(words.shape[len(out.shape) :])

    def get(index: Index) -> Element:
        return element_of([words.get(index + word) for word in inner])

    return Lazy(cx.b, out.shape, out.dtype, get, words.costly, words.depth + 1)


@rule("random_unwrap", access=Access.VIEW)
def _unwrap(cx: Context, node: Node, keys: Array) -> Array:
    (out,), rank = node.outs, len(keys.shape)
    inner = out.shape[rank:]

    def get(index: Index) -> Element:
        words = list(parts_of(keys.get(index[:rank])))
        assert len(words) == prod(inner)
        return Scalars(cx.b, inner, _WORD, words).get(index[rank:])

    return Lazy(cx.b, out.shape, _WORD, get, keys.costly, keys.depth + 1)


@rule("member_index", access=Access.STORE)
def _member_index(cx: Context, node: Node) -> Array:
    return Scalars(cx.b, (), node.outs[0].dtype, [cx.member])
