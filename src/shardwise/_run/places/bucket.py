"""A store under a prefix in a bucket, where a move is a copy made by the server."""

import collections
import contextlib
import errno
import functools
import io
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, ClassVar

from ..serialise.files import STAGED_SUFFIX
from . import lease
from .client import Client
from .place import PRIVATE, Transaction

# A request takes tens of milliseconds, whatever its size.
_AT_ONCE = 16


class Bucket:
    """A `Place` in an object store."""

    reads_at_once: ClassVar[int] = _AT_ONCE
    lag_seconds: ClassVar[float] = 0

    def __init__(self, url: str):
        self._url = url

    def __str__(self) -> str:
        return self._url

    def __reduce__(self) -> tuple[type["Bucket"], tuple[str]]:
        # The client holds credentials. Whoever unpickles this uses their own.
        return Bucket, (self._url,)

    @functools.cached_property
    def _client(self) -> Client:
        return Client(self._url)

    @functools.cached_property
    def _patient(self) -> Client:
        return self._client.patient()

    def open(self, name: str) -> IO[bytes]:
        if (content := self.read(name)) is None:
            raise FileNotFoundError(errno.ENOENT, f"There is no {self}/{name}")
        return io.BytesIO(content)

    def read(self, name: str) -> bytes | None:
        found = self._client.get(name)
        return None if found is None else found.content

    def entries(self, folder: str = "") -> set[str]:
        return self._client.entries(folder)

    def ignores_case(self) -> bool:
        return False

    @contextlib.contextmanager
    def claim(self) -> Iterator[str]:
        with lease.held(self._client) as token:
            if PRIVATE not in self.entries():
                raise OSError(
                    errno.ENOTDIR,
                    "Its server does not list what is written there, as happens if an "
                    "object has that name. Choose another `store`",
                )
            staged = [x for x in self.entries(PRIVATE) if x.endswith(STAGED_SUFFIX)]
            # After a pause, the list could hold what a later writer has staged.
            lease.confirm(self._client, token)
            self._client.delete([f"{PRIVATE}/{name}" for name in staged])
            yield token

    def shows(self, token: str) -> bool:
        return lease.is_held(self._client, token)

    def accepts(self, token: str) -> bool:
        name = _staged_name()
        try:
            self._client.put(name, b"")
        except PermissionError:
            return False
        self._client.delete([name])
        return True

    def transaction(self, token: str) -> Transaction:
        return _Copies(self._patient, self._client, token)


class _Copies:
    def __init__(self, client: Client, brief: Client, token: str):
        """`brief` is for after a failure, when `client` has waited long enough."""
        self._client, self._brief = client, brief
        self._token = token
        self._pool = ThreadPoolExecutor(_AT_ONCE, "shardwise-bucket")
        self._uploads: collections.deque[Future[None]] = collections.deque()
        # The staged name for each target. Those of one wave may arrive in any order.
        self._waves: list[dict[str, str]] = [{}]
        self._staged: list[str] = []

    def put(self, name: str, parts: Sequence[bytes | memoryview]) -> None:
        self._wait_for_uploads(2 * _AT_ONCE)  # This bounds the memory that they hold.
        self._staged.append(staged := _staged_name())
        self._waves[-1][name] = staged
        upload = self._pool.submit(self._client.put, staged, b"".join(parts))
        self._uploads.append(upload)

    def barrier(self) -> None:
        self._waves.append({})

    def commit(self) -> None:
        self._wait_for_uploads(0)
        # All is staged. So whoever takes over after this check will find it, and delete
        # it before reading the store, and no copy below can change what they have read.
        lease.confirm(self._client, self._token)
        try:
            for wave in self._waves:
                list(self._pool.map(self._client.copy, wave.values(), wave))
        except OSError:
            lease.confirm(self._brief, self._token)
            raise
        # Nor can a request of ours that timed out, and is still on its way.
        self._client.delete(self._staged)
        self._waves, self._staged = [{}], []

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        with contextlib.suppress(OSError):
            self._brief.delete(self._staged)

    def _wait_for_uploads(self, most: int) -> None:
        while len(self._uploads) > most:
            self._uploads.popleft().result()


def _staged_name() -> str:
    return f"{PRIVATE}/.{uuid.uuid4().hex}{STAGED_SUFFIX}"
