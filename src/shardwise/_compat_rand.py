"""JAX's private names and version differences, for keys and samplers."""

import inspect
from typing import Any

import jax
from jax._src.random import prng as _prng

HAS_STREAMS = "num_streams" in inspect.signature(jax.random.bits).parameters


def jax_generators() -> list[str]:
    """The names that `jax.random.key` accepts."""
    return list(_prng.prngs)


def generator_of(key_dtype: Any) -> Any:
    """The record of functions behind a key dtype, with its `name` and `key_shape`."""
    return key_dtype._impl


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr, closed or not, as an open jaxpr and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carries."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)
