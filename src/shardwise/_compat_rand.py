"""JAX's private names and version differences, for keys and samplers."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import config as _config
from jax._src import mesh as _mesh
from jax._src import sharding_impls as _sharding_impls
from jax._src.core import ShardingTypeError as ShardingTypeError
from jax._src.core import auto_insert_reshard as auto_insert_reshard
from jax._src.dispatch import apply_primitive as apply_primitive
from jax._src.random import prng as _prng

HAS_STREAMS = "num_streams" in inspect.signature(jax.random.bits).parameters


def jax_generators() -> list[str]:
    """The names that `jax.random.key` accepts."""
    return list(_prng.prngs)


@contextlib.contextmanager
def no_mesh() -> Iterator[None]:
    """Trace as though no mesh had ever been set."""
    with (
        jax.sharding.use_abstract_mesh(_mesh.empty_abstract_mesh),
        _sharding_impls._internal_use_concrete_mesh(_mesh.empty_concrete_mesh),
        _config._check_vma(False),
    ):
        yield


def partitioned_devices(ctx: Any) -> int:
    """How many devices XLA partitions a lowering over: one, inside a `shard_map`."""
    context = ctx.module_context.axis_context
    automatic = isinstance(context, _sharding_impls.ShardingContext)
    return context.num_devices if automatic else 1
