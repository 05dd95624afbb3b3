import json
import shutil
import sys

import jax
import jax.random as jr
import numpy as np
import pytest
from support.runs import scaled, snapshot

import shardwise as sw


def call(store, **change):
    arguments = {"member": scaled, "n": 40, "key": jr.key(0), "inputs": np.ones(40)}
    return sw.run(**arguments | change, store=store, chunk=20)


def edit_attributes(store, edit):
    root = json.loads((store / "zarr.json").read_text())
    edit(root["attributes"])
    (store / "zarr.json").write_text(json.dumps(root))


OTHER_RUNS = [
    ({"key": jr.key(1)}, "another key"),
    ({"key": jr.wrap_key_data(np.zeros(2, np.uint32), impl="philox4x32")}, "philox"),
    ({"inputs": np.r_[np.ones(39), 2]}, "other inputs: rows 32 to 39"),
    ({"inputs": np.r_[2, np.ones(49)], "n": 50}, "other inputs: rows 0 to 15"),
    ({"inputs": np.ones(40, int)}, "other inputs.*int32"),
    ({"member": lambda key, x: scaled(key, x)[None]}, "another function.*outputs"),
    ({"keep": False}, "keep=True"),
    ({"n": 30, "inputs": np.ones(30)}, "40 members already"),
]


@pytest.mark.parametrize(("change", "message"), OTHER_RUNS)
def test_another_run_is_refused_even_with_force(store, change, message):
    call(store)
    before = snapshot(store)
    with pytest.raises(ValueError, match=message):
        call(store, force=True, **change)
    assert snapshot(store) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"member": lambda key, x: scaled(key, x) + 1}, "another function"),
        ({"valid": lambda x: x < 2}, "another `valid`"),
    ],
)
def test_another_function_needs_force_once(store, change, message):
    first = call(store).outputs[:]
    before = snapshot(store)
    with pytest.raises(ValueError, match=f"{message}.*force=True"):
        call(store, **change)
    assert snapshot(store) == before
    call(store, n=45, inputs=np.ones(45), force=True, **change)
    result = call(store, n=50, inputs=np.ones(50), **change)
    assert result.outputs[:40].tolist() == first.tolist()


def test_a_changed_closure_is_another_function(store):
    weights = np.ones(3, np.float32)
    member = lambda key, x: weights * scaled(key, x)
    call(store, member=member)
    weights[1] = 2
    with pytest.raises(ValueError, match="closes over"):
        call(store, member=member)


def test_the_same_values_in_another_form_are_the_same_run(store):
    first = call(store)
    again = call(
        store,
        member=lambda key, x: scaled(key, x),
        inputs=jax.numpy.ones(40),
        on_error="record",
    )
    assert again.mean == first.mean


@pytest.mark.parametrize("name", ["notes.txt", "zarr.json"])
def test_a_strangers_folder_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for opener in call, sw.open_run:
        with pytest.raises(ValueError, match="not a shardwise store"):
            opener(tmp_path)
    with pytest.raises(ValueError, match="is a file"):
        call(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_new_run_does_not_wipe_a_partly_deleted_store(store):
    call(store, keep=False)
    (store / "zarr.json").unlink()
    shutil.rmtree(store / "member_failed")
    before = snapshot(store)
    with pytest.raises(ValueError, match="missing or damaged"):
        call(store, key=jr.key(1), keep=False, force=True)
    assert snapshot(store) == before


@pytest.mark.filterwarnings("ignore:`member` runs partly")
@pytest.mark.parametrize("role", ["member", "valid"])
def test_a_callback_needs_force_at_each_resume(store, role):
    def on_host(x):
        return jax.pure_callback(np.abs, x, x, vmap_method="expand_dims")

    functions = {"member": lambda _, x: on_host(x), "valid": lambda y: on_host(y) < 2}
    change = {role: functions[role]}
    call(store, **change)
    for n in 40, 60:
        before = snapshot(store)
        with pytest.raises(
            ValueError, match=f"`{role}` has a host callback.*force=True"
        ):
            call(store, n=n, inputs=np.ones(n), **change)
        assert snapshot(store) == before
        assert call(store, n=n, inputs=np.ones(n), force=True, **change).count == n


def test_opening_nothing_makes_nothing(store):
    with pytest.raises(FileNotFoundError, match="no store"):
        sw.open_run(store)
    assert not store.exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda a: a.update(shardwise_format=4), "version 4, which is newer"),
        (lambda a: a.update(shardwise_format=1), "does not match its checksum"),
        (lambda a: a.update(shardwise_checksum=7), "does not match its checksum"),
        (lambda a: a.pop("shardwise_checksum"), "missing or damaged"),
        (lambda a: a["shardwise"].pop("block"), "missing or damaged"),
        (lambda a: a["shardwise"].update(n=41), "does not match its checksum"),
        (lambda a: a["shardwise"].update(arrays=["../out"]), "inside the store"),
        (lambda a: a.clear(), "missing or damaged"),
    ],
)
def test_a_manifest_that_is_not_ours_is_refused(store, edit, message):
    call(store)
    edit_attributes(store, edit)
    before = snapshot(store.parent)
    for opener in call, sw.open_run:
        with pytest.raises(ValueError, match=message):
            opener(store)
    assert snapshot(store.parent) == before


def test_a_missing_extra_names_the_install_command(store, monkeypatch):
    result = call(None)
    for module in "zarr", "xarray":
        monkeypatch.setitem(sys.modules, module, None)
    for use in lambda: call(store), lambda: sw.open_run(store), result.to_xarray:
        with pytest.raises(ImportError, match=r"shardwise\[store\].*pip install"):
            use()
    assert not store.exists()
