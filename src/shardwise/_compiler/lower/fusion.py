"""Decides which arrays stay lazy, and so fuse into the loop that reads them.

A *site* is one loop's way of reading an array. An array with one site is computed
there. One with more is computed once, into memory, unless that would cost more.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from ..graph.nodes import Graph, Node, Var, graphs_in, nodes_in, use_counts
from .arrays import SMALL
from .loops import UNROLLED
from .rule import RULES, Access

_MANY = ("many", "sites")  # Any two will do: all that counts is more than one.
_FEW_SITES = 4


def _grows_in_rows(var: Var, out: Var, node: Node) -> bool:
    """Whether a broadcast repeats each element only along an axis that is unrolled."""
    if out.size != var.size * out.shape[-1] or out.shape[-1] > UNROLLED:
        return False
    axes = list(node.params.get("broadcast_dimensions", range(len(var.shape))))
    in_place = axes == list(range(len(axes)))
    return in_place and var.shape in (out.shape[:-1], (*out.shape[:-1], 1))


def _keeps_place(node: Node) -> bool:
    """Whether a node adds or drops axes of one element, or reduces a short last one.

    Its operand is then read where its result is, as that of a map is.
    """
    if len(node.ins) != 1 or len(node.outs) != 1:
        return False
    before, after = node.ins[0].shape, node.outs[0].shape
    if node.name.startswith("reduce_"):
        last = tuple(node.params.get("axes", ())) == (len(before) - 1,)
        return last and before[-1] <= UNROLLED
    order = node.params.get("broadcast_dimensions") or ()
    if node.name == "reshape":
        order = node.params["dimensions"] or ()
    elif node.name not in ("broadcast_in_dim", "squeeze"):
        return False
    same = [n for n in before if n != 1] == [n for n in after if n != 1]
    return same and list(order) == sorted(order)


class _Readers:
    def __init__(self, often: set[Var]) -> None:
        self.sites: dict[Var, set[Hashable]] = defaultdict(set)
        self.often = often
        # Others are read by one loop, which unrolls their short last axis.
        self.tangled: set[Var] = set()

    def read(self, var: Var, where: Iterable[Hashable]) -> None:
        if var.size > SMALL:
            sites = self.sites[var]
            sites.update(where)
            if where is _MANY or len(sites - {*_MANY}) > _FEW_SITES:
                self.often.add(var)
            if var.reread or var in self.often:
                sites.update(_MANY)
            var.reread = len(sites) > 1

    def visit(self, graph: Graph) -> None:
        own = {*graph.ins, *(out for node in graph.nodes for out in node.outs)}
        # An array from outside a body would be computed again on every trip.
        used = (*graph.outs, *(var for node in graph.nodes for var in node.ins))
        self.often.update(var for var in used if var not in own)
        for position, out in enumerate(graph.outs):
            self.read(out, [(graph, position)])
        for node in reversed(graph.nodes):
            for body in node.bodies:
                self.visit(body)
            self.node(node)

    def node(self, node: Node) -> None:
        if not node.outs:  # It calls the host.
            for position, var in enumerate(node.ins):
                self.read(var, [(node, position)])
            return
        rule, out = RULES[node.name], node.outs[0]
        stays_lazy = len(node.outs) == 1 and out.size > SMALL and not out.pinned
        maps, stores = rule.access is Access.MAP, rule.access is Access.STORE
        views = rule.access is Access.VIEW
        # A view with many readers is not stored: it passes them on to its operand.
        if stores or (out.reread and not views):
            stays_lazy = False
        inherited = list(self.sites[out])[: _FEW_SITES + 1] if stays_lazy else [node]
        in_order = not (out.reread or out in self.tangled)
        reduces = node.name.startswith("reduce_") or node.name == "pair_sums"
        if not (reduces or (maps and in_order)):
            self.tangled.update(node.ins)
        rereads, passes_on = rule.rereads(node), views and stays_lazy
        for position, var in enumerate(node.ins):
            grows = var.size < out.size and (maps or node.name == "broadcast_in_dim")
            if grows and in_order and _grows_in_rows(var, out, node):
                self.read(var, inherited)
                self.tangled.add(var)
            elif grows or position in rereads or (passes_on and out in self.often):
                self.read(var, _MANY)
            elif maps or node.name == "pair_sums" or _keeps_place(node):
                self.read(var, inherited)
            else:
                self.read(var, [(site, node, position) for site in inherited])
        # Each result has readers of its own, and they all reach these operands.
        if node.name == "guard" or (len(node.outs) > 1 and not stores):
            for var in node.ins:
                self.read(var, _MANY)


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
        rule = RULES[node.name]
        if node.bodies or rule.updates(node):
            recent.clear()
        maps = rule.access is Access.MAP and len(node.outs) == 1
        if maps and (out := node.outs[0]).size > SMALL:
            for var in recent.intersection(node.ins):
                if uses[var] == 1 and var.size == out.size:
                    var.pinned, out.pinned = False, True
        recent.update(var for var in node.outs if var.pinned)


def plan_fusion(graph: Graph, within: bool, hoisted: Iterable[Var] = ()) -> set[Var]:
    """Marks what is `pinned` and `reread`. Returns what is read too often to repeat."""
    _mark_pinned(graph)
    for var in hoisted:
        var.reread = var.size > SMALL
    # What a sequential loop reads is stored, so that computing it can be vectorised.
    serial = (node for node in nodes_in(graph) if RULES[node.name].sequential(node))
    readers = _Readers(
        {var for node in serial for var in node.ins} if within else set()
    )
    readers.visit(graph)
    return readers.often
