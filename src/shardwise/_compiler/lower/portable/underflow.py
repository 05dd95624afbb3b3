"""Gives x86's result for a product that lies just below the least normal number.

x86 rounds it, perhaps up to that number, and then flushes what is still subnormal. Arm
flushes first, and so gets zero. Sums and quotients never round across that edge.
A GPU may round as IEEE does, with one digit less, and then a quotient can cross it too.

The correction takes five instructions, so a term of a sum goes without. Such a sum can
then differ only if its other terms are nearly as small, or a huge factor comes between.
"""

import numpy as np

from ...graph.nodes import Graph, Node, nodes_in
from ...ir import Builder, Element, Opcode, Value
from .moves import SUMS, Moves, computes, floats

# A quotient by a constant becomes a product. A conversion rounds as a product does.
_PRODUCTS = "mul", "square", "integer_pow", "div", "convert_element_type"
# These give the same for zero as for the least normal number.
_BLIND = "exp", "exp2", "cos", "cosh", "logistic", "erfc"


def exposed_products(graph: Graph) -> set[Node]:
    """The products whose results are more than terms of sums."""
    moves, nodes = Moves(graph), nodes_in(graph)
    products = [node for node in nodes if node.name in _PRODUCTS and computes(node)]
    seen = floats(graph.outs)
    for node in products:
        moves.sources[node.outs[0]] += floats(node.ins)
        if node.name == "div" or node.params.get("y", 0) < 0:
            seen += floats(node.ins[-1:])
    for node in nodes:
        blind = node.name in SUMS or node.params.get("primitive") in _BLIND
        moved = not computes(node) and (node.bodies or floats(node.outs))
        if not (blind or moved or (node.name in _PRODUCTS and floats(node.outs))):
            seen += floats(node.ins)
    exposed = set(moves.behind(seen))
    return {node for node in products if node.outs[0] in exposed}


def _is_safe(factor: Value, gradual: bool) -> bool:
    """Whether no product with it can lie that near the edge."""
    size = abs(factor.const) if factor.const is not None else None
    exact = (0,) if gradual else (0, 0.5)
    return size is not None and (size >= 1 or np.frexp(size)[0] in exact)


def flushed_late(b: Builder, result: Element, gradual: bool) -> Element:
    """`result`, corrected if a product or a narrowing conversion has just made it."""
    op = result.op if isinstance(result, Value) and result.dtype.kind == "f" else None
    if op is None or op.code not in (Opcode.MUL, Opcode.DIV, Opcode.CONVERT):
        return result
    x, *rest = op.args
    if op.code is Opcode.MUL and rest[0].const is not None:  # Its double costs nothing.
        rest, x = [x], rest[0]
    product = op.code is Opcode.MUL and not any(_is_safe(a, gradual) for a in op.args)
    if product or (gradual and op.code is Opcode.DIV):
        twice = b.op(op.code, b.op(Opcode.ADD, x, x), *rest)
    elif x.dtype.kind == "f" and x.dtype.itemsize > result.dtype.itemsize:
        twice = b.convert(b.op(Opcode.ADD, x, x), result.dtype)
    else:
        return result
    # Twice the result is rounded well above the edge, and halving it is exact.
    size, half = b.op(Opcode.ABS, twice), b.const(0.5, result.dtype)
    if gradual:  # The half of what is just below twice the edge would round up to it.
        normal = b.op(Opcode.LE, 2 * np.finfo(result.dtype).tiny, size)
        half = b.select(normal, half, b.const(0, half.dtype))
    # Unless the doubling overflowed, that is the result everywhere.
    usable = b.op(Opcode.LT, size, np.inf)
    return b.select(usable, b.op(Opcode.MUL, twice, half), result)
