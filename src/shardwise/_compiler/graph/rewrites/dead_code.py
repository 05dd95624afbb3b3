"""Finds what depends on what, and drops what no result needs."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import compress

from ..nodes import LOOPS, Graph, Node, Var, graphs_in, nodes_in


def _dependencies(graph: Graph) -> dict[Var, list[Var]]:
    needs: dict[Var, list[Var]] = defaultdict(list)
    for node in nodes_in(graph):
        if node.name in LOOPS:
            step, count = node.bodies[-1], node.params["carries"]
            for i, (param, operand) in enumerate(zip(step.ins, node.ins)):
                needs[param] += [operand, step.outs[i]] if i < count else [operand]
            for i, out in enumerate(node.outs):
                needs[out].append(step.ins[i] if i < count else step.outs[i])
                if node.name == "while":
                    needs[out] += node.bodies[0].outs
        elif node.name == "cond":
            for i, out in enumerate(node.outs):
                needs[out] = [*node.ins, *(body.outs[i] for body in node.bodies)]
        elif node.name == "guard":
            # The check lives as long as any value that passes through it.
            for out, operand in zip(node.outs, node.ins[2:]):
                needs[out] = [*node.ins[:2], operand]
        else:
            for out in node.outs:
                needs[out] = node.ins
    return needs


def _reachable(roots: list[Var], edges: dict[Var, list[Var]]) -> set[Var]:
    found, pending = set(), list(roots)
    while pending:
        var = pending.pop()
        if var not in found:
            found.add(var)
            pending += edges.get(var, ())
    return found


def _trim(node: Node, live: set[Var]) -> None:
    kept = [out in live for out in node.outs]
    if node.name in LOOPS:
        step, count = node.bodies[-1], node.params["carries"]
        used = [param in live for param in step.ins]
        # A carry that only the step reads must still come out of each trip.
        kept[:count] = used[:count]
        node.params = {**node.params, "carries": sum(used[:count])}
        node.ins = list(compress(node.ins, used))
        step.outs = list(compress(step.outs, kept))
        for body in node.bodies:
            body.ins = list(compress(body.ins, used))
    elif node.name == "cond":
        for body in node.bodies:
            body.outs = list(compress(body.outs, kept))
    elif node.name == "guard":
        node.ins = [*node.ins[:2], *compress(node.ins[2:], kept)]
    else:
        return
    node.outs = list(compress(node.outs, kept))


def _heard(graph: Graph) -> Iterator[Var]:
    """What calls to the host take, and what decides whether they are made."""
    for node in (node for node in graph.nodes if node.calls):
        if node.name == "while":
            yield from node.bodies[0].outs
        elif node.name != "scan":
            yield from node.ins
        for body in node.bodies:
            yield from _heard(body)


def remove_dead_code(graph: Graph) -> None:
    """Drops what no result or call needs. As in JAX, an unused `error_if` goes too."""
    live = _reachable([*graph.outs, *_heard(graph)], _dependencies(graph))
    for inner in graphs_in(graph):
        inner.nodes = [n for n in inner.nodes if n.calls or not live.isdisjoint(n.outs)]
        for node in inner.nodes:
            _trim(node, live)


def dependents(graph: Graph, roots: list[Var], stops: set[Var]) -> set[Var]:
    """`roots` and all that may depend on them, except by way of `stops`."""
    users: dict[Var, list[Var]] = defaultdict(list)
    for var, sources in _dependencies(graph).items():
        for source in () if var in stops else sources:
            users[source].append(var)
    return _reachable([var for var in roots if var not in stops], users)
