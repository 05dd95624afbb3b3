"""Which members are at a point of a plan, and which devices."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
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

    def first_device(self) -> Array:
        """The first device with a healthy member here, or -1, if devices can agree."""
        shard = self.shard
        if not self.together or self.needed() is None:
            return jnp.int32(0)
        each = replace(shard, size=shard.devices)
        able = each.all_members(self.healthy().any()[None])
        return jnp.where(able.any(), jnp.argmax(able).astype(np.int32), -1)

    def is_on(self, device: Array) -> Array:
        return replace(self.shard, size=self.shard.devices).start() == device

    def agreed(self, x: Array) -> Array:
        """A shared predicate, even on devices whose members have all failed.

        A device that took another way would leave the rest waiting in a collective.
        """
        if not self.together or (self.steered and self.faults is None):
            return x
        if (needed := self.needed()) is not None:
            x = jnp.where(needed, x, jnp.zeros_like(x))
        return self.shard.maximum(x)
