import numpy as np
from numpy.testing import assert_allclose
from scipy.integrate import cumulative_trapezoid
from support.examples import is_png, load


def test_escape_times_have_kramers_turnover_and_the_overdamped_limit(tmp_path):
    example = load("double_well")
    study = example.main(stderr=4.0, path=tmp_path / "double_well.png")
    assert study.converged.all() and (np.diff(study.mean, axis=0) > 0).all()
    quickest = study.mean[-1].argmin()
    assert 0 < quickest < len(example.GRID["friction"]) - 1

    # With much friction, the mean time of first passage is a double integral.
    x = np.linspace(-3, 0.5, 2000)
    potential = example.GRID["barrier"][-1] * (x**2 - 1) ** 2
    inner = cumulative_trapezoid(np.exp(-potential), x, initial=0)
    time = np.trapezoid(np.exp(potential[x > -1]) * inner[x > -1], x[x > -1])
    # Inertia adds about a sixth at this friction.
    assert_allclose(study.mean[-1, -1], example.GRID["friction"][-1] * time, rtol=0.25)
    assert is_png(tmp_path / "double_well.png")
