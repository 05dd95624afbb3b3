"""Finds the arrays that a loop, or each member, would compute again to the same values.

The builder moves a whole loop out of those around it. So storing such an array is
enough to have it computed once.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..graph.nodes import LOOPS, Graph, Node, Var
from .arrays import SMALL
from .rule import RULES, Access

_LARGEST = 2**22  # elements; each thread has its own copy


class Invariants(NamedTuple):
    steady: set[Var]  # the same in every trip of the loop that reads them
    shared: set[Var]  # the same for all members
    of_data: set[Var]  # made from a large array, and not merely from positions
    hoisted: set[Var]  # worth storing, as their readers run more often


class _Finder:
    """A variable's level counts the loops that it depends on, the members' included."""

    def __init__(self) -> None:
        self.levels: dict[Var, int] = {}
        self.found = Invariants(set(), set(), set(), set())

    def level(self, var: Var) -> int:
        return self.levels.get(var, 0)

    def has_data(self, var: Var) -> bool:
        return var in self.found.of_data or (var.const is not None and var.size > SMALL)

    def enter(self, node: Node, depth: int, floor: int) -> None:
        for body in node.bodies:
            self.found.of_data.update(var for var in body.ins if var.size > SMALL)
            self.levels.update(dict.fromkeys(body.ins, depth + 1))
        if node.name in LOOPS:
            step = node.bodies[-1]
            carried = zip(node.ins[: node.params["carries"]], step.ins, step.outs)
            self.levels.update({x: self.level(a) for a, x, z in carried if x is z})
        for body in node.bodies:  # Nothing leaves a branch.
            self.visit(body, depth + 1, floor if node.name in LOOPS else depth + 1)

    def visit(self, graph: Graph, depth: int, floor: int) -> None:
        found = self.found
        for node in graph.nodes:
            self.enter(node, depth, floor)
            level = max([floor, *map(self.level, node.ins)])
            if node.bodies or node.calls or node.name in ("guard", "member_index"):
                level = depth
            self.levels.update(dict.fromkeys(node.outs, level))
            if node.bodies or any(map(self.has_data, node.ins)):
                found.of_data.update(node.outs)
            # An excerpt may need little of its operand.
            if RULES[node.name].access is Access.VIEW or node.name == "gather":
                read = node.ins[1:]
            else:
                read = node.ins
            for var in read:
                own = max(self.level(var), floor)
                if own < level and var.size <= _LARGEST:
                    found.hoisted.add(var)
            for var in node.ins:
                if max(self.level(var), floor) < depth:
                    found.steady.add(var)
                if max(self.level(var), floor) == 0:
                    found.shared.add(var)


def find_invariants(graph: Graph, mapped: Sequence[bool]) -> Invariants:
    finder = _Finder()
    finder.levels.update(zip(graph.ins, map(int, mapped), strict=True))
    finder.found.of_data.update(var for var in graph.ins if var.size > SMALL)
    finder.visit(graph, 1, 0)
    return finder.found
