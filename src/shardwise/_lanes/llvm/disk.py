"""The disk cache of compiled kernels. Whatever goes wrong here only costs a recompile.

An entry is a file named by its key. It holds a SHA-256 of the key and the object code,
and then the code. It appears by an atomic rename, so writers need no lock.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

MAX_BYTES = 256 * 2**20
_SUFFIX = ".kernel"


def folder() -> Path | None:
    """Where the cache is. `SHARDWISE_CACHE_DIR` moves it or, if empty, turns it off."""
    chosen = os.environ.get("SHARDWISE_CACHE_DIR")
    if chosen is None:
        return platformdirs.user_cache_path("shardwise") / "kernels"
    return Path(chosen) if chosen else None


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def load(key: str) -> bytes | None:
    if (home := folder()) is None:
        return None
    path = home / (key + _SUFFIX)
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if data[:32] != _checksum(key, data[32:]):
        return None
    with suppress(OSError):
        os.utime(path)  # The least recently used go first.
    return data[32:]


def save(key: str, code: bytes) -> None:
    if (home := folder()) is None:
        return
    with suppress(OSError):
        # What is read from here is executed, so only its owner may write to it.
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        # With this suffix, what a killed writer leaves behind is evicted in its turn.
        handle, temporary = tempfile.mkstemp(_SUFFIX, "partial-", home)
        with open(handle, "wb") as file:
            file.write(_checksum(key, code) + code)
        os.replace(temporary, home / (key + _SUFFIX))
        _evict(home)


def _evict(home: Path) -> None:
    entries = []
    for entry in os.scandir(home):
        if entry.name.endswith(_SUFFIX):
            with suppress(OSError):
                status = entry.stat()
                entries.append((status.st_mtime, status.st_size, entry.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MAX_BYTES:
            with suppress(OSError):
                os.unlink(path)
