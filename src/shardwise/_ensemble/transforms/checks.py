"""JAX's checks of an ensemble: `checkify`, and key reuse."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import checkify
from jax.extend.core import ClosedJaxpr, JaxprEqn

from shardwise._compat import ErrorKinds, checkify_by, has_failed, track_keys_through
from shardwise._jaxpr.callbacks import without_sinks
from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.tracing import retrace
from shardwise._jaxpr.types import PyTree

from ..devices.placement import without_sharded_types
from ..layout import Layout
from ..primitive import bind, ensemble_p


def _checked(
    kinds: ErrorKinds, args: Sequence[Array], *, jaxpr: ClosedJaxpr, layout: Layout
) -> tuple[checkify.Error | None, list[Array]]:
    """Each member checks itself, as it would alone. The lowest one's error stands."""
    trees: list[PyTree] = []

    def member(*args: Array) -> list[Array]:
        error, outs = checkify.checkify(lambda: run_jaxpr(jaxpr, *args), kinds)()
        leaves, tree = jax.tree.flatten(error)
        trees.append(tree)
        # The last result may have a meaning to the layout, so these come first.
        return [has_failed(error), *leaves, *outs]

    # JAX puts a sink in each `while`, to keep the test there until it is checked.
    checked = without_sinks(retrace(member, jaxpr.in_avals, layout.axis, layout.size))
    count = len(checked.out_avals) - len(jaxpr.out_avals)
    layout = layout.replace(out_mapped=(True,) * count + layout.out_mapped)
    outs = bind(checked, layout, args)
    if not layout.size or count == 1:
        return None, outs[count:]

    def first(failed: Array, *leaves: Array) -> list[Array]:
        return [x[jnp.argmax(failed)] for x in leaves]

    shared = layout.replace(out_mapped=(False,) * (count - 1))
    leaves = without_sharded_types(first, shared)(*outs[:count])
    return jax.tree.unflatten(trees[0], leaves), outs[count:]


def _user_of_keys(eqn: JaxprEqn) -> ClosedJaxpr | None:
    # A backward pass only repeats the draws of the forward one.
    return None if eqn.params["layout"].backward else eqn.params["jaxpr"]


checkify_by(ensemble_p, _checked)
track_keys_through(ensemble_p, _user_of_keys)
