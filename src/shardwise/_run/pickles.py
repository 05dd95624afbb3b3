"""The names in earlier pickles of a `Result`. Each class upgrades its own state."""

import collections
import sys
import types

from .results import lazy, memory, result, statistics
from .serialise import leaves

_leaves = types.ModuleType("leaves")
vars(_leaves)["Leaf"] = leaves.LeafType
statistics.__dict__["_Accumulator"] = types.SimpleNamespace
statistics.__dict__["_Nodes"] = collections.namedtuple("_Nodes", "size total squares")

_MOVED = {
    "lazy": lazy,
    "leaves": _leaves,
    "memory": memory,
    "result": result,
    "statistics": statistics,
}
sys.modules.update({f"{__package__}.{name}": new for name, new in _MOVED.items()})
