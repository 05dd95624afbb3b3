"""Finds the work that only the host sees, which must not change how the rest rounds.

A product that a print reads has two readers, but is fused with its sum as if it had
one. The print then gets a product of its own.
"""

from collections import Counter
from dataclasses import replace

from ..nodes import Graph, Var, nodes_in, use_counts
from .dead_code import remove_dead_code


def _muted(graph: Graph) -> Graph:
    nodes = [
        replace(node, bodies=list(map(_muted, node.bodies)), calls=False)
        for node in graph.nodes
    ]
    seen = {node.outs[0] for node in nodes if node.name == "observe"}
    return Graph(graph.ins, nodes, [var for var in graph.outs if var not in seen])


def _is_observed(graph: Graph) -> bool:
    return any(node.calls or node.name == "observe" for node in graph.nodes)


def felt_counts(graph: Graph) -> Counter[Var]:
    """As `use_counts`, but of the uses alone that bear on the member's results."""
    if _is_observed(graph):
        remove_dead_code(graph := _muted(graph))
    return use_counts(graph)


def mark_observers(graph: Graph) -> None:
    if _is_observed(graph):
        felt = felt_counts(graph)
        for node in nodes_in(graph):
            node.observes = not any(felt[var] for var in node.outs)
