"""Stores on a real S3 server, reached through a proxy that can misbehave."""

import itertools
import json
import os
import pickle
import re
import signal
import socket
import struct
import sys
import threading
import time
import traceback
import types
import uuid
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import obstore
import pytest
import xarray
import zarr
from numpy.testing import assert_array_equal
from support import buckets
from support.buckets import BUCKET, KEY_ID, SECRET, Request, refusal
from support.processes import join_pair, run_pair
from support.runs import bits, identity, python, result_bits, snapshot

import shardwise as sw
from shardwise._run.places import aws, client, lease
from shardwise._run.store import manifest

X = np.where(np.arange(64) == 20, np.nan, np.arange(64)).astype(np.float32)
pytestmark = pytest.mark.filterwarnings("ignore:.*members failed")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with buckets.minio(tmp_path_factory.mktemp("minio")) as address:
        yield address


@pytest.fixture
def proxy(server, monkeypatch, tmp_path):
    monkeypatch.setattr(manifest, "BLOCK_ROWS", 16)
    monkeypatch.setattr(client, "RETRIES", 0)
    with buckets.Proxy(server) as proxy:
        buckets.aim_at(monkeypatch, proxy.address, tmp_path)
        yield proxy


@pytest.fixture
def url(proxy):
    return f"s3://{BUCKET}/{uuid.uuid4().hex}/run.zarr"


@pytest.fixture
def direct(server, url):
    """The store, past the proxy and past shardwise."""
    options = {"endpoint": f"http://{server}", "client_options": {"allow_http": True}}
    return obstore.store.from_url(url, **options)


@pytest.fixture
def short_lease(monkeypatch):
    """Whoever holds the lock is taken for dead at once, and never renews it."""
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 1000)


def objects(direct):
    names = (x["path"] for x in obstore.list(direct).collect())
    read = lambda name: bytes(obstore.get(direct, name).bytes())
    return {name: read(name) for name in names if name != "_shardwise/lock"}


def run(store, n=40, **options):
    return sw.run(identity, n, store=store, **{"inputs": X[:n], "chunk": 32} | options)


def test_a_bucket_gets_the_same_files_as_a_folder(url, direct, tmp_path):
    member = lambda x: {"a/b": x, "価格 [#1]+": jnp.stack([x, -x])}
    for store, n in itertools.product([url, tmp_path / "run"], [21, 40]):
        local = sw.run(member, n, inputs=X[:n], store=store, chunk=32)
    files = {str(name): x for name, x in snapshot(tmp_path / "run").items()}
    assert objects(direct) | {"_shardwise/lock": b""} == files
    assert result_bits(sw.open_run(url)) == result_bits(local)
    dataset = xarray.open_zarr(zarr.storage.ObjectStore(direct, read_only=True))
    assert_array_equal(dataset["価格 [#1]+"][:, 1], -X[:40])


def test_a_damaged_object_is_found_and_recomputed(url, direct):
    run(url)
    intact = objects(direct)
    obstore.put(direct, "output/c/1", intact["output/c/0"])
    obstore.delete(direct, "output/c/2")
    with pytest.raises(OSError, match="damaged"):
        sw.open_run(url).outputs[:]
    with pytest.warns(RuntimeWarning, match="recomputed 2 of its chunks"):
        run(url)
    assert objects(direct) == intact


def test_what_is_no_store_is_refused_and_left_alone(url, direct):
    with pytest.raises(FileNotFoundError, match="no store"):
        sw.open_run(url)
    obstore.put(direct, "notes.txt", b"mine")
    with pytest.raises(ValueError, match="not a shardwise store"):
        run(url)
    assert len(obstore.list(direct).collect()) == 1
    with pytest.raises(NotADirectoryError, match="an object has that name"):
        run(f"{url}/notes.txt")  # MinIO would take the writes, and hide them.
    with pytest.raises(OSError, match="NoSuchBucket"):
        run("s3://no-such-bucket/run")


FAULTS = [
    lambda request: refusal(500),
    lambda request: refusal(503, "SlowDown"),
    lambda request: refusal(403, "AccessDenied"),
    lambda request: None,
    lambda request: request.send() and None,  # It has its effect, and no reply.
]


def test_no_failed_request_is_taken_for_damage_or_absence(url, proxy, short_lease):
    def answer(request):
        """In each call, one request of a kind that has not failed yet does."""
        kind = request.method, re.sub(r"[0-9a-f]{32}|\d+$", "", request.path)
        with choosing:
            if is_chosen := len(failed) < calls and kind not in failed:
                failed.add(kind)
        return next(faults)(request) if is_chosen else request.send()

    run(url, 30)
    failed, faults, choosing = set(), itertools.cycle(FAULTS), threading.Lock()
    proxy.answer = answer
    for calls in itertools.count(1):
        try:  # A warning of damage would fail the test too.
            run(url)
        except OSError as error:
            assert "A request to" in str(error) and "damaged" not in str(error)
        if len(failed) < calls:
            break
    proxy.answer = Request.send
    assert len(failed) > 15
    assert result_bits(sw.open_run(url)) == result_bits(run(None))


