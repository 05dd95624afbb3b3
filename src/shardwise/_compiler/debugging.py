"""Two switches for finding faults in the compiler itself."""

import os
from collections.abc import Callable
from itertools import count
from pathlib import Path

_dumped = count()


def checking() -> bool:
    """Whether to verify each pass, and to check each memory access at run time."""
    return os.environ.get("SHARDWISE_CHECKS") == "1"


def dump(name: str, text: Callable[[], str]) -> None:
    """Writes a stage to the folder `SHARDWISE_DUMP`, where files sort in order."""
    if folder := os.environ.get("SHARDWISE_DUMP"):
        home = Path(folder).expanduser()
        home.mkdir(parents=True, exist_ok=True)
        path = home / f"{os.getpid()}-{next(_dumped):04}-{name}"
        path.write_text(text() + "\n", encoding="utf-8")
