"""Turns the graph into lane IR.

`program` decides which operands count as `constants` and which arrays are left to
`fusion`, and then a `context` applies each node's `rule`. Those are in `rules`, and
are built from `arrays`, `indices`, `loops` and `layouts`.
"""

from ..registry import import_definitions

import_definitions(f"{__name__}.rules")