def test_a_timeout_or_half_a_reply_is_no_damage(url, proxy, monkeypatch):
    def half(request):
        status, headers, body = request.send()
        return status, headers, body[: len(body) // 2]

    def late(request):
        over.wait()

    run(url)
    over = threading.Event()
    for fault, name in itertools.product([half, late], ["progress.npz", "c/0"]):
        proxy.answer = lambda r, f=fault, x=name: (
            f(r) if r.path.endswith(x) else r.send()
        )
        monkeypatch.setattr(client, "TIMEOUT_SECONDS", 0.5 if fault is late else 60)
        with pytest.raises(OSError, match="A request to"):
            sw.open_run(url).outputs[:]
    over.set()


@pytest.mark.parametrize("instead", [refusal(503), None], ids=["503", "reset"])
def test_a_run_goes_on_although_each_write_loses_its_first_reply(
    url, proxy, monkeypatch, instead
):
    def answer(request):
        reply, key = request.send(), (request.path, request.body)
        if request.method == "GET" or key in seen:
            return reply
        seen.add(key)
        own.resets = instead is None
        return instead

    def hang_up(connection):
        if getattr(own, "resets", False):
            linger = struct.pack("ii", 1, 0)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        connection.close()

    seen, own = set(), threading.local()
    proxy.answer, proxy.shutdown_request = answer, hang_up
    monkeypatch.setattr(client, "RETRIES", 1)
    assert_array_equal(run(url, 10).outputs[:], X[:10])


def test_a_run_sits_out_a_failure_that_a_reader_reports(url, proxy, monkeypatch):
    def answer(request):
        is_hit = request.is_copy or request.path.endswith("progress.npz")
        return refusal(503) if is_hit and next(failures, False) else request.send()

    monkeypatch.setattr(client, "RETRIES", 5)
    monkeypatch.setattr(client, "BRIEF_SECONDS", 0)
    assert run(url, 10).done == 10
    failures, proxy.answer = iter([True]), answer
    with pytest.raises(OSError, match="503"):
        sw.open_run(url)
    failures = iter([False, True])  # The first is a read, before the run has begun.
    assert run(url, 12).done == 12


def test_a_server_that_ignores_conditions_is_refused(url, direct, proxy):
    def answer(request):
        status, headers, body = request.send()
        return (200, {"ETag": '"1"'}, b"") if status == 412 else (status, headers, body)

    proxy.answer = answer
    with pytest.raises(OSError, match="ignores If-None-Match"):
        run(url)
    assert not objects(direct)


def test_of_two_writers_that_find_the_lock_free_one_is_refused(url, proxy):
    def answer(request):
        if request.is_for_lock and request.method == "PUT" and next(writes) < 2:
            both.wait()
        if request.is_copy:
            refused.wait()
        return request.send()

    def attempt(_):
        try:
            return run(url).done
        except RuntimeError as error:
            refused.set()
            return str(error)[:14]

    writes, both, refused = itertools.count(), threading.Barrier(2), threading.Event()
    proxy.answer = answer
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(attempt, range(2))) == {40, "Another writer"}


@pytest.mark.parametrize(
    "is_where",
    [
        lambda request: request.method == "PUT" and request.path.endswith(".partial"),
        lambda request: request.is_copy and "/c/" in request.path,
        lambda request: request.is_copy and request.path.endswith("run.zarr/zarr.json"),
        lambda request: request.is_copy and request.path.endswith("progress.npz"),
    ],
    ids=["staging", "a block", "the manifest", "the commit"],
)
def test_a_paused_writer_cannot_touch_a_store_that_was_taken_over(
    url, direct, proxy, short_lease, is_where
):
    def answer(request):
        if is_where(request) and not is_paused.is_set():
            is_paused.set()
            may_go_on.wait()
        return request.send()

    run(url, 20)
    is_paused, may_go_on, proxy.answer = threading.Event(), threading.Event(), answer
    with ThreadPoolExecutor(1) as pool:
        paused = pool.submit(run, url, 25)
        try:
            assert is_paused.wait(60)
            run(url, 64)
            after = objects(direct)
        finally:
            may_go_on.set()
        with pytest.raises(RuntimeError, match="taken over"):
            paused.result()
    assert objects(direct) == after
    assert_array_equal(sw.open_run(url).outputs[:], X)


def test_an_old_lock_is_taken_over_with_no_wait(url, direct, proxy, monkeypatch):
    def answer(request):
        status, headers, body = request.send()
        if request.is_for_lock:
            headers["Last-Modified"] = "Sat, 01 Jan 2000 00:00:00 GMT"
        return status, headers, body

    obstore.put(direct, "_shardwise/lock", b"a run that was killed")
    proxy.answer = answer
    monkeypatch.setattr(lease, "time", types.SimpleNamespace(monotonic=time.monotonic))
    assert run(url).done == 40


