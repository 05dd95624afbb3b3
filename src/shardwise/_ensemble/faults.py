"""Members that reach an `equinox.error_if`.

Nothing raises in the middle of an ensemble: other devices would be left waiting in a
collective. Each member keeps its first fault, and all devices raise together at the
end.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

from .shard import Shard, select_rows


class MemberError(RuntimeError):
    """A member reached an `equinox.error_if`."""


@jax.tree_util.register_static
class Sites:
    """The places at which a member can fail. Lowering finds them, and numbers them."""

    def __init__(self) -> None:
        self.messages: dict[int, Callable[[np.ndarray], str]] = {}

    def __repr__(self) -> str:
        return "Sites()"


class Verdict(NamedTuple):
    """The failed member with the lowest index: its row of faults, then that index."""

    row: Any
    sites: Sites

    def enforce(self) -> None:
        """Wait for the ensemble, and raise if a member failed."""
        row = np.asarray(self.row)
        if row[0]:
            text = self.sites.messages[row[0]](row[1:3])
            raise MemberError(f"member {row[3]} raised: {text}")


class FaultLog:
    """Makes and reads `int32[rows, 3]` tables: a site, then a kernel's two codes.

    Site 0 means no fault. A table of None means that no member can fail.
    """

    def __init__(self, shard: Shard, sites: Sites):
        self.shard, self.sites, self._numbers = shard, sites, itertools.count(1)

    def blank(self, rows: int) -> jax.Array:
        return jnp.zeros((rows, 3), np.int32)

    def entries(
        self, codes: jax.Array, message: Callable[[np.ndarray], str]
    ) -> jax.Array:
        """A table of one kernel's faults."""
        number = next(self._numbers)
        self.sites.messages[number] = message
        site = jnp.where(codes[:, :1] != 0, np.int32(number), np.int32(0))
        return jnp.concatenate([site, codes], axis=1)

    def failed(self, table: jax.Array) -> jax.Array:
        return (table[:, 0] != 0) & self.shard.real()

    def first(self, earlier: jax.Array, later: jax.Array) -> jax.Array:
        later = jnp.broadcast_to(later, earlier.shape)
        return select_rows(earlier[:, 0] != 0, earlier, later)

    def verdict(self, table: jax.Array) -> jax.Array:
        """The row of a `Verdict`, the same on every device."""
        shard, failed = self.shard, self.failed(table)
        if not shard.size:
            return jnp.zeros(4, np.int32)
        first = jnp.where(
            failed, jnp.arange(shard.rows, dtype=np.int32), shard.rows
        ).min()
        row = lax.dynamic_index_in_dim(table, first, keepdims=False)
        row = jnp.append(row, shard.start() + first)
        if shard.devices == 1:
            return row
        member = -shard.maximum(-jnp.where(first < shard.rows, row[3], shard.size))
        mine = (first < shard.rows) & (row[3] == member)
        share = lambda: shard.maximum(jnp.where(mine, row, np.iinfo(np.int32).min))
        return lax.cond(member < shard.size, share, lambda: jnp.zeros_like(row))

    def raise_from_program(self, row: jax.Array) -> None:
        """Enforce a verdict where there is no Python caller to do it: under jit."""
        sites = self.sites
        enforce = lambda row: Verdict(row, sites).enforce()
        lax.cond(row[0] != 0, lambda: io_callback(enforce, None, row), lambda: None)
