"""The rules that lower primitives to lane IR, a module for each family."""

from ..lower.context import RULES
from . import (  # noqa: F401  (importing a family registers its rules)
    control,
    conversions,
    elementwise,
    indexing,
    keys,
    products,
    reductions,
    shapes,
)

__all__ = ["RULES"]