def study(store, chunk, **options):
    member = lambda key, scale: scale * jr.normal(key, (2,))
    options |= {"key": jr.key(0), "store": store, "chunk": chunk, "quantiles": True}
    options |= {"replicates": 5000, "until_stderr": 0.2}
    return sw.sweep(member, {"scale": [0.5, 1.0, 2.0]}, **options)


def study_bits(result):
    return result_bits(result)[1], bits([result.done, result.quantile(0.3)])


def test_a_killed_sweep_keeps_others_out_and_then_resumes(url, proxy, monkeypatch):
    def answer(request):
        is_commit = request.is_copy and request.path.endswith("progress.npz")
        if is_commit and next(commits) == 3:  # Its blocks and manifest have arrived.
            is_halfway.set()
            is_killed.wait()
            return None
        return request.send()

    commits, is_halfway, is_killed = (
        itertools.count(),
        threading.Event(),
        threading.Event(),
    )
    proxy.answer = answer
    with python(
        f"import runpy; runpy.run_path({__file__!r})['study']({url!r}, 50)"
    ) as child:
        try:
            while not is_halfway.wait(0.1):
                assert child.poll() is None
            with pytest.raises(RuntimeError, match="Another writer holds"):
                study(url, 512)
        finally:
            child.kill()
            is_killed.set()
    assert child.returncode == -signal.SIGKILL
    assert sw.open_run(url).done.sum() == 100
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.5)
    assert study_bits(study(url, 512)) == study_bits(study(None, 512))


def test_two_processes_write_one_store(url, direct, proxy):
    pair = run_pair(__file__, url)
    assert [p.returncode for p in pair] == [0, 0], pair[0].stderr + pair[1].stderr
    assert study_bits(sw.open_run(url)) == study_bits(study(None, 512))
    assert not [name for name in objects(direct) if name.endswith(".partial")]


def test_a_profile_gives_the_credentials_and_the_server(url, monkeypatch, tmp_path):
    (tmp_path / "config").write_text(
        f"[profile lab]\nendpoint_url = {os.environ['AWS_ENDPOINT_URL']}\n"
    )
    (tmp_path / "credentials").write_text(
        f"[lab]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n"
    )
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.delenv(name)
    with pytest.raises(PermissionError, match=r"no usable credentials.*AWS_PROFILE"):
        run(url)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert run(url).done == 40
    with monkeypatch.context() as patch:  # No client is made without an address.
        patch.delenv("AWS_ENDPOINT_URL")
        found = aws.settings(url)[0]["endpoint"]
    assert found == os.environ["AWS_ENDPOINT_URL"]


def test_a_mistake_in_the_settings_is_explained(url, monkeypatch, tmp_path):
    address = os.environ["AWS_ENDPOINT_URL"]
    for name in "ENDPOINT_URL", "REGION", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY":
        monkeypatch.setenv(f"AWS_{name}", os.environ[f"AWS_{name}"] + "\r\n")
    with pytest.raises(FileNotFoundError, match="no store"):
        sw.open_run(url)
    for wrong, message in (address[7:], "must start with"), (f"{address}/ x", "failed"):
        monkeypatch.setenv("AWS_ENDPOINT_URL", wrong)
        with pytest.raises(OSError, match=message):
            sw.open_run(url)
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.delenv(name)
    for program in tmp_path / "missing", f"echo {SECRET}":
        (tmp_path / "config").write_text(f"[default]\ncredential_process = {program}")
        with pytest.raises(PermissionError, match="no usable credentials") as caught:
            sw.open_run(url)
        assert caught.value.__context__ is None


def test_credentials_reach_no_file_no_pickle_and_no_message(url, direct, proxy):
    result = run(url)
    copy = pickle.dumps(result)
    assert_array_equal(pickle.loads(copy).outputs[:], X[:40])
    texts = [copy, repr(result).encode(), *objects(direct).values()]
    for status in 400, 403:  # S3 quotes a request whose signature it rejects.
        proxy.answer = lambda r, x=status: refusal(x, "Bad", json.dumps(r.headers))
        for call in lambda: run(url), lambda: result.outputs[:]:
            with pytest.raises(OSError, match=f"{status}, Bad") as caught:
                call()
            error = caught.value
            while error:
                texts.append(repr(error).encode())
                error = error.__context__
    for secret in KEY_ID, SECRET:
        assert not any(secret.encode() in text for text in texts)


if __name__ == "__main__":
    # Leave at once, where JAX would wait for the other process.
    sys.excepthook = lambda *error: (traceback.print_exception(*error), os._exit(1))
    manifest.BLOCK_ROWS = 64
    study(*join_pair(), 256, mesh=jax.make_mesh((2,), ("i",)))
