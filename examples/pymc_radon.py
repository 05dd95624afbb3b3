"""A PyMC model whose chains run on lanes.

PyMC hands `chain_method` to NumPyro, so one argument is all that it takes. The model is
a regression with an intercept for each county, on data simulated from known values.
"""

from functools import partial

import arviz
import numpy as np
import pymc as pm
from pymc.sampling.jax import sample_numpyro_nuts

import shardwise as sw

TRUTH = {"level": 1.5, "spread": 0.4, "slope": -0.7, "noise": 0.5}
COUNTIES, HOUSES = 20, 400


def radon():
    rng = np.random.default_rng(0)
    county, floor = rng.integers(COUNTIES, size=HOUSES), rng.integers(2, size=HOUSES)
    levels = rng.normal(TRUTH["level"], TRUTH["spread"], COUNTIES)
    measured = rng.normal(levels[county] + TRUTH["slope"] * floor, TRUTH["noise"])

    with pm.Model() as model:
        level, spread = pm.Normal("level", 0, 5), pm.HalfNormal("spread", 1)
        own = pm.Normal("own", level, spread, shape=COUNTIES)
        mean = own[county] + pm.Normal("slope", 0, 5) * floor
        pm.Normal("measured", mean, pm.HalfNormal("noise", 1), observed=measured)
    return model


def main():
    trace = sample_numpyro_nuts(
        model=radon(),
        chains=4,
        random_seed=0,
        chain_method=partial(sw.ensemble, progress=True),
        progressbar=False,  # NumPyro's own, which it cannot show for these chains.
    )
    summary = arviz.summary(trace, list(TRUTH), round_to=3)
    print(summary[["mean", "sd", "r_hat"]].assign(truth=list(TRUTH.values())))


if __name__ == "__main__":
    main()
