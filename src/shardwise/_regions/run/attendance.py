"""Which members are at a point of a plan, and which devices."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..exchange.shard import Shard
from .faults import Table

# Values, and the faults so far.
State = tuple[list[Array], Table | None]


class Attendance(NamedTuple):
    """Who is here.

    Attributes:
        shard: This device's rows.
        faults: Those so far, or None if no member can have failed yet.
        rows: The members that reach this point, or None for all.
        together: Whether every device reaches this point in step.
        steered: Whether collectives alone keep them so.
    """

    shard: Shard
    faults: Table | None = None
    rows: Array | None = None
    together: bool = True
    steered: bool = True

    def after(self, faults: Table | None) -> "Attendance":
        return self._replace(faults=faults)

    def among(self, rows: Array) -> "Attendance":
        return self._replace(rows=rows)

    def healthy(self) -> Array:
        """Which rows are members that reach this point, and have not failed."""
        rows = self.shard.real() if self.rows is None else self.rows
        return rows if self.faults is None else rows & (self.faults[:, 0] == 0)

    def needed(self) -> Array | None:
        """Whether this device has a use for the work here. None means always."""
        if self.rows is not None:
            return self.healthy().any()
        if self.faults is None or not self.shard.size:
            return None
        # A device that holds only padding still returns the shared results.
        idle = ~self.shard.real().any() & (self.faults[0, 0] == 0)
        return self.healthy().any() | idle

    def agreed(self, x: Array) -> Array:
        """A shared predicate, even on devices whose members have all failed.

        A device that took another way would leave the rest waiting in a collective.
        """
        if not self.together or (self.steered and self.faults is None):
            return x
        if (needed := self.needed()) is not None:
            x = jnp.where(needed, x, jnp.zeros_like(x))
        return self.shard.maximum(x)
