"""Shares the work that related math functions have in common.

The shared part becomes a node of its own, so lowering stores it or fuses it into its
readers like any other array. Two shared numbers travel as one complex number.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
from jax import Array, lax

from ...math.elementary.exponential import decay, logistic_of_decay
from ...math.elementary.logarithm import log1p_of_fraction
from ...math.elementary.power import CONSTANT_POWERS, RSQRT_OVER_X, half_log, pow_of_log
from ...math.elementary.trigonometric import sin_and_cos
from ..nodes import Graph, Node, Var, graphs_in, nodes_in
from .dead_code import remove_dead_code
from .observers import felt_counts

Function = Callable[..., Array]
# Gives the graph of a function of scalars, for the types of some operands.
Compile = Callable[[Function, Sequence[Var]], Graph]

_ON_LITERALS: dict[str, Callable[..., np.generic]] = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    **dict.fromkeys(("broadcast_in_dim", "convert_element_type"), lambda x: x),
}


def _same(x: Array) -> Array:
    return x


def _cos_and_sin(x: Array) -> Array:
    sine, cosine = sin_and_cos(x)
    return lax.complex(cosine, sine)


def _packed_log(x: Array) -> Array:
    return lax.complex(*half_log(x))


def _pow_of_packed_log(x: Array, y: Array, log: Array) -> Array:
    return pow_of_log(x, y, lax.real(log), lax.imag(log))


def _name(node: Node) -> str:
    """The primitive that a node still stands for."""
    return node.params.get("primitive", node.name)


class _Rewriter:
    def __init__(self, graph: Graph, compile: Compile) -> None:
        self.compile = compile
        self.makers = {out: node for node in nodes_in(graph) for out in node.outs}
        self.uses = felt_counts(graph)
        self.before: dict[Node, Node] = {}  # a new node, by its first reader
        self.changed = False
        self.folded: dict[Var, np.generic] = {}
        for node in nodes_in(graph):
            self.fold(node)

    def operands(self, var: Var, *names: str) -> list[Var]:
        """What `var` is made from by nested calls, the outermost first. Else none."""
        found = [var]
        for name in names:
            node = self.makers.get(found[0])
            if node is None or _name(node) != name:
                return []
            found = node.ins
        return found

    def literal(self, var: Var) -> np.generic | None:
        """The number in every element, as in a derivative's exponent `2.0 - 1.0`."""
        if var.const is not None:
            return var.const.reshape(-1)[0] if var.size == 1 else None
        return self.folded.get(var)

    def fold(self, node: Node) -> None:
        if node.name not in _ON_LITERALS or node.outs[0].kind != "f":
            return
        (out,), numbers = node.outs, list(map(self.literal, node.ins))
        if all(x is not None and x.dtype.kind != "c" for x in numbers):
            with np.errstate(all="ignore"):
                self.folded[out] = out.dtype.type(_ON_LITERALS[node.name](*numbers))

    def call(self, node: Node, function: Function, *ins: Var) -> None:
        node.ins, node.params = list(ins), {"function": self.compile(function, ins)}
        self.changed = True

    def share(self, readers: list[Node], function: Function, x: Var) -> Var:
        compiled = self.compile(function, [x])
        out = Var(x.shape, compiled.outs[0].dtype)
        self.before[readers[0]] = Node("scalar", [x], [out], {"function": compiled})
        self.changed = True
        return out


def _calls(graph: Graph, *names: str) -> Iterator[Node]:
    felt = (node for node in graph.nodes if not node.observes)
    return (node for node in felt if node.params.get("primitive") in names)


def _grouped(pairs: Iterator[tuple[Hashable, Node]]) -> list[list[Node]]:
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for key, node in pairs:
        groups[key].append(node)
    return list(groups.values())


def _shorten(r: _Rewriter, graph: Graph) -> None:
    """Uses what is known of an operand: a constant exponent, or softplus's range."""
    for node in _calls(graph, "log1p", "pow"):
        x, name = node.ins[0], _name(node)
        if name == "log1p" and r.operands(x, "exp", "neg", "abs"):
            r.call(node, log1p_of_fraction, x)
        elif name == "pow" and x.shape == node.outs[0].shape:
            exponent = r.literal(node.ins[1])
            if exponent is not None and (short := CONSTANT_POWERS.get(exponent.item())):
                r.call(node, short, x)


