"""Makes each NaN that arithmetic gives the same one, wherever its bits can be seen.

An invalid operation's NaN is negative on x86 and positive on Arm, and of two NaN
operands each processor keeps another. So such a NaN becomes `numpy.nan` where it leaves
the kernel or is read as bits. A NaN that is only moved keeps its bits, as in XLA: it
may be an integer that travels among floats.
"""

from collections.abc import Sequence

import numpy as np

from ...graph.nodes import LOOPS, Graph, Node, Var
from ...ir import BOOL
from .moves import Moves, computes, floats

_READ_BITS = "bitcast_convert_type", "eq_to", "lt_to", "le_to", "host_call"
_MAKE_DATA = "bitcast_convert_type", "host_call"
# To spare a loop, inputs of up to so many times a result's size are searched for NaNs.
_SEARCHED = 16


def _has_odd_nan(constant: np.ndarray) -> bool:
    parts = np.concatenate([np.real(constant).ravel(), np.imag(constant).ravel()])
    nans = parts[np.isnan(parts)]
    return nans.tobytes() != np.full_like(nans, np.nan).tobytes()


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.moves = graph, Moves(graph)
        self.makers: dict[Var, tuple[Graph, Node]] = {}
        self.looped: set[Node] = set()
        self.readers: list[tuple[Graph, Node]] = []
        self.searches: dict[Var, Var] = {}
        self.settled: set[Var] = set()
        self._index(graph, False)

    def _index(self, graph: Graph, looped: bool) -> None:
        for node in graph.nodes:
            self.makers.update(dict.fromkeys(node.outs, (graph, node)))
            if looped:
                self.looped.add(node)
            if node.name in _READ_BITS:
                self.readers.append((graph, node))
            for body in node.bodies:
                self._index(body, looped or node.name in LOOPS)

    def _is_computed(self, var: Var) -> bool:
        return var in self.makers and computes(self.makers[var][1])

    def _is_data(self, var: Var) -> bool:
        """Whether it starts out with bits that must be kept."""
        if var in self.makers:
            return self.makers[var][1].name in _MAKE_DATA
        return var in self.graph.ins if var.const is None else _has_odd_nan(var.const)

    def _holds_odd_nan(self, x: Var) -> Var:
        if x not in self.searches:
            odd = found = Var(x.shape, BOOL)
            nodes = [Node("is_odd_nan", [x], [odd], {})]
            if x.shape:
                found, axes = Var((), BOOL), tuple(range(len(x.shape)))
                nodes.append(Node("reduce_or", [odd], [found], {"axes": axes}))
            self.graph.nodes[:0], self.searches[x] = nodes, found
        return self.searches[x]

    def _plan(self, var: Var) -> list[Var] | None:
        """The flags under which `var` is spared, or None if it needs no settling.

        Where data and computed numbers mix, the latter are settled before they do.
        """
        behind = self.moves.behind([var])
        computed = [v for v in behind if self._is_computed(v) and v not in self.settled]
        data = list(filter(self._is_data, behind))
        if not computed or not data:
            return [] if computed else None
        # A scatter that adds has mixed the two already.
        apart = [v for v in computed if not self._mixes(v)]
        costly = apart != computed or any(
            self.makers[v][1] in self.looped for v in apart
        )
        searchable = all(v in self.graph.ins for v in data)
        if costly and searchable and sum(v.size for v in data) <= _SEARCHED * var.size:
            return list(map(self._holds_odd_nan, data))
        for v in apart:
            self._settle_where_made(v, [])
        return None

    def _mixes(self, var: Var) -> bool:
        return any(map(self._is_data, self.moves.behind([var])))

    def _settle_where_made(self, var: Var, unless: Sequence[Var]) -> None:
        """For all of its readers, so that it is still stored just once."""
        graph, node = self.makers[var]
        self.settled.add(var)
        if node.name == "scan":
            # A trajectory is settled as it is stored, and needs no second pass.
            k, (step,) = node.outs.index(var), node.bodies
            if k >= node.params["carries"]:
                step.outs[k] = _settled(step, len(step.nodes), step.outs[k], unless)
                return
        node.outs[node.outs.index(var)] = made = Var(var.shape, var.dtype)
        after = graph.nodes.index(node) + 1
        graph.nodes.insert(after, Node("settle_nan", [made, *unless], [var], {}))

    def run(self) -> None:
        for var in floats(dict.fromkeys(self.graph.outs)):
            if (unless := self._plan(var)) is not None and var not in self.settled:
                self._settle_where_made(var, unless)
        for graph, node in self.readers:
            for k, var in enumerate(node.ins):
                if floats([var]) and (unless := self._plan(var)) is not None:
                    node.ins[k] = _settled(graph, graph.nodes.index(node), var, unless)


def _settled(graph: Graph, position: int, var: Var, unless: Sequence[Var]) -> Var:
    out = Var(var.shape, var.dtype)
    graph.nodes.insert(position, Node("settle_nan", [var, *unless], [out], {}))
    return out


def settle_nans(graph: Graph) -> None:
    """Adds two kinds of node.

    settle_nan(x, *flags)    x, with `numpy.nan` for each NaN unless a flag holds
    is_odd_nan(x)            whether an element is a NaN other than that one
    """
    _Rewriter(graph).run()
