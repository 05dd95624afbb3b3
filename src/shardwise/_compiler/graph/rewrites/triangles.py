"""Finds matrices that are triangular or symmetric by construction, and uses that.

The derivative of a Cholesky factor multiplies two triangles and keeps one triangle of
the product, which takes a sixth of a full product's work.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

from ..nodes import Graph, Node, Var, graphs_in, nodes_in, use_counts
from .observers import felt_counts

LOWER, FULL, UPPER = -1, 0, 1  # A transpose has the opposite sign.
_LEAST = 24  # Below this size, finding the zeros takes as long as multiplying them.
_DEEPEST = 4096  # The routine's sums have no blocks to bound their rounding error.
_ELEMENTWISE = {"add", "add_any", "sub", "mul", "div", "neg"}


def _is_zero(var: Var) -> bool:
    return var.fill is not None and var.fill.const == 0


class _Shapes:
    def __init__(self, graph: Graph) -> None:
        nodes = nodes_in(graph)
        self.makers = {out: node for node in nodes for out in node.outs}
        self.uses = felt_counts(graph)
        self.readers: dict[Var, list[Node]] = defaultdict(list)
        for node in (node for node in nodes if not node.observes):
            for var in node.ins:
                self.readers[var].append(node)

    def made_by(self, var: Var, name: str) -> Node | None:
        node = self.makers.get(var)
        return node if node and node.name == name and len(var.shape) == 2 else None

    def _counts(self, var: Var, axis: int, mask: Var) -> bool:
        """Whether it holds the positions along one of the mask's axes."""
        iota = self.made_by(var, "iota")
        return (
            iota is not None
            and iota.params["dimension"] == axis
            and var.shape[axis] == mask.shape[axis]
            and var.dtype.itemsize > 2
        )

    def kept(self, select: Node) -> int:
        """The triangle that a `tril` or `triu` keeps."""
        mask = self.made_by(select.ins[0], "ge") if select.name == "select_n" else None
        if mask is None or mask.ins[0].kind not in ("i", "u"):
            return FULL
        (rows, columns), shift = mask.ins, 0
        add = self.made_by(rows, "add")
        if add and add.ins[1].const is not None and not add.ins[1].shape:
            rows, shift = add.ins[0], int(add.ins[1].const)
        counts = (self._counts(x, k, *mask.outs) for k, x in enumerate((rows, columns)))
        if all(counts) and -1 <= shift <= 0:
            if _is_zero(select.ins[1]):
                return LOWER
            if _is_zero(select.ins[2]):
                return UPPER
        return FULL

    def _turns(self, node: Node) -> bool:
        return node.name == "transpose" and tuple(node.params["permutation"]) == (1, 0)

    def nonzero(self, var: Var) -> int:
        """The triangle outside which a matrix is zero."""
        node = self.makers.get(var)
        if node is None:
            return FULL
        return -self.nonzero(node.ins[0]) if self._turns(node) else self.kept(node)

    def read(self, var: Var, depth: int = 6) -> int:
        """The triangle outside which nothing reads a matrix."""
        if self.uses[var] != 1 or len(self.readers[var]) != 1 or not depth:
            return FULL
        (node,) = self.readers[var]
        if self._turns(node):
            return -self.read(node.outs[0], depth - 1)
        if node.name in _ELEMENTWISE and node.outs[0].shape == var.shape:
            return self.read(node.outs[0], depth - 1)
        return self.kept(node)

    def is_symmetric(self, var: Var) -> bool:
        """Whether it is (x + x.T) / 2, as JAX makes what it factorises."""
        if (half := self.made_by(var, "div")) and not half.ins[1].shape:
            var = half.ins[0]
        add = self.made_by(var, "add")
        turn = add and self.made_by(add.ins[1], "transpose")
        return bool(add and turn and self._turns(turn) and turn.ins[0] is add.ins[0])

    def sole_transpose(self, var: Var) -> bool:
        return self.uses[var] == 1 and any(map(self._turns, self.readers[var]))


def _product(node: Node, shapes: _Shapes) -> None:
    (out,), (contracted, batch) = node.outs, node.params["dimension_numbers"]
    sizes = [n for var in node.ins for n in var.shape]
    plain = len(contracted[0]) == 1 and not batch[0]
    plain = plain and all(len(var.shape) == 2 for var in node.ins)
    same = out.kind == "f" and all(var.dtype == out.dtype for var in node.ins)
    if not (plain and same and min(sizes) >= _LEAST):
        return
    if node.ins[0].shape[contracted[0][0]] > _DEEPEST:
        return
    turned = contracted[0][0] == 0, contracted[1][0] == 1
    zeros = [
        shapes.nonzero(var) * (-1 if turn else 1) for var, turn in zip(node.ins, turned)
    ]
    wanted = shapes.read(out)
    if any(zeros) or wanted:
        options = {
            "turned": turned,
            "triangles": (*zeros, wanted),
            "by_columns": shapes.sole_transpose(out),
        }
        node.name = "routine"
        node.params = {"name": "triangular_product", "options": tuple(options.items())}


def _candidates(graph: Graph) -> list[Node]:
    named = (n for n in nodes_in(graph) if n.name in ("dot_general", "routine"))
    return [n for n in named if len(n.outs[0].shape) == 2 and not n.observes]


def _spare_observers(graph: Graph) -> None:
    """Where only the host reads more than a triangle, the member gets its own copy."""
    shapes, uses = _Shapes(graph), use_counts(graph)
    homes = {node: inner for inner in graphs_in(graph) for node in inner.nodes}
    wholes: dict[Node, list[Var]] = {}  # what a node read before
    for product in _candidates(graph):
        if product.name != "dot_general" or not shapes.read(product.outs[0]):
            continue
        chain = [product]
        while not shapes.kept(chain[-1]):
            chain += shapes.readers[chain[-1].outs[0]]
        if all(uses[node.outs[0]] == 1 for node in chain[:-1]):
            continue
        for node, reader in pairwise(chain):
            (old,), nodes = node.outs, homes[node].nodes
            whole = replace(node, ins=list(wholes.get(node, node.ins)), observes=True)
            nodes.insert(nodes.index(node), whole)
            node.outs, wholes[reader] = [Var(old.shape, old.dtype)], reader.ins
            reader.ins = [node.outs[0] if x is old else x for x in reader.ins]


def use_triangles(graph: Graph) -> None:
    if not (nodes := _candidates(graph)):
        return
    if any(node.observes for node in nodes_in(graph)):
        _spare_observers(graph)
    shapes = _Shapes(graph)
    for node in nodes:
        if node.name == "dot_general":
            _product(node, shapes)
        elif node.params["name"] == "cholesky" and shapes.is_symmetric(node.ins[0]):
            node.params = {**node.params, "options": (("symmetric", True),)}
