"""JAX's checks of an ensemble: `checkify`, through plain vmap, and key reuse."""

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from shardwise._compat import checkify_through, track_keys_through

from ..devices.placement import without_sharded_types
from ..layout import Layout
from ..primitive import ensemble_p
from ..strays import refuse_stray_callbacks


def _plain(*args: jax.Array, jaxpr: ClosedJaxpr, layout: Layout) -> ClosedJaxpr:
    refuse_stray_callbacks(jaxpr, layout.mapped, layout.axis, "`checkify` checks it")
    plain = without_sharded_types(layout.job(jaxpr).as_vmap(), layout)
    return jax.make_jaxpr(plain)(*args)


def _user_of_keys(eqn: JaxprEqn) -> ClosedJaxpr | None:
    # A backward pass only repeats the draws of the forward one.
    return None if eqn.params["layout"].backward else eqn.params["jaxpr"]


checkify_through(ensemble_p, _plain)
track_keys_through(ensemble_p, _user_of_keys)
