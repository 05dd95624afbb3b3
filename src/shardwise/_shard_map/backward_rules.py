"""Give each `custom_vjp` rule in an untyped trace the cotangents that it expects.

Without types, each shard holds a part of a shared value's cotangent. A rule that
sums for itself, or that sees only shared values, expects and returns whole ones.
`transpose` makes the same choices for a mesh-free trace.
"""

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxpr_as_fun
from jax.interpreters.ad import Zero

from shardwise import _compat
from shardwise._compat import ClosedJaxpr
from shardwise._jaxpr.collectives import (
    NAMED,
    SUMS,
    communicates,
    is_collective,
    named_axes,
)
from shardwise._jaxpr.nesting import find, like, map_children, opened, primitives

from .flow import NONE, Tags, join
from .gradients import cast_axis, is_float, transposes_across_shards
from .specs import Layout, spec_axes
from .transpose import UNCLEAR_RULE, check_cast_is_harmless
from .variance import Typing


def adapt_rules(
    jaxpr: Jaxpr, in_specs: Sequence, layout: Layout, had_types: bool, casts: Tags
) -> Jaxpr:
    """An untyped body with its rules adapted. If it `had_types`, its casts show."""
    if not _has_rules(jaxpr):
        return jaxpr
    adapter = _Adapter(layout, had_types, casts)
    ins = [spec_axes(spec) & adapter.axes for spec in in_specs]
    adapter.run(jaxpr, ins)  # Finds what references hold.
    return adapter.adapted(jaxpr, ins, NONE)


def _has_rules(jaxpr: Any) -> bool:
    return "custom_vjp_call" in primitives(opened(jaxpr))


def _is_present(value: Any) -> bool:
    return not isinstance(value, Zero | SymbolicZero)


def _beside_present(items: Sequence, values: Sequence) -> list:
    return [x for x, value in zip(items, values, strict=True) if _is_present(value)]


@dataclasses.dataclass(frozen=True)
class StagedRule:
    """A backward rule as a jaxpr of those values that are not symbolic zeros."""

    jaxpr: ClosedJaxpr
    # For each argument of the function, its symbolic zero or None.
    zeros: list
    logs: Any

    @classmethod
    def trace(
        cls, eqn: JaxprEqn, rule: Callable, values: Sequence, avals: Sequence
    ) -> "StagedRule":
        found = []

        def flat(*arrays):
            rest = iter(arrays)
            results, logs = rule(
                *(
                    next(rest) if _is_present(value) else type(value)(aval)
                    for value, aval in zip(values, avals)
                )
            )
            leaves, tree = jax.tree.flatten(logs)
            found.extend([[None if _is_present(x) else x for x in results], tree])
            return [*filter(_is_present, results), *leaves]

        origin = opened(eqn.params["call_jaxpr"]).debug_info
        return cls(_compat.stage(flat, _beside_present(avals, values), origin), *found)

    def apply(self, jaxpr: ClosedJaxpr, values: Sequence) -> tuple[list, Any]:
        """What the rule returns, computed by a rewritten form of its jaxpr."""
        rest = iter(jaxpr_as_fun(jaxpr)(*filter(_is_present, values)))
        results = [next(rest) if zero is None else zero for zero in self.zeros]
        return results, self.logs.unflatten(rest)


