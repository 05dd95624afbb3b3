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
from .opcodes import Opcode
from .verify import InvalidProgram, verify

__all__ = [
    "BOOL",
    "INDEX",
    "UNDEFINED",
    "Block",
    "Builder",
    "Element",
    "InvalidProgram",
    "Mode",
    "Op",
    "Opcode",
    "Program",
    "Value",
    "carries",
    "parts_of",
    "verify",
    "walk",
]
