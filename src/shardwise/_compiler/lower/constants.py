"""Decides which operands may count as constants, where that changes a result's bits.

Dividing by a constant becomes a product. Adding 0, multiplying by 1 and a maximum with
-inf are dropped, which spares -0 and subnormals. But an element of a large array is a
constant only where its loop is unrolled and the array is lazy, and both depend on the
mode. Whether an input is compiled in depends on the caller.
"""

from ..graph.nodes import Graph, Node, Var, nodes_in
from ..graph.rewrites.dead_code import dependents
from .arrays import SMALL
from .rule import RULES, Access

_ARITHMETIC = {
    *("add", "add_any", "sub", "mul", "div", "multiply_add", "fma", "fmuladd"),
    *("max", "min", "clamp", "reduce_sum", "reduce_prod", "reduce_max", "reduce_min"),
    *("cumsum", "cumprod", "cummax", "cummin"),
}
_SCATTERS = {"scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"}
# On floats, these give no constant unless all their operands are constants.
_STRICT = _ARITHMETIC | {"dot_general", "neg", "abs", "sqrt", "square"}


def _repeats(nodes: list[Node]) -> set[Var]:
    """The views of a single element, which are the same at every index."""
    found = {var for node in nodes for var in node.ins if var.size == 1}
    for node in nodes:
        if RULES[node.name].access is Access.VIEW and node.ins[0] in found:
            found.update(node.outs)
    return found


def _find_variables(graph: Graph, found: set[Var]) -> None:
    """Adds arrays of which no element is a constant in any mode."""
    for node in graph.nodes:
        # A scan of one step gets no loop, so its carries may be constants.
        if node.name == "while" or (node.name == "scan" and node.params["length"] > 1):
            step, count = node.bodies[-1], node.params["carries"]
            carried = zip(step.ins[:count], step.outs)
            found.update(x for x, out in carried if x is not out and x.kind == "f")
        for body in node.bodies:
            _find_variables(body, found)
        varies = [var.size > 0 and var in found for var in node.ins]
        floats = all(var.kind == "f" for var in (*node.ins, *node.outs))
        strict = node.name in _STRICT or (node.name == "scalar" and len(varies) == 1)
        is_view = RULES[node.name].access is Access.VIEW
        if (is_view and varies[0]) or (floats and strict and any(varies)):
            found.update(node.outs)


def hide_chance_constants(graph: Graph) -> None:
    nodes = nodes_in(graph)
    repeats, variables = _repeats(nodes), {v for v in graph.ins if v.const is None}
    _find_variables(graph, variables)
    roots = [
        v for node in nodes for v in node.ins if v.size > SMALL and v not in repeats
    ]
    # An input is compiled in only if its caller happened to have its value.
    roots += [v for v in graph.ins if v.const is not None]
    unsure = dependents(graph, roots, stops=variables)
    for node in nodes:
        if node.name in _ARITHMETIC or node.name in _SCATTERS or node.name == "scalar":
            looped = node.outs[0].size > SMALL
            # A scatter's large target is updated in place, and has no constants there.
            first = int(looped and node.name in _SCATTERS)
            node.hidden = tuple(
                position
                for position, var in enumerate(node.ins[first:], first)
                if var.kind in ("f", "c") and var not in variables
                if var in unsure or (looped and var not in repeats)
            )
