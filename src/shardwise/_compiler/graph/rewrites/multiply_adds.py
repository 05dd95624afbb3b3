"""Fuses products with sums. No later stage does, so that bits depend on this alone."""

from ..nodes import Graph, Node, Var, graphs_in
from .dead_code import remove_dead_code
from .observers import felt_counts


def fuse_multiply_adds(graph: Graph) -> None:
    """Fuses each float product that feeds one sum and nothing else.

    The rule sees the member's program alone, so every layout rounds the same way.
    """
    uses = felt_counts(graph)
    for inner in graphs_in(graph):
        # Only within one body: fusing into a loop would repeat the product each trip.
        products: dict[Var, Node] = {}
        for node in inner.nodes:
            if node.exact or node.name not in ("mul", "add", "add_any", "sub"):
                continue
            (out,) = node.outs
            if out.kind != "f" or node.observes:
                continue
            if node.name == "mul":
                # A second reader would see the product rounded, and this sum would not.
                if uses[out] == 1 and all(v.dtype == out.dtype for v in node.ins):
                    products[out] = node
                continue
            for side in (0, 1):
                product = products.get(node.ins[side])
                # A broadcast product is computed once, and fusing would repeat it.
                if product and product.outs[0].shape == out.shape:
                    negated = (0 if side else 2) if node.name == "sub" else None
                    node.name, node.params = "multiply_add", {"negated": negated}
                    node.ins = [*product.ins, node.ins[1 - side]]
                    break
    remove_dead_code(graph)
