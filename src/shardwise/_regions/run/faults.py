"""Members that reach an `equinox.error_if`, or whose callback raises.

Nothing raises in the middle of an ensemble: other devices would be left waiting in a
collective. Each member keeps its first fault, and from there on starts no loop and
calls no callback. All devices raise together at the end.
"""

from itertools import compress
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardwise import _compiler
from shardwise._jaxpr.masks import invert, merge

from ..exchange.shard import Shard, select_rows
from ..verdicts import Sites, Verdict

# `int32[rows, 3]`: a site, which is 0 for no fault, and then a kernel's two codes.
Table: TypeAlias = jax.Array
# The site of a member that has not failed, but has heard from one that has.
_STOPPED = -1


def no_faults(rows: int) -> Table:
    return jnp.zeros((rows, 3), np.int32)


class FaultLog:
    """Makes and reads the tables of one device, and numbers their sites."""

    def __init__(self, shard: Shard, sites: Sites):
        self.shard, self.sites = shard, sites

    def entries(self, faults: _compiler.Faults) -> Table:
        """A table of one kernel's faults."""
        number, codes = len(self.sites.messages) + 1, faults.codes
        self.sites.messages[number] = faults.message
        self.sites.callbacks[number] = faults.callbacks
        site = jnp.where(codes[:, :1] != 0, np.int32(number), np.int32(0))
        return jnp.concatenate([site, codes], axis=1)

    def failed(self, table: Table) -> jax.Array:
        return (table[:, 0] != 0) & self.shard.real()

    def first(self, earlier: Table | None, later: Table) -> Table:
        """Each row's first fault. A `later` of one row is for all of them."""
        later = jnp.broadcast_to(later, (self.shard.rows, 3))
        if earlier is None:
            return later
        return select_rows(earlier[:, 0] != 0, earlier, later)

    def blameless(self, table: Table) -> Table:
        """Only the errors that are no member's fault, such as `KeyboardInterrupt`."""
        return jnp.where(table[:, 2:] < 0, table, 0)

    def stop_all(self, table: Table) -> Table:
        """Stop every row if a member has failed, before its value reaches them."""
        stopped = np.array([_STOPPED, 0, 0], np.int32)
        failed = self.shard.maximum(self.failed(table).any())
        return self.first(table, jnp.where(failed, stopped, 0))

    def verdict(self, table: Table) -> jax.Array:
        """The row of a `Verdict`, the same on every device."""
        shard, failed = self.shard, self.failed(table) & (table[:, 0] != _STOPPED)
        if not shard.size:
            return jnp.zeros(4, np.int32)
        places = jnp.arange(shard.rows, dtype=np.int32)
        first = jnp.where(failed, places, shard.rows).min()
        row = lax.dynamic_index_in_dim(table, first, keepdims=False)
        row = jnp.append(row, shard.start() + first)
        if shard.devices == 1:
            return row
        # Devices agree on one integer. The rest of the row travels only on a failure.
        member = -shard.maximum(-jnp.where(first < shard.rows, row[3], shard.size))
        mine = (first < shard.rows) & (row[3] == member)
        share = lambda: shard.maximum(jnp.where(mine, row, np.iinfo(np.int32).min))
        return lax.cond(member < shard.size, share, lambda: jnp.zeros_like(row))

    def raise_from_program(
        self, row: jax.Array, outs: list[jax.Array]
    ) -> list[jax.Array]:
        """Enforce a verdict where there is no Python caller to do it: under jit.

        The results `outs` pass through the same branch, so that no work can use them
        before it has raised.
        """
        sites = self.sites
        real = [x.dtype != jax.dtypes.float0 for x in outs]
        values = list(compress(outs, real))

        def fail() -> list[jax.Array]:
            _compiler.raise_on_host(lambda row: Verdict(row, sites).enforce(), row)
            return list(map(jnp.zeros_like, values))

        checked = lax.cond(row[0] != 0, fail, lambda: values)
        return merge(real, compress(outs, invert(real)), checked)
