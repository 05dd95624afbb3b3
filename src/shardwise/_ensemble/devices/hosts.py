"""Check that the processes of a mesh are about to run the same ensemble."""

import functools
from collections.abc import Callable

import jax
import jax.core
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..layout import Layout


@functools.lru_cache(maxsize=16)
def _gatherer(mesh: Mesh) -> tuple[NamedSharding, Callable[[jax.Array], jax.Array]]:
    flat = Mesh(mesh.devices.ravel(), ("devices",))
    everywhere = NamedSharding(flat, PartitionSpec())
    gather = jax.jit(lambda counts: counts, out_shardings=everywhere)
    return NamedSharding(flat, PartitionSpec("devices")), gather


def check_agreement(layout: Layout) -> None:
    """Raise in every process if they disagree about the member count.

    Otherwise their collectives would have different sizes, and would hang or crash.
    """
    mesh = layout.placement and layout.placement.mesh
    if not isinstance(mesh, Mesh) or not mesh.is_multi_process:
        return
    sharding, gather = _gatherer(mesh)
    # Under jit too this runs at once, while the call is traced.
    with jax.core.eval_context(), jax.set_mesh(sharding.mesh):  # pyright: ignore
        mine = np.array([layout.size], np.int32)
        counts = jax.make_array_from_callback((mesh.size,), sharding, lambda _: mine)
        counts = np.asarray(gather(counts).addressable_data(0))
    if (counts != layout.size).any():
        said = {d.process_index: int(n) for d, n in zip(mesh.devices.flat, counts)}
        first = {n: process for process, n in reversed(said.items())}
        listing = ", ".join(f"process {p} has {n}" for n, p in reversed(first.items()))
        raise ValueError(
            f"The processes disagree about the member count: {listing}.\nEach process "
            "must pass the whole ensemble's inputs, or its part of one global array."
        )
