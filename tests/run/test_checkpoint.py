import dataclasses
import errno
import os
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pandas
import pytest
from jax.experimental import sparse
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support.runs import bits, snapshot

import shardwise as sw
from shardwise._run import checkpoint


class State(NamedTuple):
    position: jax.Array
    key: jax.Array


@pytest.fixture
def path(tmp_path):
    return tmp_path / "nested" / "state"


def test_arrays_and_keys_keep_their_bits_and_types(path):
    tree = {
        "floats": [jnp.array([-0.0, np.nan]), jnp.ones((2, 0)), jnp.complex64(1j)],
        "narrow": (jnp.ones(3, jnp.bfloat16), jnp.ones((), jnp.float8_e4m3fn)),
        "numpy": {3: np.arange(6).reshape(2, 3).T, 4: np.float64(0.1)},
        "../a/b": [jr.key(1), jr.split(jr.key(2, impl="philox4x32"), (2, 3)), None],
        "others": [jr.key(3, impl="rbg"), jr.PRNGKey(4), jnp.array([True]), {}],
    }
    sw.save(path, tree)
    loaded = sw.load(path)
    assert jax.tree.structure(loaded) == jax.tree.structure(tree)
    assert bits(loaded) == bits(tree)
    for new, old in zip(jax.tree.leaves(loaded), jax.tree.leaves(tree)):
        assert new.dtype == old.dtype
        assert isinstance(new, jax.Array) == isinstance(old, jax.Array)


def test_python_scalars_and_weak_types_survive(path):
    scalars = [True, 2**70, 0.1, float("inf"), 1j, "text"]
    sharding = NamedSharding(jax.make_mesh((2,), ("i",)), P("i"))
    weak = {
        np.int64(1): jnp.asarray(1.5),
        2: jax.device_put(jnp.full(2, 1.5), sharding),
    }
    sw.save(path, (scalars, weak))
    for like in None, (scalars, weak):
        loaded, arrays = sw.load(path, like=like)
        assert [(type(x), x) for x in loaded] == [(type(x), x) for x in scalars]
        assert arrays[1].weak_type and arrays[2].weak_type
        assert bits(arrays) == bits(weak)
    assert arrays[2].sharding == sharding


def test_float64_is_never_rounded_when_x64_is_off(path):
    with jax.enable_x64():
        sw.save(path, jnp.array([0.1]))
    assert sw.load(path).tolist() == [0.1]
    with pytest.raises(ValueError, match="jax_enable_x64"):
        sw.load(path, like=jax.ShapeDtypeStruct((1,), np.float64))


def test_like_restores_custom_nodes(path):
    shapes = jax.eval_shape(lambda: eqx.nn.Linear(2, 3, key=jr.key(0)))
    model = jax.tree.map(lambda x: jnp.full(x.shape, x.size, x.dtype), shapes)
    tree = model, optax.adam(0.1).init(model), State(jnp.ones(2), jr.key(1))
    sw.save(path, tree)
    for like in tree, jax.eval_shape(lambda: tree):
        loaded = sw.load(path, like=like)
        assert jax.tree.structure(loaded) == jax.tree.structure(tree)
        assert bits(loaded) == bits(tree)
    layer, _, state = sw.load(path)
    assert set(layer) == {"weight", "bias"}
    assert state.key == jr.key(1)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_like_moves_arrays_and_keys_to_another_mesh(path, kind):
    tree = State(jnp.arange(16.0).reshape(8, 2), jr.split(jr.key(0), 8))
    line = jax.make_mesh((8,), ("i",), (kind,))
    sw.save(path, jax.device_put(tree, NamedSharding(line, P("i"))))
    grid = jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=jax.devices()[4:])
    like = jax.device_put(tree, NamedSharding(grid, P("y")))
    with jax.set_mesh(grid):
        abstract = jax.eval_shape(lambda x: x, like)
        assert bits(sw.load(path, like=abstract)) == bits(tree)
    loaded = sw.load(path, like=like)
    assert bits(loaded) == bits(tree)
    for new, model in zip(loaded, like):
        assert new.sharding.is_equivalent_to(model.sharding, model.ndim)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"b": jnp.ones(2)}, r"the file has a leaf at tree\['a'\]"),
        ({"a": jnp.ones(3)}, r"like\['a'\].*float32\[3\].*float32\[2\]"),
        ({"a": jnp.ones(2, int)}, "int32"),
        ({"a": 1.0}, r"shape \(\).*shape \(2,\)"),
    ],
)
def test_a_mismatched_like_is_refused(path, like, message):
    sw.save(path, {"a": jnp.ones(2)})
    with pytest.raises(ValueError, match=message):
        sw.load(path, like=like)


