"""A store in a folder, with the system's lock and its renames."""

import contextlib
import dataclasses
import errno
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, ClassVar

import filelock

from ..serialise import files
from .place import LOCK, PRIVATE, Transaction, busy

_MARKER = "lock.held"
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)


@dataclasses.dataclass(frozen=True)
class Folder:
    """A `Place` on a mounted file system."""

    path: Path
    reads_at_once: ClassVar[int] = 1
    lag_seconds: ClassVar[float] = 60  # By default, NFS caches a folder for so long.

    def __str__(self) -> str:
        return str(self.path)

    def open(self, name: str) -> IO[bytes]:
        return (self.path / name).open("rb")

    def read(self, name: str) -> bytes | None:
        return files.contents(self.path / name)

    def entries(self, folder: str = "") -> set[str]:
        try:
            return set(os.listdir(self.path / folder))
        except FileNotFoundError:
            return set()
        except NotADirectoryError:
            if folder:
                return set()
            raise ValueError(
                f"`store` must be a folder, but {self.path} is a file."
            ) from None

    def ignores_case(self) -> bool:
        return (self.path / PRIVATE.upper()).exists()

    @contextlib.contextmanager
    def claim(self) -> Iterator[str]:
        private, token = self.path / PRIVATE, uuid.uuid4().hex
        private.mkdir(parents=True, exist_ok=True)
        with _locked(private):
            try:
                _remove_staged(private)
                self._scratch(token).mkdir()
                yield token
            finally:
                with contextlib.suppress(OSError):
                    _remove_staged(private)
                    # A first call that fails leaves nothing behind.
                    if os.listdir(private) == [LOCK] and self.entries() == {PRIVATE}:
                        (private / LOCK).unlink()
                        private.rmdir()

    def shows(self, token: str) -> bool:
        return self._scratch(token).name in self.entries(PRIVATE)

    def accepts(self, token: str) -> bool:
        return os.access(self._scratch(token), os.W_OK)

    def transaction(self, token: str) -> Transaction:
        return _Renames(self.path, self._scratch(token))

    def _scratch(self, token: str) -> Path:
        return self.path / PRIVATE / f".{token}{files.STAGED_SUFFIX}"


class _Renames(files.Transaction):
    def __init__(self, root: Path, scratch: Path):
        super().__init__(scratch)
        self._root = root

    def put(self, name: str, parts: Sequence[bytes | memoryview]) -> None:
        with self.open(self._root / name) as file:
            file.writelines(parts)

    def barrier(self) -> None:
        """Renames are made one by one, in order."""


def _remove_staged(private: Path) -> None:
    for staged in list(private.glob(f".*{files.STAGED_SUFFIX}")):
        # A process that has outlived its leader may still be adding files there.
        gone = staged.rename(private / f".{uuid.uuid4().hex}{files.STAGED_SUFFIX}")
        (shutil.rmtree if gone.is_dir() else os.unlink)(gone)


@contextlib.contextmanager
def _locked(private: Path) -> Iterator[None]:
    """Hold the lock in a store's private folder, or raise at once."""
    # The system releases this lock when its holder dies, so it never goes stale.
    native = filelock.FileLock(private / LOCK, blocking=False, fallback_to_soft=False)
    # One node may lack flock where another has it, so the marker binds both.
    marker = filelock.SoftFileLock(private / _MARKER, blocking=False)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(native)
        except filelock.Timeout:
            raise busy(private.parent) from None
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        try:
            if not native.is_locked or (private / _MARKER).exists():
                stack.enter_context(marker)
        except filelock.Timeout:
            raise RuntimeError(
                f"Another writer has marked the store at {private.parent} as its own. "
                "Its file system does not support flock, so the mark outlives a run "
                f"that was killed. If that run has ended, delete {private / _MARKER} "
                "and repeat the call."
            ) from None
        yield
