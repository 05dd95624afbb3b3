import pickle
import warnings

import jax.random as jr
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.runs import bits, identity, result_bits, walk

import shardwise as sw


def test_a_result_prints_as_a_short_table():
    inputs = {"a": np.array([1.0, 2.0, 6.0]), "wide": np.ones((3, 500), int)}
    assert repr(sw.run(lambda x: x, 3, inputs=inputs)).splitlines() == [
        "Result: 3 members, 0 failed",
        "         mean  stderr  min  max",
        "a           3     1.5    1    6",
        "wide[0]     1       0    1    1",
        "wide[1]     1       0    1    1",
        "wide[2]     1       0    1    1",
        "wide[3]     1       0    1    1",
        "and 496 more",
    ]


@pytest.mark.parametrize("stored", [False, True])
def test_a_result_survives_pickling(tmp_path, stored):
    result = sw.run(walk, 10, key=jr.key(0), store=tmp_path if stored else None)
    copy = pickle.loads(pickle.dumps(result))
    assert result_bits(copy) == result_bits(result)
    assert bits(copy.replay(3)) == bits(result.replay(3))


def test_the_dataset_names_variables_by_their_paths():
    result = sw.run(walk, 10, key=jr.key(0))
    dataset = result.to_xarray()
    assert set(dataset.data_vars) == {"end", "key", "path.ups"}
    assert dataset["path.ups"].dims == ("member", "path.ups_dim_0")
    assert_array_equal(dataset["end"], result.outputs["end"])
    assert not dataset["member_failed"].any()
    with pytest.raises(ValueError, match="same number of draws"):
        sw.run(lambda x: (x, x[1:]), 2, inputs=np.ones((2, 3))).to_xarray(chains=True)


def test_without_keep_the_dataset_holds_the_statistics():
    result = sw.run(walk, 10, key=jr.key(0), keep=False)
    ups = result.to_xarray()["path.ups"]
    assert_array_equal(ups.sel(statistic="var"), result.var["path"]["ups"])


@pytest.mark.parametrize("name", ["chain", "draw", "statistic"])
def test_an_output_may_be_named_like_a_dimension(name):
    keep = name != "statistic"
    result = sw.run(identity, 2, inputs={name: np.full((2, 3), 7)}, keep=keep)
    assert result.to_xarray(chains=keep)[f"{name}~2"][0, 0] == 7


@pytest.mark.parametrize("stored", [False, True])
def test_chains_feed_arviz(tmp_path, stored):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import arviz

    draws = np.random.default_rng(0).normal(size=(4, 200, 2))
    chains = {"theta": draws, "step_size": np.ones(4)}
    result = sw.run(identity, 4, inputs=chains, store=tmp_path if stored else None)
    rhat = arviz.rhat(result.to_xarray(chains=True))
    assert rhat["theta"].shape == (2,)
    assert_allclose(rhat["theta"], 1, atol=0.02)


@pytest.mark.parametrize(
    ("i", "error"), [(-1, IndexError), (10, IndexError), (1.0, TypeError)]
)
def test_replay_takes_only_the_runs_members(i, error):
    with pytest.raises(error, match="`i` must be"):
        sw.run(walk, 10, key=jr.key(0)).replay(i)
