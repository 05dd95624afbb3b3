"""A run or a sweep as a Zarr v3 group. docs/store-format.md specifies every file.

Import this package only when a store is asked for: it needs the `store` extra.
"""

from .deputy import Deputy
from .layout import Block
from .reader import Store
from .writer import StoreWriter, writing

__all__ = ["Block", "Deputy", "Store", "StoreWriter", "writing"]