def _merge_quotients(r: _Rewriter, graph: Graph) -> None:
    """A force from a potential `rsqrt(x)` needs only that function's derivative."""
    for node in graph.nodes:
        if node.name != "div" or r.uses[node.ins[0]] > 1:
            continue
        (root, x), factor = node.ins, 1
        if (terms := r.operands(root, "mul")) and r.literal(terms[0]) == -0.5:
            factor, root = -0.5, terms[1]
        same_shape = x.shape == node.outs[0].shape
        if same_shape and r.uses[root] == 1 and r.operands(root, "rsqrt") == [x]:
            node.name = "scalar"
            r.call(node, RSQRT_OVER_X[factor], x)


def _share_decays(r: _Rewriter, graph: Graph) -> None:
    """Softplus, `logaddexp` and their derivatives all need exp(-|x|) alone."""

    def plain(x: Var) -> Var:
        """`x` without softplus's `- 0`, which would be one more array to store."""
        terms = r.operands(x, "sub")
        is_same = terms and terms[0].shape == x.shape and r.literal(terms[1]) == 0
        return terms[0] if is_same else x

    def size(x: Var) -> Hashable:
        """Equal for two variables that differ at most in sign."""
        if inner := r.operands(x, "neg") or r.operands(x, "abs"):
            return size(inner[0])
        terms = r.operands(x, "sub")
        return frozenset(terms) if terms else x

    arguments = {node: node.ins for node in _calls(graph, "exp", "logistic")}
    for node in _calls(graph, "exp"):
        arguments[node] = r.operands(node.ins[0], "neg", "abs")
    for group in _grouped((size(x[0]), node) for node, x in arguments.items() if x):
        if len(group) == 1 and _name(group[0]) == "logistic":
            continue
        decayed = r.share(group, decay, plain(arguments[group[0]][0]))
        for node in group:
            if _name(node) == "exp":
                r.call(node, _same, decayed)
            else:
                r.call(node, logistic_of_decay, plain(node.ins[0]), decayed)


def _share_angles(r: _Rewriter, graph: Graph) -> None:
    for group in _grouped((node.ins[0], node) for node in _calls(graph, "sin", "cos")):
        if len(group) > 1:
            both = r.share(group, _cos_and_sin, group[0].ins[0])
            for node in group:
                node.name = "real" if _name(node) == "cos" else "imag"
                node.ins, node.params = [both], {}


def _share_logarithms(r: _Rewriter, graph: Graph) -> None:
    for group in _grouped((node.ins[0], node) for node in _calls(graph, "pow")):
        base = group[0].ins[0]
        if sum(node.outs[0].size for node in group) > base.size:
            log = r.share(group, _packed_log, base)
            for node in group:
                r.call(node, _pow_of_packed_log, *node.ins, log)


_REWRITES = _shorten, _merge_quotients, _share_decays, _share_angles, _share_logarithms


def share_related_calls(graph: Graph, compile: Compile) -> None:
    r = _Rewriter(graph, compile)
    graphs = list(graphs_in(graph))
    # Each goes through all bodies, since it hides what those before it look for.
    for rewrite in _REWRITES:
        for inner in graphs:
            rewrite(r, inner)
    if not r.changed:
        return
    # A copy would be one more array to store, so its readers read its operand.
    copies: dict[Var, Var] = {}
    for inner in graphs:
        inner.nodes = [n for old in inner.nodes for n in (r.before.get(old), old) if n]
        for node in inner.nodes:
            node.ins = [copies.get(var, var) for var in node.ins]
            function = node.params.get("function")
            if node.name == "scalar" and function and function.outs == function.ins:
                copies.update(zip(node.outs, node.ins))
        inner.outs = [copies.get(var, var) for var in inner.outs]
    remove_dead_code(graph)
