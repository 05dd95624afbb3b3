"""JAX's checks of an ensemble: `checkify`, through plain vmap, and key reuse."""

from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from shardwise._compat import checkify_through, track_keys_through

from ..devices.placement import without_sharded_types
from ..layout import Layout
from ..primitive import ensemble_p


def _plain(*args: Any, jaxpr: ClosedJaxpr, layout: Layout) -> ClosedJaxpr:
    return jax.make_jaxpr(without_sharded_types(layout.job(jaxpr).as_vmap(), layout))(
        *args
    )


def _user_of_keys(eqn: JaxprEqn) -> ClosedJaxpr | None:
    # A backward pass only repeats the draws of the forward one.
    return None if eqn.params["layout"].backward else eqn.params["jaxpr"]


checkify_through(ensemble_p, _plain)
track_keys_through(ensemble_p, _user_of_keys)
