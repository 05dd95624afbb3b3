import arviz
import numpy as np
from support.examples import is_png, load


def test_chains_mix_and_find_the_published_means(tmp_path):
    eight_schools = load("eight_schools")
    posterior = eight_schools.main(chains=64, output=tmp_path, compare=False)

    r_hat, own_error = arviz.rhat(posterior), arviz.mcse(posterior)
    for name, (mean, error) in eight_schools.REFERENCE.items():
        tolerance = 4 * np.hypot(error, own_error[name].item())
        assert abs(posterior[name].mean().item() - mean) < tolerance < 0.35, name
        assert r_hat[name].item() < 1.02, name
    assert is_png(tmp_path / "eight_schools.png")
