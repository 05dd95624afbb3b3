"""Turns `where(accept, x.at[i].set(y), x)` into a branch, which updates `x` in place.

As written it copies the whole array twice, to change one element.
"""

from ..nodes import SELECTS, Graph, Node, Var, graphs_in, use_counts

_LARGE = 32
_SPREADS = ("broadcast_in_dim", "reshape")


def _is_update(node: Node) -> bool:
    return node.name == "dynamic_update_slice" or node.name.startswith("scatter")


def _rewrite(graph: Graph, uses: dict[Var, int]) -> None:
    makers = {out: node for node in graph.nodes for out in node.outs}
    moved: set[Node] = set()

    def updates(result: Var, original: Var) -> list[Node]:
        chain: list[Node] = []
        while result is not original:
            node = makers.get(result)
            # An update that has another reader must happen whichever way it goes.
            if not (node and _is_update(node) and uses[result] == 1):
                return []
            chain.insert(0, node)
            result = node.ins[0]
        return chain

    for node in graph.nodes:
        if node.name not in SELECTS or len(node.ins) != 3:
            continue
        which, *cases = node.ins
        # `jnp.where` broadcasts a scalar predicate before it selects.
        while which.shape and which in makers and makers[which].name in _SPREADS:
            which = makers[which].ins[0]
        if which.shape or which.kind != "b" or node.outs[0].size < _LARGE:
            continue
        chains = [updates(*cases), updates(*cases[::-1])]
        if any(chains):
            bodies = [Graph([], chain, [case]) for chain, case in zip(chains, cases)]
            node.bodies = bodies if node.name == "select_n" else bodies[::-1]
            node.name, node.ins, node.params = "cond", [which], {}
            moved.update(*chains)
    graph.nodes[:] = [node for node in graph.nodes if node not in moved]


def branch_on_updates(graph: Graph) -> None:
    uses = use_counts(graph)
    for inner in list(graphs_in(graph)):
        _rewrite(inner, uses)
