"""Look into the Python objects that a function carries with it.

`parts` says what one object holds. On it, `substitution` copies a function with other
arrays in it, and `states` and `watch` notice that an object has changed.
"""

from .parts import Holding, Place, parts_of
from .states import ATOMS, State
from .substitution import captured_arrays, substitute
from .watch import Watch

__all__ = [
    "ATOMS",
    "Holding",
    "Place",
    "State",
    "Watch",
    "captured_arrays",
    "parts_of",
    "substitute",
]