class _Adapter(Typing):
    """Finds the types that JAX would have given, and wraps each rule by them."""

    def __init__(self, layout: Layout, had_types: bool, casts: Tags):
        super().__init__(layout.split_axes)
        self.sizes, self.had_types = layout.mesh.shape, had_types
        self.casts = casts
        # How each jaxpr was last analysed, which is at its fixed point.
        self._latest: dict[int, tuple] = {}

    def first_order(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> Tags:
        tags = super().first_order(eqn, ins, control)
        return tags | {axis for axis in self.axes if cast_axis(eqn) == str(axis)}

    def jaxpr(self, jaxpr: Any, ins: Sequence[Tags], control: Tags) -> list[Tags]:
        outs = super().jaxpr(jaxpr, ins, control)
        self._latest[id(opened(jaxpr))] = self.axes, ins, control
        return outs

    def adapted(self, jaxpr: Any, ins: Sequence[Tags], control: Tags) -> Any:
        if not _has_rules(jaxpr):
            return jaxpr
        body, eqns = opened(jaxpr), []
        tags = dict.fromkeys(body.constvars, NONE) | dict(zip(body.invars, ins))
        for eqn in body.eqns:
            own = [NONE if isinstance(a, Literal) else tags[a] for a in eqn.invars]
            outs = self.equation(eqn, own, control)
            tags.update(zip(eqn.outvars, outs))
            if eqn.primitive.name == "custom_vjp_call":
                eqn = _Call(self, eqn, own, outs, control).adapted()
            elif eqn.primitive.name == "custom_jvp_call":
                eqn = self._custom_jvp(eqn, own, control)
            else:
                eqn = eqn.replace(params=map_children(eqn, self._child))
            eqns.append(eqn)
        return like(jaxpr, body.replace(eqns=eqns))

    def _child(self, jaxpr: Any) -> Any:
        if id(opened(jaxpr)) not in self._latest:
            return jaxpr
        inner = copy.copy(self)
        inner.axes, ins, control = self._latest[id(opened(jaxpr))]
        return inner.adapted(jaxpr, ins, control)

    def _custom_jvp(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> JaxprEqn:
        primals = ins[eqn.params["num_consts"] :]

        def forward(trace: Callable, zeros: Sequence) -> ClosedJaxpr:
            tangents = [tags for tags, zero in zip(primals, zeros) if not zero]
            return self.adapted(trace(), primals + tangents, control)

        return _compat.with_forward_rule(eqn, forward)

    def size(self, axes: frozenset) -> int:
        return math.prod(self.sizes[axis] for axis in axes)


class _Resummed(Typing):
    """Finds the axes along which a rule sums, not averages, a shared value."""

    def __init__(self, adapter: _Adapter, rule: Jaxpr):
        super().__init__(adapter.axes)
        self.found, self._size = NONE, adapter.size
        self._divisors = {
            id(eqn.invars[0]): eqn.invars[1].val
            for eqn in find(rule, {"div"})
            if isinstance(eqn.invars[1], Literal)
        }

    def first_order(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> Tags:
        if eqn.primitive.name in SUMS and is_collective(eqn, self.axes):
            axes = named_axes(eqn) & self.axes
            if self._divisors.get(id(eqn.outvars[0])) != self._size(axes):
                self.found |= axes - join(ins)
        return super().first_order(eqn, ins, control)


class _Call:
    """One `custom_vjp_call`, with the axes along which its values vary."""

    def __init__(
        self, adapter: _Adapter, eqn: JaxprEqn, ins: list, outs: list, control: Tags
    ):
        self.adapter, self.eqn, self.control = adapter, eqn, control
        # Not every shard reaches a sum inside a per-shard branch.
        self.operands = [tags | control for tags in ins]
        self.ins = self.operands[eqn.params["num_consts"] :]
        self.outs = [tags | control for tags in outs]
        self._returned: list[Tags] = []

    def adapted(self) -> JaxprEqn:
        eqn = _compat.with_forward_rule(self.eqn, self._forward)
        return _compat.with_backward_rule(eqn, self._backward)

    def _forward(self, trace: Callable, _: Sequence) -> ClosedJaxpr:
        rule = trace()
        self._returned = self.adapter.jaxpr(rule, self.ins, self.control)
        return self.adapter.adapted(rule, self.ins, self.control)

    def _backward(self, rule: Callable, values: Sequence) -> tuple[list, Any]:
        adapter, control = self.adapter, self.control
        avals = [jax.typeof(x) if _is_present(x) else x.aval for x in values]
        staged = StagedRule.trace(self.eqn, rule, values, avals)
        saved = _compat.residuals_of(self.eqn, self.operands, self._returned)
        given = _beside_present([tags | control for tags in saved] + self.outs, values)
        whole = self._whole_axes(staged, values[len(saved) :], given)

        seeded = _beside_present(self.outs, values[len(saved) :])
        if any(adapter.casts - tags for tags in seeded):
            check_cast_is_harmless(staged.jaxpr.jaxpr, len(seeded))
        values = list(values)
        for index, tags in enumerate(self.outs, len(saved)):
            axes = tuple(axis for axis in adapter.sizes if axis in whole - tags)
            if axes and _is_present(values[index]) and is_float(avals[index]):
                values[index] = lax.psum(values[index], axes)
        given = [tags | (adapter.axes - whole) for tags in given]
        jaxpr = adapter.adapted(staged.jaxpr, given, control)
        results, logs = staged.apply(jaxpr, values)

        found = iter(adapter.jaxpr(staged.jaxpr, given, control))
        for index, (tags, result) in enumerate(zip(self.ins, results)):
            if _is_present(result):
                count = adapter.size(whole - tags - next(found))
                results[index] = result / count if count > 1 else result
        return results, logs

    def _whole_axes(self, staged: StagedRule, seeds: Sequence, given: list) -> Tags:
        """The axes along which the rule expects a shared value's whole cotangent."""
        adapter, rule = self.adapter, staged.jaxpr.jaxpr
        axes = adapter.axes
        named = join([named_axes(eqn) for eqn in find(rule, NAMED)])
        reach = join([*self.operands, *self.outs, named]) & axes
        targets = list(itertools.compress(self.ins, [z is None for z in staged.zeros]))
        seeded = [
            tags
            for tags, seed in zip(self.outs, seeds)
            if _is_present(seed) and is_float(jax.typeof(seed))
        ]
        spans = communicates(opened(self.eqn.params["call_jaxpr"]), axes)
        if (
            all(tags >= reach for tags in targets + seeded)
            or not (spans or communicates(rule, axes))
            # The rule calls `jax.vjp`, which transposed collectives into parts.
            or (not adapter.had_types and transposes_across_shards(rule, axes))
        ):
            return axes - reach
        # Without types a cast leaves no trace, so any value may have been cast.
        if spans or not adapter.had_types:
            resummed = _Resummed(adapter, rule)
            resummed.run(rule, given)
            if resummed.found == reach and all(tags >= reach for tags in targets):
                return axes - reach  # The rule puts the parts together itself.
            if resummed.found:
                raise ValueError(UNCLEAR_RULE)
        return axes
