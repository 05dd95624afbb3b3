"""Tells the primitives that the tables mean from a user's of the same name."""

import sys
from functools import cache

from jax.extend.core import Primitive

_LIBRARIES = {"jax", "equinox", "shardwise"}
_found: set[Primitive] = set()


@cache
def is_known(primitive: Primitive) -> bool:
    """Whether JAX, Equinox or this library defines `primitive`."""
    if primitive not in _found:  # Its module may have been imported since.
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in _LIBRARIES:
                values = list(getattr(module, "__dict__", {}).values())
                _found.update(x for x in values if issubclass(type(x), Primitive))
    return primitive in _found
