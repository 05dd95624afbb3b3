import itertools

import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
import xarray
from numpy.testing import assert_array_equal

import shardwise as sw
from shardwise._run.members import Members
from shardwise._run.store import manifest
from shardwise._run.store.layout import Layout

SHAPES = [(), (1,), (3,), (16,), (37,), (2, 3), (5, 7), (3, 1, 20), (4, 3, 2)]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_block_is_a_zarr_chunk_of_members_with_consecutive_numbers(shape):
    for most in 1, 4, 16, 64:
        layout, replicates = Layout(shape, True, most), 128
        numbers = np.arange(replicates * layout.points).reshape(replicates, *shape)
        array = np.moveaxis(numbers, 0, -1)
        seen = []
        for block in layout.begun(np.full(layout.points, replicates)):
            box = [slice(i * n, (i + 1) * n) for i, n in zip(block.at, layout.chunk)]
            assert np.moveaxis(array[*box], -1, 0).ravel().tolist() == [*block.members]
            assert layout.block_of(block.members[-1]) == block
            seen += block.members
        assert seen == [*range(numbers.size)] and layout.rows <= most


def test_a_share_is_given_only_blocks_that_hold_no_other_member_of_its_lot():
    rng = np.random.default_rng(0)
    for shape, most, _ in itertools.product(SHAPES, [4, 16], range(5)):
        layout = Layout(shape, True, most)
        points = np.flatnonzero((rng.random(layout.points) < 0.6) | (layout.points < 9))
        lot = Members.of(points, range(32), layout.points)
        blocks = np.array([layout.block_of(x).number for x in lot.numbers().tolist()])
        start, stop = sorted(rng.integers(len(lot), size=2).tolist())
        shared = np.r_[blocks[:start], blocks[stop:]]
        expected = start + np.flatnonzero(~np.isin(blocks[start:stop], shared))
        assert [*layout.interior(lot[start:stop])] == expected.tolist()


def member(key, member, **point):
    x = member + jr.uniform(key) + sum(point.values())
    return {"replicate": jnp.stack([x, -x]), "member_ran": (x * 9).astype(jnp.int8)}


@pytest.mark.parametrize(("rows", "replicates"), [(4, None), (4, 3), (64, 5)])
def test_xarray_reads_a_sweep_by_itself(store, monkeypatch, rows, replicates):
    monkeypatch.setattr(manifest, "BLOCK_ROWS", rows)
    grid = {"member": [3, 1], "on": [False], "a_b": np.linspace(0, 1, 7)}
    options = {"key": jr.key(0), "replicates": replicates, "chunk": 14}
    sw.sweep(member, grid, store=store, **options)
    expected = sw.sweep(member, grid, **options).to_xarray()
    xarray.testing.assert_equal(sw.open_run(store).to_xarray(), expected)
    dataset = xarray.open_zarr(store)
    assert_array_equal(dataset["on"], [False])
    xarray.testing.assert_equal(dataset, expected)
