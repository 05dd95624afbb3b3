"""Tell whether a backward pass is linear in its cotangents.

Autodiff's own always is. A `custom_vjp` rule, such as one that clips, need not be, and
then it matters whether shards are summed before the rule or after it.
"""

from collections.abc import Sequence

from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

from shardwise._compat import ad
from shardwise._jaxpr.types import is_inexact

from .flow import NONE, TagFlow, Tags, join

PRODUCTS = frozenset(
    {
        *("conv_general_dilated", "div", "dot_general", "mul"),
        *("ragged_dot_general", "triangular_solve"),
    }
)
# Libraries look for NaN with these, whose answers do not depend on a cotangent's scale.
_TESTS = frozenset({"eq", "is_finite", "ne"})
# A callback or a library's kernel in a rule is taken for the derivative that it claims.
_NONLINEAR = frozenset(
    value.name
    for value in vars(lax).values()
    if isinstance(value, Primitive)
    and value not in ad.primitive_transposes
    and value not in ad.fancy_transposes
) - {*_TESTS, "stop_gradient"}
_COTANGENT, _BENT = "cotangent", "bent"


def bends(eqn: JaxprEqn, is_cotangent: Sequence[bool]) -> bool:
    """Whether a first-order equation is not linear in the flagged operands."""
    flags = [flag and is_inexact(a.aval) for flag, a in zip(is_cotangent, eqn.invars)]
    if eqn.primitive.name in PRODUCTS:
        return flags[1] and (flags[0] or eqn.primitive.name == "div")
    return any(flags) and eqn.primitive.name in _NONLINEAR


class _Bending(TagFlow):
    def first_order(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> Tags:
        if bends(eqn, [_COTANGENT in tags for tags in ins]):
            return join(ins) | {_BENT}
        return NONE if eqn.primitive.name in _TESTS else join(ins)


def is_linear(backward: Jaxpr, count: int) -> bool:
    """Whether a jaxpr is linear in its last `count` inputs."""
    ins = [NONE] * (len(backward.invars) - count) + [frozenset({_COTANGENT})] * count
    return _BENT not in join(_Bending(NONE).run(backward, ins))
