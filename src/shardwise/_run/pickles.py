"""Open a `Result` that 0.1.0 pickled. A pickle names its classes by their modules."""

import sys
import types

from .results import lazy, memory, result, statistics
from .serialise import leaves

_leaves = types.ModuleType("leaves")
vars(_leaves)["Leaf"] = leaves.LeafType

_MOVED = {
    "lazy": lazy,
    "leaves": _leaves,
    "memory": memory,
    "result": result,
    "statistics": statistics,
}
sys.modules.update({f"{__package__}.{name}": new for name, new in _MOVED.items()})
