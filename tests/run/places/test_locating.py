import pickle
import sys
from pathlib import Path

import jax.random as jr
import pytest

import shardwise as sw
from shardwise._run.places import locate

SECRET = "hunter2"
CALLS = [
    sw.open_run,
    lambda store: sw.run(jr.uniform, 4, key=jr.key(0), store=store),
    lambda store: sw.sweep(lambda x: x, {"x": [1.0]}, store=store),
]


@pytest.fixture(autouse=True)
def no_requests_and_no_files(monkeypatch, tmp_path):
    monkeypatch.setattr("shardwise._run.places.bucket.Client", None)
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("s3://runs/a/b.zarr/", "s3://runs/a/b.zarr"),
        ("S3A://runs", "s3://runs"),
        ("gcs://runs/a b%20@c", "gs://runs/a b%20@c"),
        ("az://runs/a", "az://runs/a"),
    ],
)
def test_a_url_names_a_bucket(given, shown):
    assert str(pickle.loads(pickle.dumps(locate(given)))) == shown


@pytest.mark.parametrize(
    ("store", "message"),
    [
        (f"s3://id:{SECRET}@runs/a", "no user, password"),
        (f"s3://id:{SECRET}/x+y@runs/a", "no user, password"),
        (f"az://runs/a?sig={SECRET}", "or query"),
        (f"gs://runs/a#{SECRET}", "or query"),
        ("s3://", "s3://bucket/folder"),
        ("s3://runs/a/../b", "named"),
        ("s3://runs//b", "named"),
        (f"ftp://id:{SECRET}@runs/a", "starts with ftp://"),
        (f"simplecache::s3://id:{SECRET}@runs", "s3://, gs:// or az://"),
        (Path(f"s3://id:{SECRET}@runs/a"), "as a string"),
        ("s3:runs/a", "s3://, gs:// or az://"),
        (" s3://runs/a", "s3://, gs:// or az://"),
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(store, message):
    for call in CALLS:
        with pytest.raises(ValueError, match=message) as caught:
            call(store)
        assert SECRET not in str(caught.value)
    with pytest.raises(ValueError, match="mounted file system, but got a URL"):
        sw.save(store, 1)


@pytest.mark.parametrize("module", ["obstore", "botocore"])
def test_a_missing_extra_is_named(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    for call in CALLS:
        with pytest.raises(ImportError, match=r"shardwise\[cloud\]"):
            call("s3://runs/a")
