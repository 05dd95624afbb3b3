"""Replacing files so that a crash or a failed write never leaves half of one."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

STAGED_SUFFIX = ".partial"
_SYNCS_AT_ONCE = 8
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
# Windows syncs only a file that is open for writing, which a read-only one cannot be.
_TO_SYNC = os.O_RDWR if os.name == "nt" else os.O_RDONLY


def is_url(text: str) -> bool:
    """Even one that has lost a slash to `pathlib`. A drive of Windows is none."""
    return bool(re.search(r"://|^\s*[A-Za-z][\w+.-]+:[/\\]|^(s3|gs|az):", text))


def as_path(value: object, argument: str) -> Path:
    """A local path with its links followed, which no change of directory moves."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(
            f"`{argument}` must be a path, as a string or a pathlib.Path, but got "
            f"{type(value).__name__}."
        )
    if is_url(str(value)) or value == "":
        found = "a URL" if value else "''"  # A URL may hold a password.
        raise ValueError(
            f"`{argument}` must be a path on a mounted file system, but got {found}."
        )
    return Path(os.path.realpath(Path(value).expanduser()))


def status(path: Path) -> os.stat_result | None:
    """None if nothing is there. Unlike `Path.exists`, this raises if it cannot tell."""
    try:
        return path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None


def contents(path: Path) -> bytes | None:
    """The same for a file's bytes. `numpy.fromfile` takes an error for the end."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


class Transaction:
    """Files that are staged in `scratch`, and then moved into place in order."""

    def __init__(self, scratch: Path):
        self._scratch = scratch
        self._moves: list[tuple[Path, Path]] = []

    def open(self, target: Path) -> IO[bytes]:
        """A new file that will replace `target`, with its permissions."""
        staged = self._scratch / f".{uuid.uuid4().hex}{STAGED_SUFFIX}"
        self._moves.append((staged, target))
        old = status(target)
        # Private from its first byte, if the file that it replaces is.
        mode = old.st_mode & 0o777 if old else 0o666
        file = os.fdopen(os.open(staged, _CREATE, mode), "wb")
        if old:
            # Only root may give a file away, and some file systems have no modes.
            for owner in (-1, old.st_uid) if hasattr(os, "chown") else ():
                with contextlib.suppress(OSError):
                    os.chown(staged, owner, old.st_gid)
            with contextlib.suppress(OSError):
                shutil.copystat(target, staged)
        return file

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

    def close(self) -> None:
        """Remove whatever is still staged."""
        for staged, _ in self._moves:
            with contextlib.suppress(OSError):
                staged.unlink()
        self._moves.clear()


def _sync_folder(path: Path) -> None:
    # Windows and some network file systems cannot do this.
    with contextlib.suppress(OSError):
        _sync(path, os.O_RDONLY)


def _sync(path: Path, flags: int = _TO_SYNC) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def explaining_failure(path: object, remedy: str) -> Iterator[None]:
    """Say what could not be written, and what to do, keeping the error's number."""
    try:
        yield
    except OSError as error:
        message = f"Could not write {path}: {error.strerror or error}. {remedy}"
        raise OSError(*filter(None, [error.errno, message])) from error
