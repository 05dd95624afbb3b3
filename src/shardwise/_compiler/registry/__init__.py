"""The one table of the primitives that run on lanes.

A decorator beside each definition makes its entry (`entries`), with the parameters that
it understands (`parameters`). Whatever it cannot compile raises `Unsupported`.
"""

from .entries import (
    ENTRIES,
    EXPANSIONS,
    Advice,
    Form,
    Numbers,
    compound,
    elementwise,
    expand,
    import_definitions,
    is_complex,
    lookup,
    register,
    structure,
)
from .parameters import (
    ANY_ORDER,
    Accepted,
    among,
    check,
    harmless,
    in_own_precision,
    read_by,
)
from .unsupported import Unsupported

__all__ = [
    "ANY_ORDER",
    "ENTRIES",
    "EXPANSIONS",
    "Accepted",
    "Advice",
    "Form",
    "Numbers",
    "Unsupported",
    "among",
    "check",
    "compound",
    "elementwise",
    "expand",
    "harmless",
    "import_definitions",
    "in_own_precision",
    "is_complex",
    "lookup",
    "read_by",
    "register",
    "structure",
]
