"""The `while` that a `vmap` inside a member leaves: its condition is an array."""

from typing import Any

from jax import lax
from jax.core import eval_jaxpr

from shardwise import _compat


def while_any(
    *operands: Any,
    cond_jaxpr: Any,
    body_jaxpr: Any,
    cond_nconsts: int,
    body_nconsts: int,
) -> list[Any]:
    """Loops while any condition holds. Finished rows of the carries are kept."""
    end = cond_nconsts + body_nconsts

    def test(carries: list[Any]) -> Any:
        arguments = (*operands[:cond_nconsts], *carries)
        return eval_jaxpr(*_compat.open_jaxpr(cond_jaxpr), *arguments)[0]

    def step(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        running, carries = state
        arguments = (*operands[cond_nconsts:end], *carries)
        stepped = eval_jaxpr(*_compat.open_jaxpr(body_jaxpr), *arguments)
        axes = range(running.ndim)
        carries = [
            lax.select(lax.broadcast_in_dim(running, old.shape, axes), new, old)
            for new, old in zip(stepped, carries)
        ]
        return test(carries), carries

    start = list(operands[end:])
    return lax.while_loop(lambda state: state[0].any(), step, (test(start), start))[1]
