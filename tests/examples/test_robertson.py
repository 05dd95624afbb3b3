from numpy.testing import assert_allclose
from support.examples import is_png, load


def test_the_sweep_agrees_with_the_test_set_and_the_late_time_law(tmp_path):
    robertson = load("robertson")
    rates, concentrations = robertson.main(members=50, output=tmp_path)

    assert_allclose(concentrations[0, -1], robertson.PUBLISHED, rtol=1e-5)
    assert_allclose(concentrations.sum(-1), 1, rtol=1e-9)
    # Late on, B is k1 A / k3 and A' is -k2 B^2, so A falls as 1 / t.
    k1, k2, k3 = rates.T
    late = k3**2 / (k2 * k1**2 * robertson.TIMES[-1])
    assert_allclose(concentrations[:, -1, 0], late, rtol=1e-3)
    assert is_png(tmp_path / "robertson.png")
