"""A rough count of the instructions that code executes, to compare ways to run it."""

from collections.abc import Iterable, Mapping

from ..ir import Op

_WHILE_TRIPS = 32  # a guess, for a loop whose length is unknown


def cost(
    ops: Iterable[Op], spread: Mapping[Op, int] | None = None, native: int = 1
) -> float:
    """`spread` gives the width of each loop whose trips are lanes."""
    total = 0.0
    for op in ops:
        if op.blocks:
            trips = {"for": op.attr, "while": _WHILE_TRIPS}.get(op.name, 1)
            if spread and op in spread:
                trips = trips / min(spread[op], native) + trips % spread[op]
            total += trips * sum(cost(b.ops, spread, native) for b in op.blocks)
        elif op.name in ("copy", "read", "write"):
            total += (op.args[-1].size or op.results[0].size or 1) / native
        else:
            total += 1
    return total
