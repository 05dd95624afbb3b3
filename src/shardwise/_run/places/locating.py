"""From the argument `store` to a place. No message repeats a URL that is refused."""

import os
import re

from .. import extras
from ..serialise.files import as_path, is_url
from .place import Place

_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az"}
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]{1,11})://([^/]*)(.*)", re.DOTALL)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_EXPECTED = "`store` must be a folder, or a URL that starts with s3://, gs:// or az://"


def locate(store: object) -> Place:
    """The folder or the bucket that `store` names. Nothing is read or made."""
    extras.require("zarr", "filelock", "google_crc32c", purpose="A store")
    # The paths of cloud libraries print as URLs. Their `__fspath__` may download.
    if isinstance(store, str | os.PathLike) and is_url(str(store)):
        url = _checked(str(store))
        needed = ["obstore", *["botocore"] * url.startswith("s3")]
        extras.require(*needed, purpose="A store in a bucket", extra="cloud")
        from .bucket import Bucket

        return Bucket(url)
    from .folder import Folder

    return Folder(as_path(store, "store"))


def _checked(url: str) -> str:
    if not (match := _URL.fullmatch(url)):
        raise ValueError(
            f"{_EXPECTED}, but it is neither. Pass a URL as a string: pathlib.Path "
            "drops one of its slashes."
        )
    scheme, bucket, prefix = match.groups()
    if scheme.lower() not in _SCHEMES:
        raise ValueError(f"{_EXPECTED}, but it starts with {scheme}://.")
    scheme, prefix = _SCHEMES[scheme.lower()], prefix.rstrip("/")
    if not _BUCKET.fullmatch(bucket) or re.search(r"[?#]", prefix):
        raise ValueError(
            f"`store` must have the form {scheme}://bucket/folder, with no user, "
            "password, port or query. Give credentials and the server's address in "
            "the environment, as in AWS_PROFILE and AWS_ENDPOINT_URL."
        )
    if re.search(r"/\.{0,2}(/|$)|[\x00-\x1f\x7f]", prefix):
        raise ValueError(
            '`store` must not have a folder named "", "." or "..", or a control '
            "character: a bucket would take them literally."
        )
    return f"{scheme}://{bucket}{prefix}"
