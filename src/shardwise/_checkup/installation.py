"""Describe this installation, and check that it works."""

import platform
import traceback
from collections import Counter
from collections.abc import Callable
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import shardwise as sw
from shardwise import _compiler
from shardwise._machine import available_memory

_PACKAGES = ("jax", "jaxlib", "llvmlite", "numpy", "zarr", "xarray")


def show(name: str, value: object) -> None:
    print(f"{name:<11}{value}", flush=True)


def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def facts() -> dict[str, object]:
    machine = _compiler.describe_machine()
    kinds = Counter(device.device_kind for device in jax.devices())
    return {
        "shardwise": sw.__version__,
        "python": f"{platform.python_version()} on {platform.platform()}",
        **{package: version_of(package) for package in _PACKAGES},
        "cpu": machine.cpu,
        "memory": f"{available_memory() / 2**30:,.1f} GiB available",
        "features": machine.features,
        "lanes": machine.lanes,
        "devices": ", ".join(f"{count} x {kind}" for kind, count in kinds.items()),
        "cache": machine.cache,
    }


def _member(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A loop whose length differs among members, random bits, and some math."""
    start = jax.random.randint(key, (), 1, 1000, jnp.int32)
    _, steps = jax.lax.while_loop(
        lambda s: s[0] > 1,
        lambda s: (jnp.where(s[0] % 2 == 0, s[0] // 2, 3 * s[0] + 1), s[1] + 1),
        (start, jnp.int32(0)),
    )
    return steps, jnp.exp(jax.random.normal(key))


def _check_ensemble() -> str:
    keys = jax.random.split(jax.random.key(0), 1000)
    members = sw.ensemble(_member)
    ours, expected = members(keys), jax.jit(jax.vmap(_member))(keys)
    assert_array_equal(ours[0], expected[0])
    assert_allclose(ours[1], expected[1], rtol=1e-4)
    backends = sorted({region.backend for region in members.explain(keys).regions})
    return f"agrees with vmap, on {' and '.join(backends)}"


def _check_shard_map() -> str:
    devices = jax.local_devices()
    total = sw.shard_map(
        lambda x: jax.lax.psum(x.sum(), "i"),
        mesh=jax.sharding.Mesh(devices, ("i",)),
        in_specs=jax.P("i"),
        out_specs=jax.P(),
    )
    values = np.arange(4 * len(devices), dtype=np.int32)
    assert_array_equal(total(values), values.sum())
    return "sums over all devices"


_CHECKS: dict[str, Callable[[], str]] = {
    "ensemble": _check_ensemble,
    "shard_map": _check_shard_map,
}


def report_installation() -> int:
    """Print the report, and return the exit status: 1 if a check failed."""
    for name, value in facts().items():
        show(name, value)
    print()
    status = 0
    for name, check in _CHECKS.items():
        try:
            outcome = f"ok: {check()}"
        except Exception:  # Whatever it is, the report must show it and go on.
            outcome, status = f"FAILED\n{traceback.format_exc()}", 1
        show(name, outcome)
    return status
