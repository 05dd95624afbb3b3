"""A member's jaxpr as one flat graph, without calls, duplicates or dead code.

`definitions` looks each equation up in the registry, which `math` and `structures`
fill. `flatten` turns the definitions into `nodes`, and `rewrites` improves those.
"""

from .. import math  # noqa: F401  (importing it makes its entries)
from ..registry import import_definitions

import_definitions(f"{__name__}.structures")
