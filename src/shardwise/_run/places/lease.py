"""One writer at a time in a bucket, by conditional writes of one object.

The object holds its writer's token, or "free". The writer changes it every few
seconds, and one that stands still may be taken over. That only decides who writes: a
wrong guess that a writer is dead does no harm, since it can then move nothing.
"""

import contextlib
import errno
import threading
import time
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..serialise.files import STAGED_SUFFIX
from .client import Client, Object
from .place import LOCK, PRIVATE, busy

if TYPE_CHECKING:
    from obstore import UpdateVersion

# Google allows one write a second to an object.
BEAT_SECONDS = 2.0
LEASE_SECONDS = 10.0
_FREE = "free"
_NAME = f"{PRIVATE}/{LOCK}"


@contextlib.contextmanager
def held(client: Client) -> Iterator[str]:
    """Hold the lock, and give its token."""
    token, ended = uuid.uuid4().hex, threading.Event()
    # A renewal that hangs must not hold up the next one, nor the end of the run.
    hasty = client.hasty(max(LEASE_SECONDS / 3, 1))

    def renew() -> None:
        while not ended.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError):
                _replace(hasty, token, _content(token))

    renewing = threading.Thread(target=renew, name="shardwise-lease", daemon=True)
    renewing.start()
    try:
        _acquire(client, token)
        yield token
    finally:
        ended.set()
        renewing.join()
        # If this fails, the lease runs out.
        with contextlib.suppress(OSError):
            _replace(hasty, token, _content(_FREE))


def is_held(client: Client, token: str) -> bool:
    return _has(client.get(_NAME), token)


def confirm(client: Client, token: str) -> None:
    """Raise unless the lock is still this writer's. Once lost, it never is again."""
    if not is_held(client, token):
        raise RuntimeError(
            f"Another writer has taken over the store at {client.url}, since this one "
            f"gave no sign of life for {LEASE_SECONDS:g} s. The store is intact. "
            "Repeat the call once that run has ended."
        )


def _acquire(client: Client, token: str) -> None:
    before = client.get(_NAME)
    if before and not _is_free(before):
        before = _outlast(client, before)
    try:
        client.swap(_NAME, before.version if before else None, _content(token))
    except OSError:
        if not is_held(client, token):
            raise
    # The reply may have been lost, so only the object says who won.
    if not is_held(client, token):
        raise busy(client.url)
    stale: UpdateVersion = {"e_tag": '"0"', "version": "1"}
    if any(client.swap(_NAME, old, _content(token)) for old in (None, stale)):
        raise OSError(
            errno.ENOTSUP,
            "Its server ignores If-None-Match or If-Match, so it could not keep a "
            "second writer out. Upgrade the server, or choose another `store`",
        )


def _outlast(client: Client, lock: Object) -> Object | None:
    """The lock once it is free or its lease has run out. A sign of life raises."""
    deadline = time.monotonic() + LEASE_SECONDS - _age(client, lock)
    while time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 8)
        if (now := client.get(_NAME)) is None or _is_free(now):
            return now
        if now.content != lock.content:
            raise busy(client.url)
    return lock


def _age(client: Client, lock: Object) -> float:
    """At least how old the lock is, by the server's clock: ours may be wrong."""
    name = f"{PRIVATE}/.{uuid.uuid4().hex}{STAGED_SUFFIX}"
    client.put(name, b"")
    now = client.get(name) or lock
    client.delete([name])
    # Times are given in whole seconds.
    return max((now.modified - lock.modified).total_seconds() - 1, 0)


def _replace(client: Client, token: str, content: bytes) -> None:
    if (lock := client.get(_NAME)) and _has(lock, token):
        client.swap(_NAME, lock.version, content)


def _is_free(lock: Object) -> bool:
    # It is empty in a store that was copied from a folder.
    return not lock.content or _has(lock, _FREE)


def _has(lock: Object | None, token: str) -> bool:
    return lock is not None and lock.content.startswith(token.encode())


def _content(token: str) -> bytes:
    """Never the same twice: a version is a digest, and a late write could match it."""
    return f"{token} {uuid.uuid4().hex}\n".encode()
