"""Requests to an object store through obstore, which is also what Zarr's store uses.

The text of obstore's errors holds URLs and the server's reply, and either can hold a
key or a token. So none of its errors is raised, chained or quoted.
"""

import copy
import datetime
import errno
import functools
import os
import re
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import obstore
from obstore import exceptions
from obstore.store import AzureStore, GCSStore, ObjectStore, S3Store

if TYPE_CHECKING:
    from obstore import UpdateVersion
    from obstore.store import BackoffConfig, ClientConfig, RetryConfig

_T = TypeVar("_T")
# A failed request is repeated for a while, with pauses that grow to 15 s. Ctrl-C cannot
# end that, and a wrong address should show soon, so only a run's writes wait long.
RETRIES = 100
BRIEF_SECONDS, PATIENT_SECONDS = 3.0, 180.0
TIMEOUT_SECONDS = 60.0
_RECONNECTIONS = 3
_BACKOFF: "BackoffConfig" = {
    "init_backoff": datetime.timedelta(seconds=0.1),
    "max_backoff": datetime.timedelta(seconds=15),
    "base": 3,  # A pause is drawn from below this multiple, so with 2 they hardly grow.
}
_STORES = {"s3:": S3Store, "gs:": GCSStore, "az:": AzureStore}
_FAILURES = (exceptions.BaseError, OSError, ValueError, NotImplementedError)
_CONFLICTS = (exceptions.AlreadyExistsError, exceptions.PreconditionError)
_DENIALS = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError)
# The parts of an error's text that are safe to show. They decide nothing.
_SHOWN = re.compile(
    r"(?<=status code: )\d{3}|(?<=<Code>)[A-Za-z]{1,40}(?=</Code>)|timed out"
    r"|Connection refused|dns error|invalid peer certificate"
    r"|incorrectly configured region|Account must be specified"
)


class Object(NamedTuple):
    content: bytes
    version: "UpdateVersion"
    modified: datetime.datetime


class Client:
    """The objects under one URL. Every failure is an `OSError`."""

    def __init__(self, url: str):
        self.url = url
        self._options: ClientConfig = {}
        # obstore would decode a URL, where the clouds' own tools take it as it is.
        scheme, _, bucket, *prefix = url.split("/", 3)
        self._connect = functools.partial(
            _STORES[scheme], bucket, prefix="".join(prefix) or None
        )
        if scheme == "s3:":
            from .aws import settings

            config, credentials = settings(url)
            self._connect = functools.partial(
                self._connect, config=config, credential_provider=credentials
            )
            if config.get("endpoint", "").startswith("http:"):
                self._options["allow_http"] = True
        self._open(TIMEOUT_SECONDS, BRIEF_SECONDS)

    def hasty(self, seconds: float) -> "Client":
        """One whose requests have this long, and are not repeated."""
        other = copy.copy(self)
        other._open(seconds, 0)
        return other

    def patient(self) -> "Client":
        """One that sits out a few minutes without the server."""
        other = copy.copy(self)
        other._open(TIMEOUT_SECONDS, PATIENT_SECONDS)
        return other

    def get(self, name: str) -> Object | None:
        def request() -> Object | None:
            try:
                reply = obstore.get(self._store, name)
            except FileNotFoundError:
                return None
            meta = reply.meta
            version: UpdateVersion = {"e_tag": meta["e_tag"]}
            if meta["version"] is not None:
                version["version"] = meta["version"]
            return Object(bytes(reply.bytes()), version, meta["last_modified"])

        return self._try(request)

    def entries(self, folder: str) -> set[str]:
        found = self._try(
            lambda: obstore.list_with_delimiter(self._store, folder or None)
        )
        paths = [*found["common_prefixes"], *(x["path"] for x in found["objects"])]
        # Consoles make an empty folder by putting an object with the folder's name.
        return {os.path.basename(path) for path in paths if path != folder}

    def put(self, name: str, content: bytes) -> None:
        self._try(lambda: obstore.put(self._store, name, content))

    def swap(self, name: str, old: "UpdateVersion | None", content: bytes) -> bool:
        """Write an object if it has this version, or none. A lost reply gives False."""

        def request() -> bool:
            try:
                obstore.put(self._store, name, content, mode=old or "create")
            except _CONFLICTS:
                return False
            return True

        return self._insist(request)

    def copy(self, source: str, target: str) -> None:
        self._try(lambda: obstore.copy(self._store, source, target, overwrite=True))

    def delete(self, names: Sequence[str]) -> None:
        """Objects that are absent are no error."""

        def request(names: Sequence[str]) -> None:
            try:
                obstore.delete(self._store, list(names))
            except FileNotFoundError:  # Unlike S3, Google and Azure say so, and stop.
                for name in names if len(names) > 1 else ():
                    request([name])

        if names:
            self._insist(lambda: request(names))

    def _open(self, timeout: float, repeating: float) -> None:
        self._repeating = repeating
        options = self._options | {"timeout": datetime.timedelta(seconds=timeout)}
        retries: RetryConfig = {
            "max_retries": RETRIES if repeating else 0,
            "retry_timeout": datetime.timedelta(seconds=repeating),
            "backoff": _BACKOFF,
        }
        self._store: ObjectStore = self._try(
            lambda: self._connect(client_options=options, retry_config=retries)
        )

    def _insist(self, request: Callable[[], _T]) -> _T:
        """For a request that obstore will not send again once its connection breaks.

        MinIO closes one at a failed condition, and the next request may be on it.
        """
        deadline = time.monotonic() + self._repeating
        for _ in range(min(RETRIES, _RECONNECTIONS)):
            try:
                return self._try(request)
            except OSError as error:
                if error.errno == errno.EACCES or time.monotonic() >= deadline:
                    raise
        return self._try(request)

    def _try(self, request: Callable[[], _T]) -> _T:
        try:
            return request()
        except BaseException as error:
            # Rust panics at a setting that is no valid URL or header, with a type that
            # cannot be imported.
            if not (isinstance(error, _FAILURES) or _is_panic(error)):
                raise
            is_denied = isinstance(error, _DENIALS)
            shown = dict.fromkeys(_SHOWN.findall(str(error))) or [type(error).__name__]
        # Out here, the error is not even the new one's context.
        raise OSError(
            errno.EACCES if is_denied else errno.EIO,
            f"A request to {self.url} failed ({', '.join(shown)}). Check the network, "
            "the credentials, and the bucket's name and region",
        )


def _is_panic(error: BaseException) -> bool:
    return type(error).__name__ == "PanicException"
