"""The gradient of a loss over 100,000 SDE paths, beside vmap and tuned multi-core JAX.

    python benchmarks/calibration.py

The loss is that of `examples/calibrate_sde.py`. The tuned peers have a device for each
core, and go through its paths in batches, with and without `jax.checkpoint`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from tuned import core_mesh, example, plain_sums, price_of_sums, race, report

import shardwise as sw

PATHS = 100_000


def main():
    mesh = core_mesh()
    sde = example("calibrate_sde")
    keys = jax.random.split(jax.random.key(0), PATHS - PATHS % mesh.size)
    params = jnp.asarray(sde.GUESS)
    axes = {"in_axes": (0, None), "out_axes": None, "axis_name": "paths"}

    def compiled(loss):
        return jax.jit(jax.value_and_grad(loss, 1)).lower(keys, params).compile()

    def tuned(batch, wrap):
        def shard(keys, params):
            return lax.map(
                wrap(lambda key: sde.path(key, params)), keys, batch_size=batch
            )

        specs = {"in_specs": (P("cores"), P()), "out_specs": P("cores")}
        paths = jax.shard_map(shard, mesh=mesh, check_vma=False, **specs)
        moments = lambda x: (x.mean(axis=0), (x**2).mean(axis=0))
        return compiled(lambda *args: sde.misfit(*moments(paths(*args))))

    contenders = {"vmap": compiled(jax.vmap(sde.member, **axes))}
    for batch in (250, 1250):
        contenders[f"batches of {batch}"] = tuned(batch, lambda f: f)
        contenders[f"checkpointed {batch}"] = tuned(batch, jax.checkpoint)
    contenders["shardwise"] = compiled(sw.ensemble(sde.member, backend="lanes", **axes))
    with plain_sums():
        plain = compiled(sw.ensemble(sde.member, **axes))
    best, results = race(contenders, keys, params, rounds=5)
    np.testing.assert_allclose(results["shardwise"][1], results["vmap"][1], rtol=1e-2)
    price = price_of_sums(contenders["shardwise"], plain, keys, params)
    report(f"Value and gradient over {len(keys):,} paths", best, price)


if __name__ == "__main__":
    main()
