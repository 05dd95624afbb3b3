"""Settle each `lax.platform_dependent` before the program is lowered."""

import functools

from jax.extend.core import ClosedJaxpr, JaxprEqn

from shardwise._compat import weakref_lru_cache

from .editing import map_equations

_ANYWHERE = (None,)


def _settled(platform: str, eqn: JaxprEqn) -> JaxprEqn:
    is_index = eqn.primitive.name == "platform_index"
    choices = eqn.params.get("platforms" if is_index else "branches_platforms") or ()
    for case, names in enumerate(choices):
        if names is None or platform in names:
            if is_index:
                return eqn.replace(params=eqn.params | {"platforms": _ANYWHERE})
            branches = (eqn.params["branches"][case],)
            kept = {"branches": branches, "branches_platforms": _ANYWHERE}
            return eqn.replace(params=eqn.params | kept)
    return eqn


@weakref_lru_cache
def _changed(closed: ClosedJaxpr, platform: str) -> ClosedJaxpr | None:
    # An entry that held its own key would never be dropped.
    settled = map_equations(closed, functools.partial(_settled, platform))
    return None if settled is closed else settled


def settled_for(closed: ClosedJaxpr, platform: str) -> ClosedJaxpr:
    """`closed`, in which each choice by platform has only the branch of `platform`."""
    return _changed(closed, platform) or closed
