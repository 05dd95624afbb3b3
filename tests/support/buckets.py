"""A real S3 server on loopback, and a proxy in front of it that can misbehave."""

import contextlib
import http.client
import http.server
import os
import shutil
import subprocess
import threading
import time
from typing import NamedTuple

import botocore.session
import pytest
from support.processes import free_address

BUCKET, KEY_ID, SECRET = "runs", "made-up-key-id", "made-up-secret"


def environment(address, home):
    """Settings with which no client looks beyond `address` and `home`."""
    return {
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(home / "config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(home / "credentials"),
        "BOTO_CONFIG": str(home / "boto"),
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def aim_at(monkeypatch, address, home):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in environment(address, home).items():
        monkeypatch.setenv(name, value)


@contextlib.contextmanager
def minio(folder):
    """The address of a server that has one empty bucket."""
    program = shutil.which(os.environ.get("SHARDWISE_MINIO", "minio"))
    if program is None:
        give_up = (
            pytest.fail if os.environ.get("SHARDWISE_REQUIRE_MINIO") else pytest.skip
        )
        give_up("There is no S3 server to test against. `make minio` installs one.")
    address = free_address()
    settings = {
        "HOME": str(folder),
        "PATH": os.defpath,
        "MINIO_ROOT_USER": KEY_ID,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_CI_CD": "on",  # It then reserves little memory, and takes any disk.
    }
    command = [program, "server", "--quiet", "--address", address, folder / "data"]
    with subprocess.Popen(command, env=settings, stdout=subprocess.DEVNULL) as server:
        try:
            while not _is_ready(address):
                assert server.poll() is None
                time.sleep(0.05)
            with pytest.MonkeyPatch.context() as patch:
                aim_at(patch, address, folder)
                client = botocore.session.Session().create_client("s3")
                with contextlib.closing(client):
                    client.create_bucket(Bucket=BUCKET)
            yield address
        finally:
            server.kill()


def _is_ready(address):
    with contextlib.suppress(OSError):
        return (
            Request("GET", "/minio/health/cluster", {}, b"", address).send()[0] == 200
        )


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes
    server: str

    def send(self):
        """The server's status, headers and body."""
        with contextlib.closing(http.client.HTTPConnection(self.server)) as connection:
            connection.request(self.method, self.path, self.body, self.headers)
            reply = connection.getresponse()
            return reply.status, dict(reply.getheaders()), reply.read()

    @property
    def is_copy(self):
        return "x-amz-copy-source" in self.headers

    @property
    def is_for_lock(self):
        return self.path.endswith("/_shardwise/lock")


def refusal(status, code="InternalError", text=""):
    body = f"<Error><Code>{code}</Code><Message>{text}</Message></Error>".encode()
    return status, {"Content-Length": str(len(body))}, body


class Proxy(http.server.ThreadingHTTPServer):
    """`answer(request)` gives each reply, or None to hang up without one."""

    request_queue_size = 64

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.answer = server, Request.send
        self.address = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def server_bind(self):
        # The base class would ask the resolver for this host's name.
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Relay(http.server.BaseHTTPRequestHandler):
    def relay(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        request = Request(self.command, self.path, headers, body, self.server.upstream)
        if (reply := self.server.answer(request)) is None:
            return
        status, headers, body = reply
        with contextlib.suppress(OSError):  # The client may have given up.
            self.send_response_only(status)
            for name, value in headers.items():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass
