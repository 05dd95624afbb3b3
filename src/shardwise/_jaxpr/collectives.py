"""What each collective does to the differences between shards."""

from jax.extend.core import Jaxpr, JaxprEqn

from .nesting import find

SUMS = frozenset({"psum", "psum_invariant", "psum_invariant_start"})
REDUCTIONS = SUMS | {
    *("pmax", "pmin", "pxor", "unreduced_pmax", "unreduced_pmin", "unreduced_psum"),
    *("all_gather_invariant", "all_gather_reduced", "all_gather_reduced_start"),
}
# These also give every shard the same value, but JAX types that value as varying.
BROADCASTS = frozenset({"all_gather", "all_gather_start", "pbroadcast"})
EXCHANGES = frozenset(
    {
        *("all_to_all", "all_to_all_start", "ragged_all_to_all"),
        *("ppermute", "ppermute_start", "psend", "precv", "pbroadcast_dynamic"),
        *("reduce_scatter", "reduce_scatter_start", "unreduced_reduce_scatter"),
        *("pmax_scatter", "pmin_scatter"),
    }
)
COLLECTIVES = REDUCTIONS | BROADCASTS | EXCHANGES
ASYNCHRONOUS = frozenset(name for name in COLLECTIVES if name.endswith("_start"))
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
    return any(is_collective(eqn, axes) for eqn in find(jaxpr, COLLECTIVES))
