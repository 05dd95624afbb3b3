"""Time `sw.shard_map` beside `jax.shard_map` on programs that both accept.

Prints our time over JAX's for tracing and for running, and the collectives in each
compiled program. Run with `python benchmarks/shard_map.py`.
"""

import re
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw

DEVICES, WIDTH, LAYERS = 4, 128, 12
COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(-start)?\("
)


def loss(weights, x):
    for w in weights:
        x = x + jax.nn.gelu(jax.nn.standardize(x) @ w)
    return jnp.mean(x**2)


def forward(shard_map):
    return shard_map(lambda w, x: lax.pmean(loss(w, x), "i"), P())


def gradient_outside(shard_map):
    return jax.grad(forward(shard_map))


def gradient_inside(shard_map):
    return shard_map(jax.grad(lambda w, x: lax.pmean(loss(w, x), "i")), P())


def recurrence(shard_map):
    def body(weights, x):
        def step(x, _):
            return jnp.tanh(x @ weights[0]) + jnp.where(x > 0, 0.1, x), None

        return lax.scan(step, x, length=20)[0]

    return jax.grad(lambda w, x: shard_map(body, P("i"))(w, x).sum())


def stencil(shard_map):
    ring = [(k, (k + 1) % DEVICES) for k in range(DEVICES)]

    def step(_, x):
        above = jnp.concatenate([lax.ppermute(x[-1:], "i", ring), x[:-1]])
        return jnp.sin(0.5 * (x + above))

    return shard_map(lambda _, x: lax.fori_loop(0, 20, step, x), P("i"))


def seconds(fn, *args):
    start = time.perf_counter()
    jax.block_until_ready(fn(*args))
    return time.perf_counter() - start


def best_ratio(measure, ours, theirs, repeats):
    """The ratio of the best times, taken in turns so that both see the same load."""
    times = [(measure(ours), measure(theirs)) for _ in range(repeats)]
    return np.divide(*np.min(times, axis=0))


def compare(program, mesh, args):
    def build(shard_map):
        def on_mesh(fn, out_specs):
            return shard_map(fn, mesh=mesh, in_specs=(P(), P("i")), out_specs=out_specs)

        return jax.jit(program(on_mesh))

    def first_trace(shard_map):
        jax.clear_caches()
        return seconds(build(shard_map).trace, *args)

    def later_trace(shard_map):
        return seconds(build(shard_map).trace, *args)

    both = sw.shard_map, jax.shard_map
    ratios = [best_ratio(trace, *both, 7) for trace in (first_trace, later_trace)]
    compiled = [build(shard_map).lower(*args).compile() for shard_map in both]
    ratios.append(best_ratio(lambda fn: seconds(fn, *args), *compiled, 30))
    ours, theirs = (len(COLLECTIVE.findall(c.as_text())) for c in compiled)
    columns = "".join(f"{ratio:12.2f}x" for ratio in ratios)
    print(f"{program.__name__:18}{columns}{ours:9} / {theirs}")


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    mesh = jax.make_mesh((DEVICES,), ("i",), axis_types=(AxisType.Auto,))
    rng = np.random.default_rng(0)
    weights = list(rng.normal(0, 1 / WIDTH, (LAYERS, WIDTH, WIDTH)).astype("f4"))
    x = rng.normal(size=(256 * DEVICES, WIDTH)).astype("f4")
    args = (
        jax.device_put(weights, NamedSharding(mesh, P())),
        jax.device_put(x, NamedSharding(mesh, P("i"))),
    )
    titles = "first trace", "later trace", "run", "collectives"
    print(f"{'ours / JAX':18}" + "".join(f"{title:>13}" for title in titles))
    for program in (forward, gradient_outside, gradient_inside, recurrence, stencil):
        compare(program, mesh, args)


if __name__ == "__main__":
    main()
