"""Requests to an object store through obstore, which is also what Zarr's store uses.

The text of obstore's errors holds URLs and the server's reply, and either can hold a
key or a token. So none of its errors is raised, chained or quoted.
"""

import datetime
import errno
import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import obstore
from obstore import exceptions
from obstore.store import AzureStore, GCSStore, ObjectStore, S3Store

if TYPE_CHECKING:
    from obstore import UpdateVersion
    from obstore.store import ClientConfig, RetryConfig

_T = TypeVar("_T")
# A failed request is repeated, with growing pauses. This may take a few minutes.
RETRIES = 10
TIMEOUT_SECONDS = 60.0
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

    def __init__(self, url: str, *, seconds: float | None = None):
        """With `seconds`, a request has that long, and is not repeated."""
        self.url = url
        timeout = datetime.timedelta(seconds=seconds or TIMEOUT_SECONDS)
        options: ClientConfig = {"timeout": timeout}
        retries: RetryConfig = {"max_retries": 0 if seconds else RETRIES}
        # obstore would decode a URL, where the clouds' own tools take it as it is.
        scheme, _, bucket, *prefix = url.split("/", 3)
        connect = functools.partial(
            _STORES[scheme],
            bucket,
            prefix="".join(prefix) or None,
            retry_config=retries,
        )
        if scheme == "s3:":
            from .aws import settings

            config, credentials = settings(url)
            connect = functools.partial(
                connect, config=config, credential_provider=credentials
            )
            if config.get("endpoint", "").startswith("http:"):
                options["allow_http"] = True
        self._store: ObjectStore = self._try(lambda: connect(client_options=options))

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

        return self._try(request)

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
            self._try(lambda: request(names))

    def _try(self, request: Callable[[], _T]) -> _T:
        try:
            return request()
        except _FAILURES as error:
            is_denied = isinstance(error, _DENIALS)
            shown = dict.fromkeys(_SHOWN.findall(str(error))) or [type(error).__name__]
        # Out here, the error is not even the new one's context.
        raise OSError(
            errno.EACCES if is_denied else errno.EIO,
            f"A request to {self.url} failed ({', '.join(shown)}). Check the network, "
            "the credentials, and the bucket's name and region",
        )
