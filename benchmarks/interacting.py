"""Chains that adapt together, beside vmap and beside a device for each core.

    python benchmarks/interacting.py

The member is the first stage of `examples/two_stage_sampler.py`: at each HMC step it
takes the mean of 21 numbers over all chains.
"""

import jax
import numpy as np
from jax.sharding import PartitionSpec as P
from tuned import core_mesh, example, plain_sums, price_of_sums, race, report

import shardwise as sw

CHAINS = 4096


def main():
    mesh = core_mesh()
    sampler = example("two_stage_sampler")
    keys = jax.random.split(jax.random.key(0), CHAINS)
    axes = {"out_axes": (0, None), "axis_name": "chains"}
    compiled = lambda f: jax.jit(f).lower(keys).compile()

    local = jax.vmap(lambda key: sampler.adapt(key, ("chains", "cores")), **axes)
    specs = {"in_specs": P("cores"), "out_specs": (P("cores"), P())}
    contenders = {
        "vmap": compiled(jax.vmap(sampler.adapt, **axes)),
        "shard_map of vmap": compiled(
            jax.shard_map(local, mesh=mesh, check_vma=False, **specs)
        ),
        "shardwise": compiled(sw.ensemble(sampler.adapt, backend="lanes", **axes)),
    }
    with plain_sums():
        plain = compiled(sw.ensemble(sampler.adapt, **axes))
    best, results = race(contenders, keys)
    # Single chains part ways at a near-tie, but what they learn together must agree.
    variances = [results[name][1].variance for name in ("shardwise", "vmap")]
    np.testing.assert_allclose(*variances, rtol=0.25)
    price = price_of_sums(contenders["shardwise"], plain, keys)
    report(f"{CHAINS:,} chains, {sampler.WARMUP} steps", best, price)


if __name__ == "__main__":
    main()
