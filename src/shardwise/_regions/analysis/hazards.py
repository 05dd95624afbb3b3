"""Work that must not be done for a member that does not reach it.

That is a callback, an `error_if` or a loop. Anything else may run for every row and be
thrown away, as it is under vmap.
"""

from jax.extend.core import Jaxpr, JaxprEqn

from shardwise._jaxpr.nesting import (
    cached_per_jaxpr,
    children,
    has_effects,
    primitives_in,
    variables,
)

from .callbacks import callbacks_for_all, is_callback
from .guards import gives_nan, is_guard
from .pools import DECLARATION, POOLS, decided_by, is_pooled_loop

_CHOOSING = ("cond", "while")  # Only some members may get inside these.


def may_hang(eqn: JaxprEqn) -> bool:
    """Whether `eqn` holds a loop, which need not end on values it was not meant for."""
    return "while" in primitives_in(eqn)


def skips_a_loop(eqn: JaxprEqn) -> bool:
    """Whether `eqn` holds a loop that only some members may reach."""
    loops = [
        inner for jaxpr in children(eqn) for inner in jaxpr.eqns if may_hang(inner)
    ]
    if eqn.primitive.name in _CHOOSING and not is_pooled_loop(eqn):
        return bool(loops)
    return any(map(skips_a_loop, loops))


@cached_per_jaxpr
def _notices_false_steps(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` may call the host, fail or hang for a finished member."""
    for_all = set(map(id, callbacks_for_all(jaxpr)))
    return any(
        is_guard(eqn)
        or (is_callback(eqn) and id(eqn) not in for_all)
        or (eqn.primitive.name == "while" and not is_pooled_loop(eqn))
        or any(map(_notices_false_steps, children(eqn)))
        for eqn in jaxpr.eqns
    )


@cached_per_jaxpr
def may_keep_step(jaxpr: Jaxpr) -> bool:
    """Whether finished members can go along unnoticed in all of Equinox's loops."""
    # The "bounded" kind has no `while`: it is a scan of branches on such a predicate.
    declared = decided_by(jaxpr, POOLS) & decided_by(jaxpr, {DECLARATION})
    for eqn in jaxpr.eqns:
        index = variables(eqn.invars[:1]) if eqn.primitive.name == "cond" else ()
        pooled = is_pooled_loop(eqn) or declared.intersection(index)
        if pooled and any(map(_notices_false_steps, children(eqn))):
            return False
        if not all(map(may_keep_step, children(eqn))):
            return False
    return True


@cached_per_jaxpr
def disturbed_by_vmap(jaxpr: Jaxpr, everyone: bool = True) -> bool:
    """Whether plain vmap could give a member an effect or an error that is not its own.

    `everyone` says that all members reach `jaxpr`.
    """
    for_all = set(map(id, callbacks_for_all(jaxpr)))

    def disturbed(eqn: JaxprEqn) -> bool:
        if is_guard(eqn) or is_callback(eqn):
            matters = is_guard(eqn) or has_effects(eqn)
            return matters and not everyone and id(eqn) not in for_all
        inside = everyone and eqn.primitive.name not in _CHOOSING
        return gives_nan(eqn) or any(
            disturbed_by_vmap(j, inside) for j in children(eqn)
        )

    return any(map(disturbed, jaxpr.eqns))
