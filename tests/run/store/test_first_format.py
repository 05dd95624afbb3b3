import json
import tarfile

import jax
import numpy as np
import pytest
from support import first_format
from support.first_format import ARCHIVES, CALLS, STORED, run
from support.runs import bits, snapshot

import shardwise as sw

pytestmark = pytest.mark.filterwarnings("ignore:(`member` runs partly|.*was damaged)")
OWN = ARCHIVES / f"{first_format.archive_name()}.tar.gz"
ANY = max(ARCHIVES.iterdir())


@pytest.fixture
def old(tmp_path):
    with tarfile.open(OWN if OWN.exists() else ANY) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def attributes(store):
    return json.loads((store / "zarr.json").read_text())["attributes"]


@pytest.mark.parametrize("name", CALLS)
def test_a_store_resumes_and_becomes_one_of_format_2(old, name):
    store, n = old / name, 2 * STORED
    assert attributes(store)["shardwise_format"] == 1
    rows = bits(sw.open_run(store).outputs)
    if name == "callback":
        with pytest.raises(ValueError, match="force=True"):
            run(name, n, store)
    # Other libraries trace to other digests.
    result = run(name, n, store, force=name == "callback" or not OWN.exists())
    assert attributes(store)["shardwise_format"] == 2
    opened = sw.open_run(store)
    assert opened.done == opened.count == n
    if opened.outputs is not None:
        assert bits(jax.tree.map(lambda x: x[:STORED], opened.outputs)) == rows
        assert bits(opened.replay(n - 1)) == bits(result.replay(n - 1))


def test_another_function_is_still_refused(old):
    with pytest.raises(ValueError, match="another function"):
        run("error_if", STORED, old / "error_if", member=lambda x: 3 * x)


def test_a_refusal_names_what_was_upgraded(old):
    path = old / "error_if/zarr.json"
    root = json.loads(path.read_text())
    root["attributes"]["shardwise"]["history"][0]["versions"]["jax"] = "0.0.1"
    path.write_text(json.dumps(root))
    with pytest.raises(ValueError, match=r"jax 0\.0\.1.*`sw.random`.*force=True"):
        run("error_if", STORED, path.parent, member=lambda x: 3 * x)


def test_without_its_progress_a_store_is_kept_from_other_inputs(old):
    store = old / "error_if"
    (store / "_shardwise/progress.npz").unlink()
    before = snapshot(store)
    with pytest.raises(ValueError, match="20 members already"):
        run("error_if", 10, store, force=True)
    with pytest.raises(ValueError, match="force=True"):
        run("error_if", STORED, store, inputs=np.ones(STORED, np.float32))
    assert snapshot(store) == before
    result = run("error_if", STORED, store, force=not OWN.exists())
    assert result.outputs[:].tolist() == list(range(0, 2 * STORED, 2))


@pytest.mark.parametrize("version", [1, 2])
def test_no_flipped_bit_in_a_manifest_gives_a_wrong_value(old, version):
    store = old / "walk"
    if version == 2:
        run("walk", STORED, store, force=True)

    def contents():
        result = sw.open_run(store)
        return [
            {k: bits(v) for k, v in x.items()} for x in (result.outputs, result.mean)
        ]

    path, expected, refused = store / "zarr.json", contents(), 0
    intact = json.dumps(json.loads(path.read_text()), separators=(",", ":")).encode()
    for at in range(intact.index(b"consolidated")):
        path.write_bytes(intact[:at] + bytes([intact[at] ^ 1]) + intact[at + 1 :])
        try:
            assert contents() == expected
        except (ValueError, OSError) as error:
            assert "damaged" in str(error)
            refused += 1
    assert refused > 300


def test_a_checkpoint_loads(old):
    state = first_format.state()
    *arrays, step = sw.load(old / "state.npz", like=state)
    assert (bits(arrays), step) == (bits(state[:2]), 7)
