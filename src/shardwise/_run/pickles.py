"""Open a `Result` that 0.1.0 pickled. A pickle names its classes by their modules."""

import sys
import types
from typing import NamedTuple

import numpy as np

from .grid import Grid
from .results import lazy, memory
from .results.result import Result
from .results.statistics import Statistics, Summary
from .serialise.leaves import LeafType


class _Nodes(NamedTuple):
    size: np.ndarray
    total: np.ndarray
    squares: np.ndarray


class _Accumulator:
    leaf: LeafType
    stack: list[_Nodes]
    extremes: np.ndarray


class _Statistics:
    """Turns into today's statistics, by way of the arrays that a store would hold."""

    done: int
    count: int
    _accumulators: dict[int, _Accumulator]

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        arrays = {"members": np.array([self.done, self.count])}
        # Leaves that hold keys had no entry, and any key stands in for them.
        key = LeafType((), np.dtype(np.uint32), "threefry2x32", (2,))
        leaves = [key] * (max(self._accumulators, default=-1) + 1)
        for i, old in self._accumulators.items():
            leaves[i], arrays[f"{i}/extremes"] = old.leaf, old.extremes
            for depth, node in enumerate(old.stack):
                arrays |= {f"{i}/{depth}/{k}": x[0] for k, x in node._asdict().items()}
        _become(self, Statistics.from_arrays(leaves, arrays))


class _Result:
    def __setstate__(self, state: dict[str, object]) -> None:
        is_complete = state["done"] == state["n"]
        new = Result.__new__(Result)
        vars(new).update(state, converged=None, _grid=Grid(), _inputs=dict)
        vars(new).update(_is_complete=is_complete)
        _become(self, new)


def _become(old: object, new: object) -> None:
    old.__dict__, old.__class__ = vars(new), type(new)


def _module(**classes: type) -> types.ModuleType:
    module = types.ModuleType("moved")
    vars(module).update(classes)
    return module


_MOVED = {
    "lazy": lazy,
    "leaves": _module(Leaf=LeafType),
    "memory": memory,
    "result": _module(Result=_Result),
    "statistics": _module(
        Statistics=_Statistics,
        Summary=Summary,
        _Accumulator=_Accumulator,
        _Nodes=_Nodes,
    ),
}
sys.modules.update({f"{__package__}.{name}": new for name, new in _MOVED.items()})
