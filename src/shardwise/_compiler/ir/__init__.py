"""The lane IR: one member's program, on scalars and flat arrays."""

from .builder import Builder, Element, parts_of
from .nodes import (
    BOOL,
    INDEX,
    UNDEFINED,
    Block,
    Mode,
    Op,
    Program,
    Value,
    carries,
    walk,
)

__all__ = [
    "BOOL",
    "INDEX",
    "UNDEFINED",
    "Block",
    "Builder",
    "Element",
    "Mode",
    "Op",
    "Program",
    "Value",
    "carries",
    "parts_of",
    "walk",
]
