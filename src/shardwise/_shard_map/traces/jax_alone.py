"""Leave to `jax.shard_map` a call that means nothing without JAX's types."""

from collections.abc import Callable

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr
from jax.ref import AbstractRef
from jax.sharding import PartitionSpec

from shardwise import _compat
from shardwise._jaxpr.types import PyTree

from ..analysis.implicit_sums import has_implicit_sums
from ..call.mapped_call import MappedCall
from ..call.specs import Axes
from .native import Native, last_mapping
from .reading import NEEDS_VALUES, ReadingCall


def is_for_jax_alone(specs: PyTree, args: PyTree) -> bool:
    """Whether a call depends on pending reductions, custom types or manual casts."""
    if not _compat.casts_are_automatic():
        return True
    avals = [x.aval for x in jax.tree.leaves(args) if hasattr(x, "aval")]
    if not all(isinstance(aval, ShapedArray | AbstractRef) for aval in avals):
        return True
    return any(
        spec.unreduced or spec.reduced
        if isinstance(spec, PartitionSpec)
        else hasattr(spec, "to_lo")
        for spec in [*jax.tree.leaves(specs), *(aval.sharding.spec for aval in avals)]
    )


def refuse_implicit_sums(
    mapped: Callable[[], PyTree], describe: Callable[[], MappedCall], axes: Axes
) -> None:
    """Raise if JAX's own call, `mapped`, would sum a gradient over different losses."""
    if has_implicit_sums(_body(mapped, describe), axes):
        raise ValueError(
            "This shard_map's specs or arguments need JAX's types, which sum a "
            "gradient inside it over the shards' different losses.\nCast the "
            "gradient's input with lax.pcast(x, axis, to='varying'), and apply "
            "lax.psum to the gradient if the sum is meant."
        )


def _body(mapped: Callable[[], PyTree], describe: Callable[[], MappedCall]) -> Jaxpr:
    try:
        return last_mapping(jax.make_jaxpr(mapped)().jaxpr).params["jaxpr"]
    except NEEDS_VALUES:
        if not _compat.is_eager():
            raise
    # Outside `jit`, JAX would let the function read values, and make no trace at all.
    return Native.trace(ReadingCall(**vars(describe())), typed=True).jaxpr
