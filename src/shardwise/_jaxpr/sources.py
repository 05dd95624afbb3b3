"""Whose code made an equation, or defines a primitive."""

import sys
import sysconfig
from functools import cache
from pathlib import Path

from jax.extend.core import JaxprEqn, Primitive

from shardwise import _compat

_INSTALLED = (
    *map(sysconfig.get_path, ("purelib", "platlib", "stdlib")),
    str(Path(__file__).parents[1]),
)
_TRUSTED = {"jax", "equinox", "shardwise"}
_known: set[Primitive] = set()


def is_library(file: str) -> bool:
    """Whether a source file is Python's, an installed package's or our own."""
    return file.startswith(_INSTALLED)


def user_line(eqn: JaxprEqn, or_library: bool = False) -> str | None:
    """The user's innermost line behind an equation, or else perhaps a library's."""
    frames = _compat.user_frames(eqn)
    own = [frame for frame in frames if not is_library(frame.file_name)]
    for frame in own or (frames if or_library else ()):
        return f"{frame.file_name}:{frame.start_line} ({frame.function_name})"
    return None


def source_line(eqn: JaxprEqn) -> str:
    """Where an equation comes from, for a message."""
    return user_line(eqn, or_library=True) or "an unknown line"


def declare(primitive: Primitive) -> None:
    """Note a primitive of this library's that no module has a name for."""
    _known.add(primitive)


@cache
def is_known(primitive: Primitive) -> bool:
    """Whether JAX, Equinox or this library defines `primitive`.

    Tables go by name, and a user's primitive may have the name of one of theirs.
    """
    if primitive not in _known:  # Its module may have been imported since.
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in _TRUSTED:
                values = list(getattr(module, "__dict__", {}).values())
                _known.update(x for x in values if issubclass(type(x), Primitive))
    return primitive in _known
