"""Joins `x @ w`, the elementwise work on it, and `x.T @ g`, so that `x` is read once.

That is the gradient of any regression. The node `sweep(x, w, *others)` has a function
of one row's scalars: `x @ w` and the `others`. Its first `products` results are each a
`g`, for which the node gives `x.T @ g`. It gives the rest as they are.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from ...graph.nodes import Graph, Node, Var, graphs_in, nodes_in, use_counts
from ..rule import RULES, Access
from .dots import interleaves

_RESHAPES = "reshape", "squeeze", "broadcast_in_dim", "transpose"
_MOST_BETWEEN = 400  # nodes; it keeps the search linear in the length of the program


class _Use(NamedTuple):
    """A product of a matrix and a vector, which sums along `axis` of the matrix."""

    matrix: Var
    axis: int
    vector: Var


def _use(node: Node, transposes: dict[Var, Var]) -> _Use | None:
    if node.name != "dot_general":
        return None
    contracted, (batch, _) = node.params["dimension_numbers"]
    dtypes = {var.dtype for var in (*node.ins, *node.outs)}
    if batch or len(contracted[0]) != 1 or len(dtypes) > 1 or node.outs[0].kind != "f":
        return None
    for matrix, vector, (axis,) in zip(node.ins, node.ins[::-1], contracted):
        is_matrix = len(matrix.shape) == 2 and min(matrix.shape) > 1
        if is_matrix and vector.size == matrix.shape[axis]:
            while matrix in transposes:
                matrix, axis = transposes[matrix], 1 - axis
            return _Use(matrix, axis, vector)
    return None


def _is_by_row(node: Node, rows: int) -> bool:
    """Whether a node takes each row of its vectors by itself."""
    if not all(v.size == rows == max(v.shape) or v.size == 1 for v in node.ins):
        return False
    if not all(v.size == rows == max(v.shape) for v in node.outs):
        return False
    return node.name in _RESHAPES or RULES[node.name].access is Access.MAP


def _row_function(
    first: Var, work: list[Node], outs: list[Var]
) -> tuple[Graph, list[Var]]:
    """The nodes as a function of scalars, and what it takes after `first`."""
    scalars, others, nodes = {first: Var((), first.dtype)}, list[Var](), []

    def scalar(var: Var) -> Var:
        if var.const is not None and not var.shape:
            return var
        if var not in scalars:
            scalars[var] = Var((), var.dtype)
            others.append(var)
        return scalars[var]

    for node in work:
        ins = list(map(scalar, node.ins))
        made = ins if node.name in _RESHAPES else [Var((), v.dtype) for v in node.outs]
        scalars.update(zip(node.outs, made))
        if node.name not in _RESHAPES:
            nodes.append(replace(node, ins=ins, outs=made))
    ins = [scalars[var] for var in (first, *others)]
    return Graph(ins, nodes, [scalars[var] for var in outs]), others


def _needed(work: list[Node], wanted: set[Var]) -> list[Node]:
    kept = []
    for node in reversed(work):
        if not wanted.isdisjoint(node.outs):
            kept.append(node)
            wanted = wanted.union(node.ins)
    return kept[::-1]


def _join(
    graph: Graph, start: int, transposes: dict[Var, Var], uses: Counter[Var], lean: bool
) -> None:
    """Makes a sweep of the product at `start`, if another reads its matrix across.

    A `lean` one leaves out the work that its products do not need.
    """
    first = graph.nodes[start]
    if not (use := _use(first, transposes)):
        return
    (z,), rows = first.outs, use.matrix.shape[1 - use.axis]
    by_row, later, work = {z}, set[Var](), list[Node]()
    backward: dict[Node, Var] = {}
    stop = start
    for position in range(start + 1, min(start + _MOST_BETWEEN, len(graph.nodes))):
        node = graph.nodes[position]
        reads, other = node.ins, _use(node, transposes)
        if node.is_fixed:
            break
        if node.observes or not later.isdisjoint(reads):
            later.update(node.outs)
        elif by_row.isdisjoint(reads):
            continue
        elif other and other[:2] == (use.matrix, 1 - use.axis) and interleaves(node):
            backward[node], stop = other.vector, position
            later.update(node.outs)
        elif _is_by_row(node, rows):
            work.append(node)
            by_row.update(node.outs)
        else:
            later.update(node.outs)
    if not backward:
        return
    between = graph.nodes[start + 1 : stop + 1]
    work = [node for node in work if node in between]
    work = _needed(work, set(backward.values())) if lean else work
    inside = Counter(var for node in (*work, *backward) for var in node.ins)
    made = [z, *(var for node in work for var in node.outs)]
    kept = [var for var in made if uses[var] > inside[var]]
    function, others = _row_function(z, work, [*backward.values(), *kept])
    params = {"function": function, "axis": use.axis, "products": len(backward)}
    outs = [*(node.outs[0] for node in backward), *kept]
    sweep = Node("sweep", [use.matrix, use.vector, *others], outs, params)
    uses.update(sweep.ins)
    rest = [node for node in between if node not in work and node not in backward]
    moved = later | by_row
    after = [node for node in rest if node.observes or node.outs[0] in moved]
    before = [node for node in rest if node not in after]
    graph.nodes[start : stop + 1] = [*before, sweep, *after]


def join_sweeps(graph: Graph) -> None:
    nodes = nodes_in(graph)
    if sum(node.name == "dot_general" for node in nodes) < 2:
        return
    turns = (
        n for n in nodes if n.name == "transpose" and n.params["permutation"] == (1, 0)
    )
    transposes = {node.outs[0]: node.ins[0] for node in turns}
    # A scan may need a loss only after its last step: see `passes.last_values`.
    steps = {node.bodies[0] for node in nodes if node.name == "scan"}
    uses = use_counts(graph)
    for inner in list(graphs_in(graph)):
        for node in [node for node in inner.nodes if node.name == "dot_general"]:
            if node in inner.nodes:
                _join(inner, inner.nodes.index(node), transposes, uses, inner in steps)
