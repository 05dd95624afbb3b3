import json
import shutil
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
import xarray
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from support.runs import bits, identity, keys_of, plain, result_bits, walk

import shardwise as sw
from shardwise._run.store import manifest
from shardwise._run.tracing.inputs import Inputs
from shardwise._run.tracing.recipe import Recipe

# Written by release 0.1.0, from `first_format(20)`. Never write it again.
FORMAT_1 = Path(__file__).parent / "format_1.zarr"


def first_format(n, store, **options):
    def member(key, x):
        return {
            "half": jnp.where(x == 17, jnp.nan, x / 2),
            "pair": (key, x + np.arange(2)),
        }

    with pytest.warns(RuntimeWarning, match="1 of"):
        return sw.run(
            member, n, key=jr.key(7), inputs=np.arange(n), store=store, **options
        )


def check_first_format(result, n):
    halves = np.delete(np.arange(n) / 2, 17)
    assert (result.n, result.count, result.failed.tolist()) == (n, n - 1, [17])
    assert_array_equal(np.delete(result.outputs["half"], 17), halves)
    assert_array_equal(result.outputs["pair"][1], np.arange(n)[:, None] + [0, 1])
    assert bits(result.outputs["pair"][0]) == bits(keys_of(jr.key(7), n))
    assert_allclose(result.mean["half"], halves.mean(), rtol=1e-14)
    assert_allclose(result.var["half"], halves.var(ddof=1), rtol=1e-14)
    assert_array_equal(result.max["pair"][1], [n - 1, n])


def test_a_store_of_format_1_opens():
    check_first_format(sw.open_run(FORMAT_1), 20)


def test_a_store_of_format_1_can_be_extended(store):
    shutil.copytree(FORMAT_1, store)
    check_first_format(first_format(40, store, force=True), 40)


@pytest.mark.parametrize("consolidated", [None, False])
def test_xarray_reads_a_store_by_itself(store, consolidated):
    result = sw.run(walk, 40, key=jr.key(0), store=store, chunk=7)
    dataset = xarray.open_zarr(store, consolidated=consolidated)
    assert dataset["path.ups"].dims == ("member", "path.ups_dim_0")
    assert dataset["key"].attrs["generator"] == "threefry2x32"
    assert_array_equal(dataset["key"], plain(keys_of(jr.key(0), 40)))
    xarray.testing.assert_equal(dataset, result.to_xarray())


def test_the_manifest_records_where_the_members_came_from(store):
    sw.run(identity, 10, key=jr.key(5), store=store)
    with pytest.warns(RuntimeWarning, match="through XLA"):
        sw.run(identity, 20, key=jr.key(5), store=store, backend="xla")
    attributes = json.loads((store / "zarr.json").read_text())["attributes"]
    assert attributes["shardwise_format"] == 2
    manifest = attributes["shardwise"]
    assert manifest["key"] == {"generator": "threefry2x32", "data": [0, 5]}
    history = [(entry["from"], entry["reproducible"]) for entry in manifest["history"]]
    assert history == [(0, True), (10, False)]
    assert manifest["history"][0]["versions"]["numpy"] == np.__version__
    assert not sw.open_run(store).reproducible
    with np.load(store / "_shardwise/progress.npz", allow_pickle=False) as progress:
        assert progress["members"].tolist() == [20, 20]


@pytest.mark.filterwarnings("ignore:`member` runs partly")
def test_every_kind_of_leaf_comes_back_as_it_went_in(store):
    def member(x):
        kinds = bool, jnp.int8, jnp.uint32, jnp.float16, jnp.bfloat16, jnp.complex64
        wide = jnp.broadcast_to(x, (2, 20_000))
        return [x.astype(kind) for kind in kinds], wide, jnp.zeros((0, 2)), None

    sw.run(member, 11, inputs=np.arange(11.0), store=store, chunk=3)
    in_memory = sw.run(member, 11, inputs=np.arange(11.0), chunk=3)
    assert result_bits(sw.open_run(store)) == result_bits(in_memory)
    xarray.testing.assert_equal(xarray.open_zarr(store), in_memory.to_xarray())
    assert zarr.open_array(store / "output.1").chunks == (4, 2, 20_000)


def test_many_leaves_get_smaller_blocks():
    member = lambda x: [x] * 64
    recipe = Recipe(member, None, Inputs(np.ones((1, 2**14)), 1), lambda _: True)
    assert manifest.create(recipe, True, [], False)["block"] * 64 * 2**16 == 2**24


def test_keys_of_a_registered_generator_come_back_typed(store):
    sw.random.register(
        "stored_counter",
        key_shape=(1, 1),
        seed=lambda seed: jnp.full((1, 1), seed, jnp.uint32),
        split=lambda key, shape: jnp.broadcast_to(key, (*shape, 1, 1)),
        fold_in=lambda key, data: key + data,
        bits=lambda key, width, shape: jnp.full(shape, key[0, 0], f"uint{width}"),
    )
    key = sw.random.key(10, impl="stored_counter")
    sw.run(lambda key: key, 3, key=key, store=store)
    keys = sw.open_run(store).outputs[:]
    assert keys.dtype == key.dtype
    assert plain(keys).ravel().tolist() == [10, 11, 12]


def test_any_name_stays_a_name_inside_the_store(tmp_path):
    hostile = ["../up", "/root", "..", ".", "", "a/b", "a%2Fb", "a\\b", "a.b", "__x"]
    hostile += ["zarr.json", "_shardwise", "member", "member_failed", "A", "a\0"]
    hostile += ["価格", "\ud800", "é" * 300, "é" * 301, "/" * 300, "A_dim_0"]
    expected = {name: np.full(2, i) for i, name in enumerate(hostile)}
    expected["a"] = {"b": np.full(2, -1)}
    store = tmp_path / "deep" / "run"
    result = sw.run(lambda _: expected, 1, key=jr.key(0), store=store)
    assert list(tmp_path.iterdir()) == [store.parent]
    assert list(store.parent.iterdir()) == [store]
    replayed = sw.open_run(store).replay(0)
    assert replayed.keys() == expected.keys() and bits(replayed) == bits(
        result.replay(0)
    )
    for dataset in xarray.open_zarr(store), result.to_xarray():
        found = sorted(int(x[0, 0]) for x in dataset.data_vars.values())
        assert found == list(range(-1, len(hostile)))
        assert dataset["価格"][0, 0] == hostile.index("価格")


def test_custom_nodes_are_rebuilt_without_their_classes(store):
    class Pair(NamedTuple):
        z: float
        a: float

    class Fit(eqx.Module):
        slope: Pair
        bias: float

    result = sw.run(
        lambda x: Fit(Pair(x, 2 * x), -x), 3, inputs=np.arange(3.0), store=store
    )
    assert isinstance(result.mean, Fit)
    opened = sw.open_run(store)
    total = jax.tree.map(np.add, opened.mean, opened.max)
    assert (total["slope"].z, total["slope"].a, total["bias"]) == (3, 6, -1)


def test_a_store_without_keep_stays_small_and_cannot_replay(store):
    sw.run(walk, 100, key=jr.key(0), store=store, keep=False)
    assert not list(store.rglob("c"))
    assert sw.open_run(store).outputs is None
    with pytest.raises(ValueError, match="no function"):
        sw.open_run(store).replay(0)
