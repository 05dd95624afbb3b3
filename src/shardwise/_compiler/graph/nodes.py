"""The data types of the graph.

Unlike a jaxpr, a nested graph may use any variable of the graphs around it. Beside
JAX's first-order primitives there are these nodes:

    scan(*carries, *xs)              body: (*carries, *x) -> (*carries, *y)
    while(*carries)                  bodies: the condition and the step, on the same ins
    cond(index)                      bodies: () -> results
    guard(predicate, detail, *xs)    returns xs, and fails if the predicate holds
    attend(line, present)            see `host`
    host_call(*operands)             returns a callback's results, if it has any
    observe(x)                       x, as a result that only the host will see
    scalar(*arrays)                  applies graph params["function"] to each element
    draw(keys)                       the same, to a key's words and each position
    multiply_add(x, y, z)            x * y + z rounded once, with one perhaps negated
    roll(x)                          x[(start + i) % n] along an axis, for any length
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from shardwise import _compat
from shardwise._jaxpr.types import Params

LOOPS = "scan", "while"  # Their first params["carries"] operands are carried.
SELECTS = "select_n", "select_if_vmap"  # The second is Equinox's: the true case first.


@cache
def part_dtypes(dtype: np.dtype) -> tuple[np.dtype, ...]:
    """The scalars that one element is made of: a key's words, or a number's parts."""
    if _compat.is_key_dtype(dtype):
        words = math.prod(_compat.key_generator(dtype).key_shape)
        return (np.dtype(np.uint32),) * words
    if dtype.kind == "c":
        return (np.finfo(dtype).dtype,) * 2
    return (np.dtype(dtype.name),)


class Var:
    __slots__ = ("const", "dtype", "fill", "kind", "pinned", "reread", "shape", "size")

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape = tuple(shape)
        self.size = math.prod(shape)
        self.dtype = dtype
        self.kind: str = getattr(dtype, "kind", "key")  # A key's dtype is not NumPy's.
        self.const: np.ndarray | None = None
        self.fill: Var | None = None  # the one constant that it is a broadcast of
        self.reread = False  # its elements are read more than once
        self.pinned = False  # it must be computed where it stands


@dataclass(eq=False, slots=True)
class Node:
    name: str
    ins: list[Var]
    outs: list[Var]
    params: Params
    bodies: list["Graph"] = field(default_factory=list)
    exact: bool = False  # part of a math function, whose every rounding is meant
    hidden: tuple[int, ...] = ()  # operands that must not be treated as constants
    calls: bool = False  # It is or holds a call to the host, and may have no `outs`.
    observes: bool = False  # Only the host sees what it makes.

    @property
    def is_fixed(self) -> bool:
        """Whether it may fail or call the host, and so no rewrite looks beyond it.

        An observer is not. It must change no rewrite, and goes after what is joined.
        """
        acts = self.name == "guard" or self.calls or bool(self.bodies)
        return acts and not self.observes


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


def nodes_in(graph: Graph) -> list[Node]:
    """The nodes at every depth. Each comes after those that make its operands."""
    return [node for inner in graphs_in(graph) for node in inner.nodes]


def use_counts(graph: Graph) -> Counter[Var]:
    uses: Counter[Var] = Counter()
    for inner in graphs_in(graph):
        uses.update(inner.outs)
        for node in inner.nodes:
            uses.update(node.ins)
    return uses
