"""Stores of formats 2 and 3, as they were first written, open and resume."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from support.later_formats import GRID, second, sketch, sweep
from support.runs import bits, result_bits

import shardwise as sw

pytestmark = pytest.mark.filterwarnings("ignore:.*members failed")
LEVELS = [0.01, 0.5, 0.9]


@pytest.fixture
def old(tmp_path):
    with tarfile.open(Path(__file__).with_name("later_formats.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def version(store):
    attributes = json.loads((store / "zarr.json").read_text())["attributes"]
    return attributes["shardwise_format"]


def test_a_run_of_format_2_keeps_its_format_until_it_gets_a_sketch(old):
    store = old / "second"
    opened = sw.open_run(store)
    assert (version(store), opened.failed.tolist()) == (2, [17])
    assert opened.mean["y"] == np.delete(np.arange(20) / 2, 17).mean()
    # Other libraries trace to other digests.
    assert result_bits(second(70, store=store, force=True)) == result_bits(second(70))
    assert version(store) == 2
    second(70, store=store, quantiles=True)
    assert version(store) == 3
    assert sw.open_run(store)._record.statistics.quantiles


def test_a_sweep_of_format_3_opens_and_goes_on(old):
    store = old / "sweep"
    opened, dataset = sw.open_run(store), xarray.open_zarr(store)
    assert version(store) == 3 and opened.converged.all()
    assert {name: x.tolist() for name, x in opened.grid.items()} == GRID
    assert opened.done.min() == 64 < opened.done.max()
    assert_array_equal(dataset["member_ran"].sum("replicate"), opened.done)
    assert_allclose(np.nanmean(dataset["y"], -1, float), opened.mean["y"], rtol=1e-12)
    expected = np.nanquantile(dataset["y"], LEVELS, axis=-1)
    assert_allclose(opened.quantile(LEVELS)["y"], expected, rtol=1e-6)
    resumed = sweep(2.0, store=store, force=True, chunk=256)
    assert result_bits(resumed)[1] == result_bits(sweep(2.0, chunk=256))[1]


def test_a_sketch_of_format_3_opens_and_goes_on(old):
    for n in 20_000, 30_000:
        if n > 20_000:
            sketch(n, store=old / "sketch", force=True, chunk=10_000)
        opened, direct = sw.open_run(old / "sketch"), sketch(n, chunk=10_000)
        assert_allclose(opened.quantile(LEVELS), [1, 50, 90], atol=1.5)
        assert bits(opened.quantile(LEVELS)) == bits(direct.quantile(LEVELS))
        assert opened.histogram(np.arange(101)).sum() == n
