"""Along which mesh axes can a value differ between shards?"""

from jax.extend.core import JaxprEqn

from shardwise._jaxpr.collectives import BROADCASTS, NAMED, REDUCTIONS, named_axes

from .flow import TagFlow, Tags, join

# Each shard makes its own call, so equal operands need not give equal results.
_IMPURE = frozenset({"io_callback", "rng_uniform"})
# Effects that leave a result a function of the operands. Most of their classes are
# private to JAX, so they go by name, and an unknown one counts as impure.
_TAME_EFFECTS = frozenset(
    {
        "AccumEffect",
        "DebugEffect",
        "ErrorEffect",
        "InternalMutableArrayEffect",
        "NamedAxisEffect",
        "OrderedDebugEffect",
        "ReadEffect",
        "WriteEffect",
    }
)


def is_impure(eqn: JaxprEqn) -> bool:
    """Whether an equation may give different results for the same operands."""
    return eqn.primitive.name in _IMPURE or any(
        type(effect).__name__ not in _TAME_EFFECTS for effect in eqn.effects
    )


class Variance(TagFlow):
    """Tags each value with the axes along which it can differ."""

    equalisers = REDUCTIONS | BROADCASTS

    def first_order(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> Tags:
        tags, name = join(ins), eqn.primitive.name
        if name not in NAMED:
            return tags | self.axes if is_impure(eqn) else tags
        axes = named_axes(eqn) & self.axes
        if name not in self.equalisers:
            return tags | axes
        if groups := eqn.params.get("axis_index_groups"):
            return tags - axes if len(groups) == 1 else tags | axes
        return tags - axes


class Typing(Variance):
    """The coarser variance that JAX's types record."""

    equalisers = REDUCTIONS
