import arviz
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

import shardwise as sw

DRAWS = np.random.default_rng(0).normal(size=(4, 50, 2)).astype(np.float32)
DATA = np.tile(np.float32([1, 2, 3]), (4, 1))


def chains(outputs, **options):
    result = sw.run(lambda x: x, 4, inputs=outputs, **options)
    return result.to_xarray(chains=True)


@pytest.mark.parametrize("stored", [False, True])
def test_outputs_go_to_the_groups_that_hold_them(tmp_path, stored):
    outputs = {
        "posterior": {"x": DRAWS, "layer/w": DRAWS[..., 0]},
        "loose": DRAWS[..., 1],
        "sample_stats": {"diverging": DRAWS[..., 0] > 2},
        "warmup_posterior": {"x": DRAWS[:, :7]},
        "log_likelihood": -(DRAWS**2),
        "observed_data": {"y": DATA},
    }
    tree = chains(outputs, store=tmp_path if stored else None)
    assert set(tree["posterior"].data_vars) == {"x", "layer.w", "loose"}
    assert_array_equal(tree["sample_stats"]["diverging"], DRAWS[..., 0] > 2)
    assert tree["warmup_posterior"]["x"].sizes == {"chain": 4, "draw": 7, "x_dim_0": 2}
    assert_array_equal(tree["log_likelihood"]["log_likelihood"], -(DRAWS**2))
    assert_array_equal(tree["observed_data"]["y"], [1, 2, 3], strict=False)
    assert tree["observed_data"]["y"].dims == ("y_dim_0",)
    means = arviz.summary(tree, kind="stats", round_to="none")["mean"]
    assert set(means.index) == {"x[0]", "x[1]", "layer.w", "loose"}
    assert_allclose(means["loose"], DRAWS[..., 1].mean(), atol=1e-6)


def test_a_parameter_may_be_named_like_a_group():
    dataset = chains({"prior": DRAWS, "x": DRAWS})
    assert isinstance(dataset, xarray.Dataset)
    assert set(dataset.data_vars) == {"prior", "x"}


def test_data_that_differ_between_chains_are_refused():
    with pytest.raises(ValueError, match="`y` differs"):
        chains({"posterior": {"x": DRAWS}, "observed_data": {"y": DRAWS}})
