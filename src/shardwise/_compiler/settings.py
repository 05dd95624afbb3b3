"""Overrides of the compiler's own choices, for tests and tuning. None changes a bit."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from .cpu import Cpu
from .gpu import Device


@dataclass(frozen=True)
class Settings:
    width: int | None = None  # members in a block, a power of two
    threads: int | None = None
    cores: int | None = None  # the most that a kernel uses, if they are worth it
    rows: int | None = None  # members in a block of what is partly left to XLA
    target: Cpu | None = None
    gpu: Device | None = None  # what runs kernels in the CPU's place
    nested: bool | None = None  # whether a block's nested loops are flattened
    packed: bool | None = None  # whether like scalars fill what a narrow block leaves
    split: bool | None = None  # whether threads share a member's loops, however small


DEFAULT_SETTINGS = Settings()
_current = ContextVar("lane_settings", default=DEFAULT_SETTINGS)


def current_settings() -> Settings:
    return _current.get()


@contextmanager
def settings(
    base: Settings | None = None, /, **changes: int | Cpu | Device | None
) -> Iterator[None]:
    """Applies `base`, or else the current settings, with some fields changed."""
    token = _current.set(replace(base or current_settings(), **changes))
    try:
        yield
    finally:
        _current.reset(token)
