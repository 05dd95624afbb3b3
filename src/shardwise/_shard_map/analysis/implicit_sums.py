"""Find the gradients that JAX's types sum over shards although nobody asked.

Where a shared value meets a varying one JAX casts it, and a cast transposes to a
`psum`. That sum is right if the cotangent has come through a `psum` of the user's,
as it is then one shard's part of one loss. Otherwise it adds up different losses.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var

from shardwise import _compat
from shardwise._jaxpr.collectives import (
    BROADCASTS,
    EXCHANGES,
    SUMS,
    is_collective,
    named_axes,
)
from shardwise._jaxpr.masks import mask_of
from shardwise._jaxpr.nesting import children, find, variables
from shardwise._jaxpr.sources import user_line
from shardwise._jaxpr.types import is_inexact, varying_axes

from ..call.specs import Axes
from .flow import TagFlow, Tags, join
from .gradients import (
    backward_pass_of,
    cast_axis,
    site_of,
    transposed,
    transposes_across_shards,
)

# After these a value is still the user's argument, and not one made from it.
_VIEWS = frozenset(
    {"convert_element_type", "copy", "reshape", "slice", "squeeze", "transpose"}
)


class _Mark(NamedTuple):
    kind: str
    # The backward pass, or the enclosing equation, that it speaks of.
    number: int | None = None
    where: str | None = None


# A replicated argument or closure and, in a forward pass, anything else.
_INPUT, _OTHER = _Mark("input"), _Mark("other")
# In `control`: a forward pass, a backward pass inside one, and the transpose of that.
_FORWARD, _DIFFERENTIATED, _TWICE = map(_Mark, ("forward", "differentiated", "twice"))
# No forward pass has touched it, so in a backward pass it is a cotangent given.
_SEED = _Mark("seed")


class _Sums(TagFlow):
    """Follows cotangents along one axis, with these kinds of tag:

    - "part": has come through a transposed `psum`.
    - "summed": has been summed over different losses.
    - "crossed": holds cotangents of other shards' losses, or of a shared one too.
    - "stray": summed, of a gradient that may not stay on its shard.

    Which sums lack a "part" is known only at the fixed point, so it is run twice.
    """

    def __init__(
        self, axis: Hashable, written: set[Hashable], first: "_Sums | None" = None
    ):
        super().__init__(frozenset({axis}))
        self.axis, self.written, self.first = axis, written, first
        self.of_parts: set[Hashable] = set()
        # For each site, whether each cast there is of a replicated input alone.
        self.casts: dict[Hashable, dict[tuple[Hashable, Tags], bool]] = {}
        self.is_used = False
        # The operands of each forward pass.
        self._touched: dict[int, set[Var]] = {}
        # The sites of sums that a gradient of the gradient transposes in its turn.
        self._differentiated: set[Hashable] = set()

    def equation(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> list[Tags]:
        for name, number in _compat.transforms_of(eqn):
            if name == "jvp":
                control |= {_FORWARD, _Mark("jvp", number)}
                touched = self._touched.setdefault(number, set())
                if backward_pass_of(eqn) is None:
                    touched.update(variables(eqn.invars))
                is_residual = mask_of(eqn.invars, touched)
                ins = [t - {_SEED} if flag else t for t, flag in zip(ins, is_residual)]
            elif name == "transpose" and _pass(control) is None:
                control |= {_Mark("backward", number)}
                control |= {_DIFFERENTIATED} if _FORWARD in control else set()
            elif name == "transpose" and number != _pass(control):
                control |= {_TWICE}
        if children(eqn):  # One jitted loss may serve gradients of both kinds.
            control |= {_Mark("call", id(eqn))}
        return super().equation(eqn, ins, control)

    def first_order(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> Tags:
        tags, name = super().first_order(eqn, ins, control), eqn.primitive.name
        number = _pass(control)
        key = id(eqn), _of_kind(control, "call")
        self.is_used |= any(tag.number != number for tag in _of_kind(tags, "summed"))
        names_axis = self.axis in named_axes(eqn) & self.axes
        if number is None and _FORWARD not in control:
            tags |= {_SEED}
        if number is not None:
            tags -= {_INPUT, _OTHER}
            if name == "add_any" or names_axis:
                return self._backward(eqn, key, ins, tags, control)
        elif is_collective(eqn, self.axes):
            return tags - _of_kind(tags, "stray") - {_INPUT, _OTHER}
        elif _FORWARD in control:
            if any(
                is_inexact(a.aval) and _INPUT not in t for a, t in zip(eqn.invars, ins)
            ):
                tags |= {_OTHER}
            if name == "pvary" and names_axis and is_inexact(eqn.invars[0].aval):
                casts = self.casts.setdefault(site_of(eqn), {})
                cast = key, _of_kind(control, "jvp")
                casts[cast] = casts.get(cast) or _OTHER not in tags
        elif name not in _VIEWS:
            return tags - {_INPUT, _OTHER}
        return tags

    def _backward(
        self, eqn: JaxprEqn, key: Hashable, ins: list[Tags], tags: Tags, control: Tags
    ) -> Tags:
        name, number = eqn.primitive.name, _pass(control)
        part, crossed = _Mark("part", number), _Mark("crossed", number)
        is_written = name != "add_any" and site_of(eqn) in self.written
        if name in SUMS and _DIFFERENTIATED in control:
            self._differentiated.add(site_of(eqn))
        was_sum = _TWICE in control and site_of(eqn) in self._differentiated
        if name == "pvary" and (is_written or was_sum):
            sums = {t for t in _of_kind(tags, "summed", "stray") if t.number == number}
            return tags - sums | ({part, crossed} if sums else {part})
        if name == "add_any":
            is_shared = self.axis not in varying_axes(eqn.outvars[0].aval)
            is_part = is_shared or all(part in own or _SEED not in own for own in ins)
        else:
            is_part = part in tags
        if is_part:
            self.of_parts.add(key)
        if self.first is None:
            return tags
        is_own = key not in self.first.of_parts
        if name in EXCHANGES | BROADCASTS or (name == "add_any" and part in tags):
            return tags | {crossed} if is_own else tags
        # One expression may hold both a cast and a sum, as `psum` of a shared value or
        # a loop over layers does. It may serve several gradients, too.
        casts = self.first.casts.get(site_of(eqn), {})
        is_asked_for = is_written and not casts
        if name not in SUMS or is_asked_for or not (is_own or crossed in tags):
            return tags
        of_input = [flag for (_, jvps), flag in casts.items() if jvps & control]
        if crossed in tags or (of_input and all(of_input)):
            tags |= {_Mark("stray", number, user_line(eqn))}
        return tags | {_Mark("summed", number)}


def _of_kind(tags: Tags, *kinds: str) -> frozenset[_Mark]:
    return frozenset(t for t in tags if isinstance(t, _Mark) and t.kind in kinds)


def _pass(control: Tags) -> int | None:
    return next((tag.number for tag in _of_kind(control, "backward")), None)


def has_implicit_sums(
    typed: Jaxpr, axes: Axes, untyped: Jaxpr | None = None, inputs: Sequence[Var] = ()
) -> bool:
    """Whether JAX's trace of a function sums a gradient over different losses.

    Raises if that is the gradient of a replicated one among `inputs`, and stays on its
    shard: a reader who knows JAX would expect the sum there. `untyped` is a trace of
    the same function without JAX's types.
    """
    if not transposes_across_shards(typed, axes):
        return False
    # A trace without types has no collectives but those that the user wrote.
    backward = set(map(id, transposed(typed)))
    own = [eqn for eqn in find(typed, SUMS) if id(eqn) not in backward]
    for eqn in transposed(untyped) if untyped else ():
        own += [eqn] if eqn.primitive.name in SUMS or cast_axis(eqn) else []
    written = set(map(site_of, own)) - {None}

    found = False
    for axis in sorted(axes, key=str):
        shared = {var for var in inputs if axis not in varying_axes(var.aval)}
        ins = [
            frozenset({_SEED, _INPUT} if var in shared else {_SEED})
            for var in typed.invars
        ]
        first = _Sums(axis, written)
        first.run(typed, ins)
        second = _Sums(axis, written, first)
        outs = join(second.run(typed, ins))
        for stray in _of_kind(outs, "stray"):
            raise ValueError(_ambiguous(axis, stray.where))
        found |= second.is_used or bool(_of_kind(outs, "summed"))
    return found


def _ambiguous(axis: Hashable, where: str | None) -> str:
    return (
        "A gradient inside shard_map is with respect to a value that is replicated "
        f"along {axis!r}, and is returned without being combined. jax.shard_map would "
        "sum it over the shards, where forward mode gives each shard its own. The "
        f"value meets a varying one at {where or 'an unknown line'}.\nFor each shard's "
        f"own gradient, first cast the value: lax.pcast(x, {axis!r}, to='varying'). "
        f"For the sum, apply lax.psum(gradient, {axis!r})."
    )
