"""What each collective does to the differences between shards."""

from jax.extend.core import Jaxpr, JaxprEqn

from shardwise._trace.jaxprs import equations

SUMS = frozenset({"psum", "psum_invariant"})
REDUCTIONS = SUMS | {"pmax", "pmin", "pxor", "all_gather_invariant"}
# These also give every shard the same value, but JAX types that value as varying.
BROADCASTS = frozenset({"all_gather", "pbroadcast"})
EXCHANGES = frozenset(
    {
        "all_to_all",
        "pbroadcast_dynamic",
        "pmax_scatter",
        "pmin_scatter",
        "ppermute",
        "precv",
        "psend",
        "ragged_all_to_all",
        "reduce_scatter",
    }
)
COLLECTIVES = REDUCTIONS | BROADCASTS | EXCHANGES
NAMED = COLLECTIVES | {"axis_index"}


def named_axes(eqn: JaxprEqn) -> frozenset:
    """The axes in an equation's own parameters."""
    axes = eqn.params.get("axes", eqn.params.get("axis_name", ()))
    return frozenset(axes if isinstance(axes, tuple | list) else (axes,))


def bound_axes(eqn: JaxprEqn) -> frozenset:
    """The axes that a higher-order equation binds, hiding any of the same name."""
    if eqn.primitive.name == "ensemble":
        return frozenset({eqn.params["layout"].axis})
    return eqn.params.get("newly_manual_axes", frozenset())


def is_collective(eqn: JaxprEqn, axes: frozenset) -> bool:
    """Whether an equation communicates along any of `axes`."""
    return eqn.primitive.name in COLLECTIVES and not axes.isdisjoint(named_axes(eqn))


def communicates(jaxpr: Jaxpr, axes: frozenset) -> bool:
    """Whether a jaxpr holds, at any depth, a collective over a name in `axes`."""
    return any(is_collective(eqn, axes) for eqn in equations(jaxpr))
