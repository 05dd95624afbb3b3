"""Time whole NumPyro fits as a user runs them: a first one, and then one on new data.

    python refits.py [MODEL ...] [--chains 4]

The contenders are `numpyro.infer.MCMC` with sequential chains, the same class with
`chain_method=sw.ensemble`, and `shardwise.numpyro.MCMC`. Times are wall times in
seconds, with tracing and compilation, in float64.
"""

import argparse
import os
from functools import partial

import jax
import numpy as np
from models import MODELS
from numpyro import infer
from timing import once

import shardwise as sw
from shardwise.numpyro import MCMC

CONTENDERS = {
    "sequential": partial(infer.MCMC, chain_method="sequential"),
    "chain_method": partial(infer.MCMC, chain_method=sw.ensemble),
    "shardwise": MCMC,
}


def fit(mcmc: infer.MCMC, *args: object) -> object:
    mcmc.run(jax.random.key(0), *args)
    return mcmc.get_samples(group_by_chain=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["eight_schools", "radon"])
    parser.add_argument("--chains", type=int, default=4)
    options = parser.parse_args()
    os.environ["SHARDWISE_CACHE_DIR"] = ""
    jax.config.update("jax_enable_x64", True)
    sizes = {"num_warmup": 500, "num_samples": 500, "num_chains": options.chains}
    print(f"{'first / next':18}" + "".join(f"{name:>16}" for name in CONTENDERS))
    for name in options.names:
        model, (*given, observed) = MODELS[name]()
        cells = []
        for make in CONTENDERS.values():
            jax.clear_caches()
            mcmc = make(infer.NUTS(model), progress_bar=False, **sizes)
            data = observed, np.flip(observed, 0).copy()
            first, second = (once(partial(fit, mcmc, *given, x)) for x in data)
            cells.append(f"{first:9.2f} /{second:5.2f}")
        print(f"{name:18}" + "".join(cells), flush=True)


if __name__ == "__main__":
    main()
