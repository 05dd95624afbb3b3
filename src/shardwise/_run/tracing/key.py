"""A run's key, and the key that each member gets from it."""

import functools
from collections.abc import Sequence, Set
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shardwise._jaxpr.types import is_key

from ..serialise.leaves import LeafType, to_data, to_host

# Under vmap, the draws of these generators depend on the first key of the batch.
_BATCH_DEPENDENT = ("rbg", "unsafe_rbg", "rng_bit_generator", "rng_uniform")


class RunKey(NamedTuple):
    """The run's key. Members get raw keys if this one was given raw."""

    leaf: LeafType
    data: np.ndarray
    raw: bool

    @classmethod
    def of(cls, key: object) -> "RunKey":
        is_array = isinstance(key, jax.Array | np.ndarray)
        if not is_array or not (is_key(key) or _is_raw_key(key)):
            found = LeafType.of(key) if is_array else type(key).__name__
            raise TypeError(
                f"`key` must be a key, but got {found}. Use jax.random.key."
            )
        typed = key if is_key(key) else jax.random.wrap_key_data(jnp.asarray(key))
        if typed.shape:
            raise ValueError(
                f"`key` must be a single key, but got a batch of shape {typed.shape}. "
                "`run` derives each member's key. To choose them, pass inputs=keys."
            )
        return cls(LeafType.of(typed), to_host(typed), raw=not is_key(key))

    def abstract(self) -> jax.ShapeDtypeStruct:
        """The type of a member's key."""
        raw = jax.ShapeDtypeStruct(self.data.shape, self.data.dtype)
        return raw if self.raw else self.leaf.abstract()

    def for_member(self, data: jax.Array, words: Sequence[jax.Array]) -> jax.Array:
        """A member's key. `data` is traced, so that one compilation serves any key."""
        key = functools.reduce(jax.random.fold_in, words, self.leaf.wrap(data))
        return to_data(key) if self.raw else key


def refuse_batch_dependent(name: str, generators: Set[str | None]) -> None:
    if found := [x for x in _BATCH_DEPENDENT if x in generators]:
        raise ValueError(
            f"`{name}` uses the generator {found[0]!r}, whose draws depend on "
            "how members are batched, so a run could be neither resumed nor replayed. "
            "Use a counter-based one, such as threefry2x32 or philox4x32."
        )


def _is_raw_key(array: jax.Array | np.ndarray) -> bool:
    words = jax.eval_shape(lambda: jax.random.PRNGKey(0)).shape
    return array.dtype == np.uint32 and array.shape[-len(words) :] == words
