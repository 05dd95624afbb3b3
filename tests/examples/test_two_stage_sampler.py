import numpy as np
from numpy.testing import assert_allclose
from support.examples import is_png, load


def test_the_draws_have_the_targets_moments(tmp_path):
    example = load("two_stage_sampler")
    draws = example.main(1024, tmp_path)
    assert_allclose(draws.var(axis=(0, 1)), example.VARIANCE, rtol=0.1)
    assert_allclose(draws.mean(axis=(0, 1)) / np.sqrt(example.VARIANCE), 0, atol=0.05)
    assert is_png(tmp_path / "two_stage_sampler.png")
