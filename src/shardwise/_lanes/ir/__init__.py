"""The lane IR: one member's program, on scalars and flat arrays."""

from .builder import Builder, Element, parts_of
from .nodes import BOOL, INDEX, Block, Op, Program, Value, walk

__all__ = [
    "BOOL",
    "INDEX",
    "Block",
    "Builder",
    "Element",
    "Op",
    "Program",
    "Value",
    "parts_of",
    "walk",
]
