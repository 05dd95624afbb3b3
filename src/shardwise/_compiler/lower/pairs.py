"""Joins sums over the rows and columns of related matrices, to take one pass.

The gradient of a sum over all pairs of points sums one n x n x 3 array along both of
its long axes. Joined, each pair's term is computed once, and is never stored.

The node `pair_sums(*matrices)` gives each matrix's sum over its entry of `axes`. That
has either 0, or 1 and perhaps 2, which is a short last axis. It sums in an order of its
own, so nothing here may depend on the mode.
"""

from math import prod

from ..graph.nodes import Graph, Node, Var, graphs_in
from .loops import UNROLLED
from .rule import RULES, Access

_FEWEST_ROWS, _FEWEST_COLUMNS = 4, 16
_MOST_BETWEEN = 400  # nodes; it keeps the search linear in the length of the program
_MOST_SUMS = 12  # More would not stay in registers.
_ALONG_ROWS = "broadcast_in_dim", "reshape", "squeeze", "reduce_sum"


def _is_matrix(var: Var) -> bool:
    if len(var.shape) not in (2, 3):
        return False
    rows, columns, *rest = var.shape
    short = all(0 < n <= UNROLLED for n in rest)
    return short and rows >= _FEWEST_ROWS and columns >= _FEWEST_COLUMNS


def _axes(node: Node) -> tuple[int, ...]:
    """Those of a sum that can be joined, or none."""
    if (
        node.name != "reduce_sum"
        or node.observes
        or node.ins[0].kind != "f"
        or not _is_matrix(node.ins[0])
    ):
        return ()
    axes = tuple(sorted(map(int, node.params["axes"])))
    return axes if 1 in axes or axes == (0,) else ()


def _families(graph: Graph) -> dict[Var, Var]:
    """For each computed matrix, one that stands for all with which it shares work."""
    parents: dict[Var, Var] = {}

    def root(var: Var) -> Var:
        while parents.setdefault(var, var) is not var:
            parents[var] = parents[parents[var]]
            var = parents[var]
        return var

    for node in (node for node in graph.nodes if node.outs and not node.observes):
        (out, *_), maps = node.outs, RULES[node.name].access is Access.MAP
        if _is_matrix(out) and (maps or node.name in _ALONG_ROWS):
            sources = [
                v for v in node.ins if v in parents and v.shape[:2] == out.shape[:2]
            ]
            for var in sources or [out] * maps:
                parents[root(var)] = root(out)
    return {var: root(var) for var in list(parents)}


def _joined(sums: list[Node]) -> list[Node]:
    """A sum over both axes becomes one over the rows, and then an ordinary one."""
    outs, all_axes, after = [], [], []
    for node in sums:
        (out,), axes = node.outs, _axes(node)
        if axes[:2] == (0, 1):
            rows, axes = Var((node.ins[0].shape[0], *out.shape), out.dtype), axes[1:]
            after.append(Node("reduce_sum", [rows], [out], {"axes": (0,)}))
            out = rows
        outs.append(out)
        all_axes.append(axes)
    ins, hidden = [n.ins[0] for n in sums], [k for k, n in enumerate(sums) if n.hidden]
    joined = Node(
        "pair_sums", ins, outs, {"axes": tuple(all_axes)}, hidden=tuple(hidden)
    )
    return [joined, *after]


def _join(graph: Graph, first: Node, families: dict[Var, Var]) -> None:
    def fit(sums: list[Node]) -> bool:
        return sum(prod(node.ins[0].shape[2:]) for node in sums) <= _MOST_SUMS

    start = stop = graph.nodes.index(first)
    sums, later, family = [first], set(first.outs), families[first.ins[0]]
    for position in range(start + 1, min(start + _MOST_BETWEEN, len(graph.nodes))):
        node = graph.nodes[position]
        if node.is_fixed:
            break
        if node.observes or not later.isdisjoint(node.ins):
            later.update(node.outs)
        elif _axes(node) and families.get(node.ins[0]) is family and fit([*sums, node]):
            sums, stop = [*sums, node], position
            later.update(node.outs)
    # Columns alone are better summed in registers.
    if len(sums) > 1 and any(1 in _axes(node) for node in sums):
        rest = [node for node in graph.nodes[start : stop + 1] if node not in sums]
        after = [n for n in rest if n.observes or not later.isdisjoint(n.outs)]
        before = [node for node in rest if node not in after]
        graph.nodes[start : stop + 1] = [*before, *_joined(sums), *after]


def join_pair_sums(graph: Graph) -> None:
    for inner in list(graphs_in(graph)):
        sums = [node for node in inner.nodes if _axes(node)]
        families = _families(inner) if len(sums) > 1 else {}
        for node in sums[:-1]:
            if node.ins[0] in families and node in inner.nodes:
                _join(inner, node, families)
