"""Decides which arrays stay lazy, and so fuse into the loop that reads them.

A *site* is one loop's way of reading an array. An array with one site is computed
there. One with more is computed once, into memory.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from ..graph.nodes import Graph, Var, graphs_in, nodes_in, use_counts
from .arrays import SMALL
from .rule import RULES, Access

_MANY = ("many", "sites")  # Any two will do: all that counts is more than one.


def _mark_rereads(graph: Graph, sites: dict[Var, set[Hashable]]) -> None:
    own = {*graph.ins, *(out for node in graph.nodes for out in node.outs)}

    def read(var: Var, where: Iterable[Hashable]) -> None:
        if var.size > SMALL:
            # An array from outside a body would be computed again on every trip.
            sites[var].update(where if var in own else _MANY)
            if var.reread:
                sites[var].update(_MANY)
            var.reread = len(sites[var]) > 1

    for position, out in enumerate(graph.outs):
        read(out, [(graph, position)])
    for node in reversed(graph.nodes):
        for body in node.bodies:
            _mark_rereads(body, sites)
        rule, out = RULES[node.name], node.outs[0]
        stays_lazy = len(node.outs) == 1 and out.size > SMALL and not out.pinned
        maps, stores = rule.access is Access.MAP, rule.access is Access.STORE
        # A view with many readers is not stored: it passes them on to its operand.
        if stores or (out.reread and rule.access is not Access.VIEW):
            stays_lazy = False
        inherited = list(sites[out])[:2] if stays_lazy else [node]
        rereads = rule.rereads(node)
        for position, var in enumerate(node.ins):
            if position in rereads or (maps and var.size < out.size):
                read(var, _MANY)
            elif maps:
                read(var, inherited)
            else:
                read(var, [(site, node, position) for site in inherited])
        # Each result has readers of its own, and they all reach these operands.
        if node.name == "guard" or (len(node.outs) > 1 and not stores):
            for var in node.ins:
                read(var, _MANY)


def _mark_pinned(graph: Graph) -> None:
    """Pins each excerpt of an array that is updated somewhere.

    Left lazy, it might be read after the update, which would then need a whole copy.
    """
    nodes = nodes_in(graph)
    original: dict[Var, Var] = {}
    for node in nodes:
        is_view = RULES[node.name].access is Access.VIEW
        if is_view and node.ins[0].size == node.outs[0].size:
            original[node.outs[0]] = original.get(node.ins[0], node.ins[0])
    updated = {original.get(v, v) for n in nodes for v in RULES[n.name].updates(n)}
    for node in nodes:
        for var in node.ins:
            if original.get(var, var) in updated:
                for out in node.outs:
                    out.pinned |= out.size < var.size and node.name != "guard"
    uses = use_counts(graph)
    for inner in graphs_in(graph):
        _delay_pins(inner, uses)


def _delay_pins(graph: Graph, uses: dict[Var, int]) -> None:
    """Pins a formula of excerpts, not each of them, if no update comes in between."""
    recent: set[Var] = set()
    for node in graph.nodes:
        rule, out = RULES[node.name], node.outs[0]
        if node.bodies or rule.updates(node):
            recent.clear()
        if rule.access is Access.MAP and len(node.outs) == 1 and out.size > SMALL:
            for var in recent.intersection(node.ins):
                if uses[var] == 1 and var.size == out.size:
                    var.pinned, out.pinned = False, True
        recent.update(var for var in node.outs if var.pinned)


def _mark_sequential(graph: Graph) -> None:
    """Pins what a sequential loop reads, so that computing it can be vectorised."""
    for node in nodes_in(graph):
        if RULES[node.name].sequential(node):
            for var in node.ins:
                var.reread = True


def plan_fusion(graph: Graph, within: bool) -> None:
    _mark_pinned(graph)
    if within:
        _mark_sequential(graph)
    _mark_rereads(graph, defaultdict(set))
