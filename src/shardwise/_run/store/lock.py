"""One writer at a time."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import filelock

NATIVE = "lock"
_MARKER = "lock.held"
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)


@contextlib.contextmanager
def locked(private: Path) -> Iterator[None]:
    """Hold the lock in a store's private folder, or raise at once."""
    # The system releases this lock when its holder dies, so it never goes stale.
    native = filelock.FileLock(private / NATIVE, blocking=False, fallback_to_soft=False)
    # One node may lack flock where another has it, so the marker binds both.
    marker = filelock.SoftFileLock(private / _MARKER, blocking=False)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(native)
        except filelock.Timeout:
            raise RuntimeError(
                f"Another writer holds the lock on the store at {private.parent}. Wait "
                "for that run to end, or choose another `store`. `open_run` can read "
                "it meanwhile."
            ) from None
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
