from numpy.testing import assert_allclose
from support.examples import is_png, load


def test_the_fit_recovers_the_parameters_behind_the_exact_moments(tmp_path):
    example = load("calibrate_sde")
    # Euler's steps bias the speed and the volatility by about 1%.
    assert_allclose(example.main(10_000, tmp_path), example.TRUTH, rtol=0.03)
    assert is_png(tmp_path / "calibrate_sde.png")
