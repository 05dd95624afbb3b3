"""Writes a graph as text."""

from collections.abc import Iterator, Sequence
from textwrap import shorten

from .nodes import Graph, Var


def show_graph(graph: Graph) -> str:
    """A line for each node. A variable has its type where it first appears."""
    names: dict[Var, str] = {}

    def name(var: Var) -> str:
        if var in names:
            return names[var]
        kind = f"{var.dtype}{list(var.shape)}"
        if var.const is not None:
            return f"{kind}({shorten(str(var.const), 40)})"
        names[var] = f"%{len(names)}"
        return f"{names[var]}: {kind}"

    def listed(variables: Sequence[Var]) -> str:
        return ", ".join(map(name, variables))

    def lines(graph: Graph, indent: str) -> Iterator[str]:
        yield f"{indent}with {listed(graph.ins)}"
        for node in graph.nodes:
            inner = [p for p in node.params.values() if isinstance(p, Graph)]
            params = [
                f"{k}={p}" for k, p in node.params.items() if type(p) is not Graph
            ]
            call = f"{node.name}[{shorten(', '.join(params), 200)}] {listed(node.ins)}"
            yield f"{indent}{listed(node.outs)} = {call}"
            for body in *inner, *node.bodies:
                yield from lines(body, indent + "  ")
        yield f"{indent}yield {listed(graph.outs)}"

    return "\n".join(lines(graph, ""))
