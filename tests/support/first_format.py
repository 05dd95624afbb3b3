"""Members whose stores were written in format 1, by release 0.1.0.

`tests/run/store/format_1/` has an archive of them for each set of libraries, since a
function's digest depends on those. To add one, run this file with that release.
"""

import dataclasses
import importlib.metadata
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np

import shardwise as sw
from shardwise._run.store import manifest

ARCHIVES = Path(__file__).parents[1] / "run" / "store" / "format_1"
STORED = 20


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    x: jax.Array
    key: jax.Array
    dt: float = dataclasses.field(metadata={"static": True})


def state():
    return State(jnp.arange(3, dtype=jnp.bfloat16), jr.key(3), 0.5), np.arange(2), 7


def _walk(key):
    def step(x, key):
        return 0.5 * x + jr.uniform(key), None

    return {"x0": jax.lax.scan(step, 0.0, jr.split(key, 4))[0], "x1": jr.uniform(key)}


def _seeded(x):
    return jr.uniform(jr.key(x.astype(int))) * np.arange(2.0, dtype=np.float32)


def _checked(x):
    return 2 * eqx.error_if(x, x < 0, "needs a positive value")


def _solve(solver):
    def member(x):
        term = diffrax.ODETerm(lambda t, y, _: -0.1 * x * y)
        control = diffrax.PIDController(rtol=1e-3, atol=1e-5)
        return diffrax.diffeqsolve(
            term, solver, 0.0, 1.0, 0.1, 1.0, stepsize_controller=control
        ).ys[0]

    return member


def _reduced(x):
    return jax.lax.reduce(jnp.stack([x, x]), 0.0, lambda a, b: jnp.maximum(a, b), (0,))


def _nested(x):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("device",))
    rows = x * np.arange(3, dtype=np.float32)
    scaled = sw.ensemble(lambda y, c: c * jnp.sin(y), (0, None))
    summed = sw.ensemble(lambda y: jax.lax.psum(y, "i"), axis_name="i", mesh=mesh)
    return summed(scaled(rows, x))


def _nested_gradient(x):
    scaled = sw.ensemble(lambda y, c: c * jnp.sin(y), (0, None))
    return jax.grad(lambda c: scaled(jnp.arange(3.0), c).sum())(x)


def _on_host(x):
    return jax.pure_callback(np.negative, x, x, vmap_method="expand_dims")


CALLS = {
    "walk": {"member": _walk, "key": jr.key(1)},
    "raw key": {"member": jr.uniform, "key": jr.PRNGKey(2), "keep": False},
    "seeded": {"member": _seeded, "valid": lambda y: y[1] < 2},
    "error_if": {"member": _checked},
    "explicit solve": {"member": _solve(diffrax.Heun())},
    "implicit solve": {"member": _solve(diffrax.ImplicitEuler())},
    "reduction": {"member": _reduced},
    "inner ensemble": {"member": _nested},
    "inner gradient": {"member": _nested_gradient},
    "callback": {"member": _on_host},
}


def run(name, n, store, **options):
    inputs = None if "key" in CALLS[name] else np.arange(n, dtype=np.float32)
    call = CALLS[name] | {"n": n, "inputs": inputs, "store": store, "chunk": STORED}
    return sw.run(**call | options)


def archive_name():
    libraries = "jax", "equinox", "diffrax", "lineax", "optimistix"
    versions = map(importlib.metadata.version, libraries)
    return "-".join(["{}.{}".format(*sys.version_info), *versions])


if __name__ == "__main__":
    manifest.BLOCK_ROWS = 16
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        for name in CALLS:
            run(name, STORED, Path(folder, name))
        sw.save(Path(folder, "state.npz"), state())
        shutil.make_archive(
            str(ARCHIVES / archive_name()), "gztar", folder, owner="root", group="root"
        )
