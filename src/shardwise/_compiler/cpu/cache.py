"""The cache of compiled kernels. Whatever goes wrong here only costs a recompile.

An entry is a file named by its key. It holds a SHA-256 of the key and the object code,
and then the code. It appears by an atomic rename, so writers need no lock.

What is read from here is executed, so nothing is used that another user, root aside,
could have written or put in place.
"""

import hashlib
import logging
import os
import re
import stat
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from ..llvm import jit

MAX_BYTES = 256 * 2**20
KEY_DIGITS = 40
_SUFFIX = ".kernel"
# An entry, or what a killed writer left behind. The folder may hold other things too.
_OURS = re.compile(rf"([0-9a-f]{{{KEY_DIGITS}}}|partial-\w{{8}})\{_SUFFIX}")

# A later change of directory does not move the cache.
_absolute = cache(Path.absolute)
_say_once = cache(logging.getLogger("shardwise").warning)

_RECENT = 512
_lock = threading.Lock()
_recent: dict[str, bytes] = {}  # The least recently used comes first.


def digest(target: jit.Target, text: str) -> str:
    versions = f"{target} {llvmlite.__version__} {llvm.llvm_version_info}"
    return hashlib.sha256(f"{versions}\n{text}".encode()).hexdigest()[:KEY_DIGITS]


def cached_code(text: str, target: jit.Target) -> bytes:
    """A module's object code: from memory, from the disk, or else compiled now."""
    key = digest(target, text)
    with _lock:
        code = _recent.pop(key, None) or load(key)
        if code is None:
            code = jit.object_code(text, target)
            save(key, code)
        _recent[key] = code
        if len(_recent) > _RECENT:
            del _recent[next(iter(_recent))]
    return code


class UnusableCacheError(OSError):
    """The cache has no place, or one that is not safe."""


def folder() -> Path | None:
    """The cache's folder, made if need be, or an `OSError` that says why not.

    `SHARDWISE_CACHE_DIR` moves it or, if empty, turns it off.
    """
    chosen = os.environ.get("SHARDWISE_CACHE_DIR")
    if chosen == "":
        return None
    if chosen and "://" in chosen:
        raise UnusableCacheError(f"{chosen} is not on a mounted file system")
    try:
        path = Path(chosen or platformdirs.user_cache_path("shardwise") / "kernels")
        path = path.expanduser()
    except RuntimeError as error:
        raise UnusableCacheError("there is no home folder") from error
    # Links are followed once, here, so that the path which is checked is the one used.
    home = Path(os.path.realpath(_absolute(path)))
    for step in *reversed(home.parents), home:
        if not os.path.lexists(step):
            with suppress(FileExistsError):
                step.mkdir(0o700)
                step.chmod(0o700)  # The umask may have taken the owner's own rights.
        status = step.lstat()
        if not stat.S_ISDIR(status.st_mode):
            raise UnusableCacheError(f"{step} is not a folder")
        # In a sticky folder, such as /tmp, others cannot replace what is ours.
        sticky = step != home and bool(status.st_mode & stat.S_ISVTX)
        if not _is_protected(status, sticky):
            raise UnusableCacheError(f"another user can write to {step}")
    return home


def _is_protected(status: os.stat_result, sticky: bool = False) -> bool:
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (0, os.geteuid()) and (sticky or not shared)


def _usable_folder() -> Path | None:
    try:
        return folder()
    except UnusableCacheError as error:
        _say_once(
            f"shardwise keeps no cache of kernels, because {error}. Set"
            " SHARDWISE_CACHE_DIR to a private folder, or to nothing for no cache."
        )
    except OSError:
        pass
    return None


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _open_plainly(path: str, flags: int) -> int:
    """Follows no link, and waits for no pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def load(key: str) -> bytes | None:
    if (home := _usable_folder()) is None:
        return None
    path = home / (key + _SUFFIX)
    try:
        with open(path, "rb", opener=_open_plainly) as file:
            status = os.fstat(file.fileno())
            if not (stat.S_ISREG(status.st_mode) and _is_protected(status)):
                return None
            data = file.read()
    except OSError:
        return None
    if data[:32] != _checksum(key, data[32:]):
        return None
    with suppress(OSError):
        os.utime(path)  # The least recently used go first.
    return data[32:]


def save(key: str, code: bytes) -> None:
    if (home := _usable_folder()) is None:
        return
    checksum = _checksum(key, code)
    with suppress(OSError):
        handle, temporary = tempfile.mkstemp(_SUFFIX, "partial-", home)
        try:
            with open(handle, "wb") as file:
                os.fchmod(handle, 0o600)
                file.write(checksum + code)
            os.replace(temporary, home / (key + _SUFFIX))
        except OSError:
            os.unlink(temporary)
        # A full cache has tens of thousands of entries, too many to list at each save.
        # The checksum draws lots, so that processes need share no count: on average
        # one save looks for each 256th of the limit that is written.
        if int.from_bytes(checksum[:4]) / 2**32 * MAX_BYTES / 256 < len(code):
            _evict(home)


def _evict(home: Path) -> None:
    """Frees a 16th of the limit, far more than is written before the next look."""
    entries = []
    for entry in os.scandir(home):
        if _OURS.fullmatch(entry.name):
            with suppress(OSError):
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid():
                    entries.append((status.st_mtime, status.st_size, entry.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MAX_BYTES * 15 / 16:
            with suppress(OSError):
                os.unlink(path)
