"""The backward rule of a `custom_vjp` as a jaxpr, so that it can be rewritten."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeGuard, TypeVar

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn
from jax.interpreters.ad import Zero

from shardwise import _compat
from shardwise._compat import ClosedJaxpr
from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.masks import merge
from shardwise._jaxpr.nesting import opened
from shardwise._jaxpr.types import Aval, PyTree

_T = TypeVar("_T")
_ZEROS = Zero, SymbolicZero
Cotangent: TypeAlias = Array | Zero | SymbolicZero
# The cotangents of a function's arguments, and what its rule logs.
Pulled: TypeAlias = tuple[list[Cotangent], PyTree]
# It takes the residuals, and then the cotangents of the results.
BackwardRule: TypeAlias = Callable[..., Pulled]


def is_present(value: Cotangent) -> TypeGuard[Array]:
    return not isinstance(value, _ZEROS)


def beside_present(items: Iterable[_T], values: Iterable[Cotangent]) -> list[_T]:
    return [x for x, value in zip(items, values, strict=True) if is_present(value)]


@dataclasses.dataclass(frozen=True)
class StagedRule:
    """A backward rule as a jaxpr of those values that are not symbolic zeros."""

    jaxpr: ClosedJaxpr
    # For each argument of the function, its symbolic zero or None.
    zeros: list[Cotangent | None]
    # The structure of what the rule logs.
    logs: PyTree

    @classmethod
    def trace(
        cls,
        eqn: JaxprEqn,
        rule: BackwardRule,
        values: Sequence[Cotangent],
        avals: Sequence[Aval],
    ) -> "StagedRule":
        found = []

        def flat(*arrays: Array) -> list[Array]:
            zeros = (type(x)(a) for x, a in zip(values, avals) if isinstance(x, _ZEROS))
            results, logs = rule(*merge(map(is_present, values), zeros, arrays))
            leaves, tree = jax.tree.flatten(logs)
            found.extend([[None if is_present(x) else x for x in results], tree])
            return [*filter(is_present, results), *leaves]

        origin = opened(eqn.params["call_jaxpr"]).debug_info
        return cls(_compat.stage(flat, beside_present(avals, values), origin), *found)

    def apply(self, jaxpr: ClosedJaxpr, values: Sequence[Cotangent]) -> Pulled:
        """What the rule returns, computed by a rewritten form of its jaxpr."""
        rest = iter(run_jaxpr(jaxpr, *filter(is_present, values)))
        results = [next(rest) if zero is None else zero for zero in self.zeros]
        return results, self.logs.unflatten(rest)
