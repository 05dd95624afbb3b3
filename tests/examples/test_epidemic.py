import numpy as np
from numpy.testing import assert_allclose
from support.examples import is_png, load


def test_an_extended_study_agrees_with_the_branching_and_final_size_laws(tmp_path):
    epidemic = load("epidemic")
    epidemic.study(1000, tmp_path / "epidemic.zarr")
    takes_off, attack_rate = epidemic.main(22_000, tmp_path)

    r0 = takes_off["r0"].values
    # 2,000 outbreaks for each R0 give a standard error of at most 0.011.
    assert_allclose(takes_off, 1 - 1 / r0, atol=0.04)
    final_size = np.ones_like(r0)
    for _ in range(200):
        final_size = 1 - np.exp(-r0 * final_size)
    assert_allclose(attack_rate, final_size, atol=0.01)
    assert is_png(tmp_path / "epidemic.png")
