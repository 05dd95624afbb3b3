"""What a store needs of the place where it lies. Names are relative, with slashes.

A writer never writes a file where it belongs. It stages the file under its token, and
moves it from there. The next writer first deletes all that others have staged, so a
move that comes late finds nothing to move.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import IO, ClassVar, Protocol

# The folder of a store that holds its lock, and what is staged.
PRIVATE = "_shardwise"
LOCK = "lock"


class Transaction(Protocol):
    """Files that are staged, and then moved into place."""

    def put(self, name: str, parts: Sequence[bytes | memoryview]) -> None:
        """Stage a file. Its parts must not change before the commit."""
        ...

    def barrier(self) -> None:
        """What is staged from now on arrives after all that was staged before."""
        ...

    def commit(self) -> None: ...

    def close(self) -> None:
        """Remove whatever is still staged."""
        ...


class Place(Protocol):
    """It prints and pickles as its address alone. What it cannot tell, it raises."""

    # How many reads are worth starting together.
    reads_at_once: ClassVar[int]
    # How long another host's changes may take to show here.
    lag_seconds: ClassVar[float]

    def open(self, name: str) -> IO[bytes]:
        """`FileNotFoundError` means that the file is known to be absent."""
        ...

    def read(self, name: str) -> bytes | None:
        """None if the file is known to be absent."""
        ...

    def entries(self, folder: str = "") -> set[str]:
        """The names of the files and folders directly inside one."""
        ...

    def ignores_case(self) -> bool:
        """Whether "A" and "a" are one name. Only a writer may ask."""
        ...

    def claim(self) -> AbstractContextManager[str]:
        """Be the only writer, or raise `RuntimeError`. It gives the writer's token."""
        ...

    def shows(self, token: str) -> bool:
        """Whether this is where another process has made the claim with this token."""
        ...

    def accepts(self, token: str) -> bool:
        """Whether this process can write for the one that has the claim."""
        ...

    def transaction(self, token: str) -> Transaction: ...


def busy(place: object) -> RuntimeError:
    return RuntimeError(
        f"Another writer holds the lock on the store at {place}. Wait for that run to "
        "end, or choose another `store`. `open_run` can read it meanwhile."
    )
