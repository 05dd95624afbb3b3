"""Follows floats through the nodes that pass them on without arithmetic."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ...graph.nodes import Graph, Node, Var, nodes_in

SUMS = {
    *("add", "add_any", "sub", "multiply_add", "fma", "fmuladd", "reduce_sum"),
    *("cumsum", "pair_sums", "dot_general", "conv_general_dilated", "sweep"),
}
_ARITHMETIC = SUMS | {
    *("mul", "div", "rem", "square", "integer_pow", "sqrt", "floor", "ceil", "round"),
    *("sign", "max", "min", "clamp", "reduce_prod", "reduce_max", "reduce_min"),
    *("cumprod", "cummax", "cummin", "scalar", "routine"),
}


def floats(variables: Iterable[Var]) -> list[Var]:
    return [var for var in variables if var.kind in ("f", "c") and var.size]


def computes(node: Node) -> bool:
    """Whether a node does arithmetic on floats. An unknown one is taken not to."""
    if node.name == "convert_element_type":
        (x,), (out,) = node.ins, node.outs
        widths = {var.dtype.itemsize // (1 + (var.kind == "c")) for var in (x, out)}
        return bool(floats([x])) and len(widths) > 1
    return node.name in _ARITHMETIC or bool(node.params.get("update_jaxpr"))


def _passed_on(node: Node) -> Iterator[tuple[Var, Iterable[Var]]]:
    """Variables, each with those whose elements it may hold unchanged."""
    if node.name in ("scan", "while"):
        step, carries = node.bodies[-1], node.params["carries"]
        for k, (inner, first) in enumerate(zip(step.ins, node.ins)):
            yield inner, [first, step.outs[k]] if k < carries else [first]
        surely_runs = node.params.get("length", 0) > 0
        for k, (out, last) in enumerate(zip(node.outs, step.outs)):
            yield out, [last] if surely_runs or k >= carries else [last, node.ins[k]]
    elif node.name == "cond":
        yield from zip(node.outs, zip(*(body.outs for body in node.bodies)))
    elif node.name == "guard":
        yield from zip(node.outs, zip(node.ins[2:]))
    elif node.name.startswith("scatter") and computes(node):
        yield node.outs[0], node.ins[:1]  # in the places that no update reaches
    elif not computes(node) and node.name != "bitcast_convert_type":
        yield from ((out, node.ins) for out in node.outs)


class Moves:
    def __init__(self, graph: Graph) -> None:
        self.sources: dict[Var, list[Var]] = defaultdict(list)
        for node in nodes_in(graph):
            for var, sources in _passed_on(node):
                if floats([var]):
                    self.sources[var] += floats(sources)

    def behind(self, variables: Iterable[Var]) -> list[Var]:
        """The variables, and all whose elements may be moved into them."""
        found = list(dict.fromkeys(variables))
        seen = set(found)
        for var in found:
            fresh = dict.fromkeys(v for v in self.sources[var] if v not in seen)
            seen.update(fresh)
            found += fresh
        return found
