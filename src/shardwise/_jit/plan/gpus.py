"""What a GPU's kernels leave to XLA, besides what a CPU's do.

The costs are a CPU's, where one member can fill a vector and several cores. On a GPU it
has one thread, while XLA gives a thread to each element.
"""

from collections.abc import Iterator

from shardwise._regions.analysis.products import PRODUCTS, TOO_LARGE, large_product_in

from ..program.nodes import Node
from .kernels import Kernel, alone

# A thread passes over this many elements in about the time of one launch by XLA.
_FEW = 256
# These pass over all of their operands, however short their results are.
_REDUCING = PRODUCTS | {
    *("reduce", "reduce_sum", "reduce_prod", "reduce_max", "reduce_min"),
    *("reduce_and", "reduce_or", "reduce_xor", "argmax", "argmin", "top_k"),
}


def refusals(kernel: Kernel) -> Iterator[tuple[Node, str]]:
    """The nodes that one thread should not run, and why."""
    for node in kernel.operations():
        name = node.eqn.primitive.name
        whole = (*node.ins, *node.outs) if name in _REDUCING else node.outs
        if name in PRODUCTS and any(map(large_product_in, alone(node).eqns)):
            yield node, TOO_LARGE
        elif any(x.size > max(_FEW, kernel.size) for x in whole):
            yield node, "it has more elements than a GPU would have threads"
