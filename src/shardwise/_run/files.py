"""Replacing files so that a crash or a failed write never leaves half of one."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

STAGED_SUFFIX = ".partial"
_SYNCS_AT_ONCE = 8


def as_path(value: Any, argument: str) -> Path:
    """An absolute local path, which a later change of directory does not move."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(
            f"`{argument}` must be a path, as a string or a pathlib.Path, but got "
            f"{type(value).__name__}."
        )
    if "://" in str(value) or value == "":
        raise ValueError(
            f"`{argument}` must be a path on a mounted file system, but got {value!r}."
        )
    return Path(value).expanduser().absolute()


class Transaction:
    """Files that are staged in `scratch`, and then moved into place in order."""

    def __init__(self, scratch: Path):
        self._scratch = scratch
        self._moves: list[tuple[Path, Path]] = []

    def open(self, target: Path) -> IO[bytes]:
        """A new file that will replace `target`."""
        staged = self._scratch / f".{uuid.uuid4().hex}{STAGED_SUFFIX}"
        self._moves.append((staged, target))
        return staged.open("xb")

    def write(self, target: Path, *parts: Any) -> None:
        """Stage the concatenation of some buffers."""
        with self.open(target) as file:
            file.writelines(parts)

    def commit(self) -> None:
        """Move the files. The last arrives only once all the others are durable."""
        # A file system serves syncs that wait together with one write to its journal.
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
            list(pool.map(_sync, [staged for staged, _ in self._moves]))
            for moves in self._moves[:-1], self._moves[-1:]:
                for staged, target in moves:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    os.replace(staged, target)
                list(pool.map(_sync_folder, {target.parent for _, target in moves}))
        self._moves.clear()

    def discard(self) -> None:
        """Remove whatever is still staged."""
        for staged, _ in self._moves:
            with contextlib.suppress(OSError):
                staged.unlink()


def _sync_folder(path: Path) -> None:
    # Windows and some network file systems cannot do this.
    with contextlib.suppress(OSError):
        _sync(path, os.O_RDONLY)


def _sync(path: Path, flags: int = os.O_RDWR) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def transaction(scratch: Path) -> Iterator[Transaction]:
    """Commit the files staged in the block, or none of them if it raises."""
    files = Transaction(scratch)
    try:
        yield files
        files.commit()
    finally:
        files.discard()


@contextlib.contextmanager
def explaining_failure(path: Path, remedy: str) -> Iterator[None]:
    """Say what could not be written, and what to do, keeping the error's number."""
    try:
        yield
    except OSError as error:
        message = f"Could not write {path}: {error.strerror or error}. {remedy}"
        raise OSError(*filter(None, [error.errno, message])) from error
