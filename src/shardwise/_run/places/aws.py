"""The server and the credentials for S3, from where the AWS command line finds them.

obstore reads no profiles, so botocore does the finding.
"""

import datetime
import errno
import os
from typing import TYPE_CHECKING

import botocore.session
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.exceptions import NoCredentialsError

if TYPE_CHECKING:
    from obstore.store import S3Config, S3Credential, S3CredentialProvider

# botocore renews temporary credentials at least this long before they expire.
_FRESH = datetime.timedelta(minutes=10)


def settings(url: str) -> "tuple[S3Config, S3CredentialProvider | None]":
    try:
        config, credentials = _find()
    except Exception as error:
        # It may hold a file of credentials, or what a program printed for them. And a
        # `FileNotFoundError` for that program would say that there is no store.
        kind = type(error).__name__
    else:
        if not config.get("endpoint", "https://").startswith(("http://", "https://")):
            raise OSError(
                errno.EINVAL,
                f"The server's address for {url} must start with https:// or http://. "
                "Correct AWS_ENDPOINT_URL, or `endpoint_url` in the profile",
            )
        return config, credentials
    raise PermissionError(
        errno.EACCES,
        f"There are no usable credentials for {url} ({kind}). Set AWS_ACCESS_KEY_ID "
        "and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or AWS_SKIP_SIGNATURE=true to read "
        "a public bucket",
    )


def _find() -> "tuple[S3Config, S3CredentialProvider | None]":
    session = botocore.session.Session()
    endpoints = ConfiguredEndpointProvider(
        session.full_config, session.get_scoped_config(), "s3"
    )
    config: S3Config = {}
    # A value that was read from a file often ends in a newline, which obstore rejects.
    if endpoint := endpoints.provide() or os.environ.get("AWS_ENDPOINT"):
        config["endpoint"] = endpoint.strip()
    if region := os.environ.get("AWS_REGION") or session.get_config_variable("region"):
        config["region"] = region.strip()
    if os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("true", "1"):
        config["skip_signature"] = True
        return config, None
    if (credentials := session.get_credentials()) is None:
        raise NoCredentialsError

    def current() -> "S3Credential":
        frozen = credentials.get_frozen_credentials()
        return {
            "access_key_id": frozen.access_key.strip(),
            "secret_access_key": frozen.secret_key.strip(),
            "token": frozen.token and frozen.token.strip(),
            "expires_at": datetime.datetime.now(datetime.UTC) + _FRESH,
        }

    current()  # A login that has expired is best reported from here.
    return config, current
