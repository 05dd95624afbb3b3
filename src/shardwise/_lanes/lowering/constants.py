"""Decides which operands may count as constants, where that changes a result's bits.

Dividing by a constant becomes a product, and adding a constant zero is dropped. But an
element of a large array is a constant only where its loop is unrolled and the array is
lazy, and both depend on the mode.
"""

from ..graph.nodes import Graph, Node, Var, graphs_in
from ..graph.simplify import dependents
from .arrays import SMALL
from .context import RULES

_SUMS = ("add", "add_any", "sub", "multiply_add")


def _repeats(nodes: list[Node]) -> set[Var]:
    """The views of a single element, which are the same at every index."""
    found = {var for node in nodes for var in node.ins if var.size == 1}
    for node in nodes:
        if RULES[node.name].access == "view" and node.ins[0] in found:
            found.update(node.outs)
    return found


def hide_chance_constants(graph: Graph) -> None:
    nodes = [node for inner in graphs_in(graph) for node in inner.nodes]
    repeats = _repeats(nodes)
    large = [v for node in nodes for v in node.ins if v.size > SMALL]
    # With the inputs among them, it never matters whether an input is compiled in.
    unsure = dependents(graph, [*graph.ins, *(v for v in large if v not in repeats)])
    for node in nodes:
        if node.name == "div" or node.name in _SUMS:
            looped = node.outs[0].size > SMALL
            node.hidden = tuple(
                position
                for position, var in enumerate(node.ins)
                if (looped and var not in repeats)
                or (node.name == "div" and var in unsure)
            )
