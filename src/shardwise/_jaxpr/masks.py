"""A flag for each operand or result, and lists that are split and joined by flags."""

from collections.abc import Container, Iterable
from typing import TypeAlias, TypeVar

from jax.extend.core import Literal, Var

from .types import Atom

_A = TypeVar("_A")
_B = TypeVar("_B")
Mask: TypeAlias = tuple[bool, ...]


def merge(
    mask: Iterable[object], false: Iterable[_A], true: Iterable[_B]
) -> list[_A | _B]:
    """Interleave two sequences, taking from `true` where `mask` is set."""
    sources = iter(false), iter(true)
    return [next(sources[bool(bit)]) for bit in mask]


def invert(mask: Iterable[object]) -> Mask:
    return tuple(not bit for bit in mask)


def mask_of(atoms: Iterable[Atom], chosen: Container[Var]) -> Mask:
    # A literal cannot be hashed.
    return tuple(not isinstance(a, Literal) and a in chosen for a in atoms)
