"""The data types of the graph.

Unlike a jaxpr, a nested graph may use any variable of the graphs around it. Beside
JAX's first-order primitives there are these nodes:

    scan(*carries, *xs)              body: (*carries, *x) -> (*carries, *y)
    while(*carries)                  bodies: the condition and the step, on the same ins
    cond(index)                      bodies: () -> results
    guard(predicate, detail, *xs)    returns xs, and fails if the predicate holds
    scalar(*arrays)                  applies graph params["function"] to each element
    roll(x)                          x[(start + i) % n] along an axis, for any length
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


class Var:
    __slots__ = ("const", "dtype", "fill", "pinned", "reread", "shape", "size")

    def __init__(self, shape: tuple[int, ...], dtype: Any, const: Any = None) -> None:
        self.shape = tuple(shape)
        self.size = math.prod(shape)
        self.dtype = dtype
        self.const = const  # a NumPy array
        self.fill: Var | None = None  # the one constant that it is a broadcast of
        self.reread = False  # its elements are read more than once
        self.pinned = False  # it must be computed where it stands


@dataclass(eq=False, slots=True)
class Node:
    name: str
    ins: list[Var]
    outs: list[Var]
    params: dict[str, Any]
    bodies: list["Graph"] = field(default_factory=list)
    exact: bool = False  # part of a math function, whose every rounding is meant
    hidden: tuple[int, ...] = ()  # operands that must not be treated as constants


@dataclass(eq=False, slots=True)
class Graph:
    ins: list[Var]
    nodes: list[Node]
    outs: list[Var]


def graphs_in(graph: Graph) -> Iterator[Graph]:
    """A graph and all those nested in it."""
    yield graph
    for node in graph.nodes:
        for body in node.bodies:
            yield from graphs_in(body)


def use_counts(graph: Graph) -> Counter[Var]:
    uses: Counter[Var] = Counter()
    for inner in graphs_in(graph):
        uses.update(inner.outs)
        for node in inner.nodes:
            uses.update(node.ins)
    return uses
