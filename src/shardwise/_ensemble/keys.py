"""Keep JAX's check for reused keys from taking our own handling of them for reuse."""

import jax
from jax import Array

from shardwise._jaxpr.types import is_key


def is_tracked(aval: object) -> bool:
    """Whether `jax_debug_key_reuse` follows the values of this type."""
    return jax.debug_key_reuse.value and is_key(aval)


def unused(x: Array) -> Array:
    """`x`, which the check takes for a new key if it is one."""
    return jax.random.clone(x) if is_tracked(jax.typeof(x)) else x
