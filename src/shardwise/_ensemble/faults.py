"""Members that reach an `equinox.error_if`.

Nothing raises in the middle of an ensemble: other devices would be left waiting in a
collective. Each member keeps its first fault, and all devices raise together at the
end.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

from .shard import Shard, select_rows


class MemberError(RuntimeError):
    """A member reached an `equinox.error_if`."""


class FaultLog:
    """Makes and reads `int32[rows, 3]` tables: a site, then a kernel's two codes.

    Site 0 means no fault. A table of None means that no member can fail.
    """

    def __init__(self, shard: Shard):
        self.shard = shard
        self.sites: list[Callable[[np.ndarray], str]] = []

    def blank(self, rows: int) -> jax.Array:
        return jnp.zeros((rows, 3), np.int32)

    def entries(
        self, codes: jax.Array, message: Callable[[np.ndarray], str]
    ) -> jax.Array:
        """A table of one kernel's faults."""
        self.sites.append(message)
        site = jnp.where(codes[:, :1] != 0, np.int32(len(self.sites)), np.int32(0))
        return jnp.concatenate([site, codes], axis=1)

    def failed(self, table: jax.Array) -> jax.Array:
        return (table[:, 0] != 0) & self.shard.real()

    def first(self, earlier: jax.Array, later: jax.Array) -> jax.Array:
        later = jnp.broadcast_to(later, earlier.shape)
        return select_rows(earlier[:, 0] != 0, earlier, later)

    def raise_first(self, table: jax.Array) -> None:
        """At run time, raise for the failed member with the lowest index."""
        shard, sites = self.shard, self.sites
        indices = shard.indices()
        failed = jnp.where(self.failed(table), indices, shard.size)
        member = -shard.maximum(-failed.min(initial=shard.size))

        def throw(member: np.ndarray, row: np.ndarray) -> None:
            row = np.asarray(row)
            text = sites[row[0] - 1](row[1:])
            raise MemberError(f"member {int(member)} raised: {text}")

        def report() -> None:
            least = jnp.full_like(table, np.iinfo(np.int32).min)
            row = select_rows(indices == member, table, least).max(axis=0)
            io_callback(throw, None, member, shard.maximum(row))

        if shard.size:
            lax.cond(member < shard.size, report, lambda: None)
