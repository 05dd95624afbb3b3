"""How a member's failed `equinox.error_if` reaches Python."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike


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

    row: ArrayLike
    sites: Sites

    def enforce(self) -> None:
        """Wait for the ensemble, and raise if a member failed."""
        row = np.asarray(self.row)
        if row[0]:
            text = self.sites.messages[row[0]](row[1:3])
            raise MemberError(f"member {row[3]} raised: {text}")
