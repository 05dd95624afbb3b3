"""Differentiate an ensemble by differentiating its member, to get vmap's derivative.

`rules` holds JAX's two rules. Going forward, `tangents` differentiates the member, with
`marks` on its tangents and `custom_vjps` wrapped, unless `weights` leaves it to plain
vmap. Going back, `transposition` makes the member that carries cotangents, once
`hoisting` and `totals` have put work on shared values after the sum over members.
All of them ask `sharing` which values are a member's own.
"""

from . import rules  # noqa: F401
from .sharing import Roles, needs_totals

__all__ = ["Roles", "needs_totals"]
