"""Loops and branches. The toolkit's views read the parameters that these accept."""

import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from shardwise._jaxpr.control import branch_for, view_cond, view_scan, view_while
from shardwise._jaxpr.guards import error_callback
from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.types import aval_of

from ...registry import Unsupported, harmless, structure
from ..definitions import Definition, Kind, by_function

_MAX_STEPS = 2**31 - 1  # A loop's index is an int32.
_SCAN = "jaxpr", "length", "reverse", "num_consts", "num_carry", "ft_in", "ft_out"
_WHILE = "cond_jaxpr", "body_jaxpr", "cond_nconsts", "body_nconsts"


@structure("scan", accepts=harmless(*_SCAN, "unroll"))
def _scan(eqn: JaxprEqn) -> Definition:
    loop = view_scan(eqn.params, eqn.invars)
    if not isinstance(loop.length, int | np.integer):
        raise Unsupported(f"its length {loop.length} is symbolic")
    if loop.length > _MAX_STEPS:
        raise Unsupported("it has 2**31 steps or more; nest two shorter loops")
    return Definition(Kind.SCAN, (loop.body,))


def _while_any(*operands: Array, **params: object) -> list[Array]:
    """Loops while any condition holds. Finished rows of the carries are kept."""
    loop = view_while(params, operands)

    def tested(carries: list[Array]) -> tuple[Array, list[Array]]:
        return run_jaxpr(loop.test, *loop.test_consts, *carries)[0], carries

    def step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        running, carries = state
        stepped = run_jaxpr(loop.body, *loop.body_consts, *carries)
        axes = range(running.ndim)
        kept = [
            lax.select(lax.broadcast_in_dim(running, old.shape, axes), new, old)
            for new, old in zip(stepped, carries)
        ]
        return tested(kept)

    return lax.while_loop(lambda state: state[0].any(), step, tested(loop.carry))[1]


@structure("while", accepts=harmless(*_WHILE))
def _while(eqn: JaxprEqn) -> Definition:
    loop = view_while(eqn.params, eqn.invars)
    # A `vmap` inside the member leaves a loop whose condition is an array.
    if aval_of(loop.test.jaxpr.outvars[0]).shape:
        return by_function(Kind.CALL, _while_any, eqn, eqn.params)
    return Definition(Kind.WHILE, (loop.test, loop.body))


@structure("cond", accepts=harmless("branches", "branches_platforms"))
def _cond(eqn: JaxprEqn) -> Definition:
    branches, platforms, *_ = view_cond(eqn.params, eqn.invars)
    if platforms is not None:
        on_cpu = branch_for("cpu", platforms)
        return Definition(Kind.CALL, (branches[on_cpu],), skipped=1)
    if len(branches) == 2 and error_callback(branches[1]):
        return Definition(Kind.GUARD, (branches[0],), skipped=1)
    return Definition(Kind.COND, tuple(branches))