@pytest.mark.parametrize("leaf", [jnp.tanh, np.array([object()]), np.array(["a"])])
def test_what_would_need_pickle_is_refused(path, leaf):
    with pytest.raises(TypeError, match=r"tree\['f'\]"):
        sw.save(path, {"f": leaf})
    assert not path.parent.exists()


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Stepper:
    x: jax.Array
    dt: object = dataclasses.field(metadata={"static": True})


class Layer(eqx.Module):
    x: jax.Array
    size: int = eqx.field(static=True)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Config:
    rate: float


def scaling(c):
    return lambda x: c * x


X = jnp.ones(2)
STATICS = {
    "dataclass": lambda c: Stepper(X, 0.1 * c),
    "long value": lambda c: Stepper(X, (0,) * 500 + (c,)),
    "function": lambda c: Stepper(X, (jnp.sin, jnp.cos)[c - 1]),
    "closure": lambda c: Stepper(X, scaling(c)),
    "module": lambda c: {"deep": [Layer(X, c)]},
    "node without leaves": lambda c: (X, Config(c)),
    "sparse": lambda c: sparse.BCOO((X, jnp.zeros((2, 1), int)), shape=(c,)),
}


@pytest.mark.parametrize("make", STATICS.values(), ids=STATICS)
def test_like_must_have_the_saved_static_fields(path, make):
    sw.save(path, make(1))
    assert bits(sw.load(path, like=make(1))) == bits(make(1))
    with pytest.raises(ValueError, match=r"static field.*force=True"):
        sw.load(path, like=make(2))


def test_force_keeps_the_static_fields_of_like(path):
    sw.save(path, Stepper(X, 0.1))
    loaded = sw.load(path, like=Stepper(0 * X, 0.2), force=True)
    assert (loaded.x.tolist(), loaded.dt) == ([1, 1], 0.2)


def test_labels_are_not_dropped(path):
    with pytest.raises(TypeError, match="labels"):
        sw.save(path, pandas.Series([1, 2], index=["a", "b"]))


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_saving_through_links_keeps_them_and_the_permissions(tmp_path, mode):
    durable, link = tmp_path / "durable" / "state", tmp_path / "here" / "state"
    (tmp_path / "real").mkdir()
    link.parent.symlink_to("real")
    link.symlink_to(durable)
    sw.save(link, 1)
    durable.chmod(mode)
    sw.save(link, 2)
    assert link.is_symlink() and link.parent.is_symlink() and sw.load(durable) == 2
    assert durable.stat().st_mode & 0o777 == mode


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        sw.save(tmp_path / "pipe", 1)
    assert (tmp_path / "pipe").is_fifo()


def test_a_mask_is_not_dropped(path):
    with pytest.raises(ValueError, match="masked values"):
        sw.save(path, np.ma.array([1, 2], mask=[0, 1]))


def test_saving_under_jit_is_refused(path):
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: sw.save(path, x))(1.0)


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_save_leaves_the_old_file(path, monkeypatch, step):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    sw.save(path, 1)
    before = snapshot(path.parent)
    monkeypatch.setattr(os, step, full)
    with pytest.raises(OSError, match="No space left") as caught:
        sw.save(path, 2)
    assert caught.value.errno == errno.ENOSPC
    assert snapshot(path.parent) == before


def test_no_damaged_byte_gives_a_wrong_value(path):
    sw.save(path, {"x": np.arange(4.0)})
    intact, refused = path.read_bytes(), 0
    for at, byte in enumerate(intact):
        path.write_bytes(intact[:at] + bytes([byte ^ 0x11]) + intact[at + 1 :])
        try:
            assert sw.load(path)["x"].tolist() == [0, 1, 2, 3]
        except ValueError as error:
            assert "damaged" in str(error)
            refused += 1
    assert refused > len(intact) / 2


def test_only_this_releases_files_are_loaded(path, monkeypatch):
    with pytest.raises(FileNotFoundError):
        sw.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT", 2)
        sw.save(path, 1)
    with pytest.raises(ValueError, match="newer"):
        sw.load(path)
    with pytest.raises(ValueError, match="open_run"):
        sw.load(path.parent)
