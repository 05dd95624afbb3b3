"""Give each `custom_vjp` rule in an untyped trace the cotangents that it expects.

Without types, each shard holds a part of a shared value's cotangent. A rule that
sums for itself, or that sees only shared values, expects and returns whole ones.
`transpose` makes the same choices for a mesh-free trace.
"""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from shardwise import _compat
from shardwise._compat import ClosedJaxpr
from shardwise._jaxpr.collectives import (
    NAMED,
    SUMS,
    communicates,
    is_collective,
    named_axes,
)
from shardwise._jaxpr.interpreter import interpret
from shardwise._jaxpr.nesting import find, like, map_children, opened
from shardwise._jaxpr.types import AnyJaxpr, Aval, is_inexact

from ..analysis.flow import NONE, Tags, join
from ..analysis.gradients import cast_axis, has_backward_rules, transposes_across_shards
from ..analysis.variance import Typing
from ..call.specs import Axes, ManualMesh, Specs, spec_axes
from .staged_rule import (
    BackwardRule,
    Cotangent,
    Pulled,
    StagedRule,
    beside_present,
    is_present,
)
from .transpose import UNCLEAR_RULE, check_cast_is_harmless

_J = TypeVar("_J", bound=AnyJaxpr)


def adapt_rules(
    jaxpr: Jaxpr, in_specs: Specs, manual: ManualMesh, had_types: bool, casts: Axes
) -> Jaxpr:
    """An untyped body with its rules adapted.

    If it `had_types`, its casts show. If not, `casts` are the axes that have any.
    """
    if not has_backward_rules(jaxpr):
        return jaxpr
    adapter = _Adapter(manual, had_types, casts)
    ins = [spec_axes(spec) & adapter.axes for spec in in_specs]
    adapter.run(jaxpr, ins)  # Finds what references hold.
    return adapter.adapted(jaxpr, ins, NONE)


class _Adapter(Typing):
    """Finds the types that JAX would have given, and wraps each rule by them."""

    def __init__(self, manual: ManualMesh, had_types: bool, casts: Axes):
        super().__init__(manual.split_axes)
        self.sizes, self.had_types, self.casts = manual.mesh.shape, had_types, casts
        # How each jaxpr was last analysed, which is at its fixed point.
        self._latest: dict[int, tuple[Axes, Sequence[Tags], Tags]] = {}

    def first_order(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> Tags:
        tags = super().first_order(eqn, ins, control)
        return tags | {axis for axis in self.axes if cast_axis(eqn) == str(axis)}

    def jaxpr(self, jaxpr: AnyJaxpr, ins: Sequence[Tags], control: Tags) -> list[Tags]:
        outs = super().jaxpr(jaxpr, ins, control)
        self._latest[id(opened(jaxpr))] = self.axes, ins, control
        return outs

    def adapted(self, jaxpr: _J, ins: Sequence[Tags], control: Tags) -> _J:
        body, eqns = opened(jaxpr), []
        if not has_backward_rules(body):
            return jaxpr

        def rule(eqn: JaxprEqn, ins: list[Tags]) -> list[Tags]:
            outs = self.equation(eqn, ins, control)
            adapt = _ADAPTERS.get(eqn.primitive.name, _Adapter._other)
            eqns.append(adapt(self, eqn, ins, outs, control))
            return outs

        interpret(body, ins, rule, lambda *_: NONE)
        return cast(_J, like(jaxpr, body.replace(eqns=eqns)))

    def _other(
        self, eqn: JaxprEqn, ins: list[Tags], outs: list[Tags], control: Tags
    ) -> JaxprEqn:
        def child(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
            if id(opened(jaxpr)) not in self._latest:
                return jaxpr
            # Rules are wrapped now and run later, so each keeps an adapter of its axes.
            inner = copy.copy(self)
            inner.axes, given, predicates = self._latest[id(opened(jaxpr))]
            return inner.adapted(jaxpr, given, predicates)

        return eqn.replace(params=map_children(eqn, child))

    def _custom_jvp(
        self, eqn: JaxprEqn, ins: list[Tags], outs: list[Tags], control: Tags
    ) -> JaxprEqn:
        primals = ins[eqn.params["num_consts"] :]

        def forward(
            trace: Callable[[], ClosedJaxpr], zeros: Sequence[bool]
        ) -> AnyJaxpr:
            tangents = [tags for tags, zero in zip(primals, zeros) if not zero]
            return self.adapted(trace(), primals + tangents, control)

        return _compat.with_forward_rule(eqn, forward)

    def _custom_vjp(
        self, eqn: JaxprEqn, ins: list[Tags], outs: list[Tags], control: Tags
    ) -> JaxprEqn:
        call = _RuleCall(self, eqn, ins, outs, control)
        eqn = _compat.with_forward_rule(eqn, call.forward)
        return _compat.with_backward_rule(eqn, call.backward)

    def size(self, axes: Axes) -> int:
        return math.prod(self.sizes[axis] for axis in axes)


_ADAPTERS = {
    "custom_jvp_call": _Adapter._custom_jvp,
    "custom_vjp_call": _Adapter._custom_vjp,
}


class _Resummed(Typing):
    """Finds the axes along which a rule sums, not averages, a shared value."""

    def __init__(self, adapter: _Adapter, rule: Jaxpr):
        super().__init__(adapter.axes)
        self.found, self._size = NONE, adapter.size
        # A `pmean` is traced as a `psum` and a division by the axis's size.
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


class _RuleCall:
    """One `custom_vjp_call`, with the axes along which its values vary."""

    def __init__(
        self,
        adapter: _Adapter,
        eqn: JaxprEqn,
        ins: list[Tags],
        outs: list[Tags],
        control: Tags,
    ):
        self.adapter, self.eqn, self.control = adapter, eqn, control
        # Not every shard reaches a sum inside a per-shard branch.
        self.operands = [tags | control for tags in ins]
        self.ins = self.operands[eqn.params["num_consts"] :]
        self.outs = [tags | control for tags in outs]
        self._returned: list[Tags] = []

    def forward(self, trace: Callable[[], ClosedJaxpr], _: Sequence[bool]) -> AnyJaxpr:
        rule = trace()
        self._returned = self.adapter.jaxpr(rule, self.ins, self.control)
        return self.adapter.adapted(rule, self.ins, self.control)

    def backward(self, rule: BackwardRule, values: Sequence[Cotangent]) -> Pulled:
        adapter, control = self.adapter, self.control
        avals = [jax.typeof(x) if is_present(x) else cast(Aval, x.aval) for x in values]
        staged = StagedRule.trace(self.eqn, rule, values, avals)
        saved = _compat.residuals_of(self.eqn, self.operands, self._returned)
        given = beside_present([tags | control for tags in saved] + self.outs, values)
        residuals, seeds = values[: len(saved)], values[len(saved) :]
        whole = self._whole_axes(staged, seeds, given)
        seeded = beside_present(self.outs, seeds)
        if any(adapter.casts - tags for tags in seeded):
            check_cast_is_harmless(staged.jaxpr.jaxpr, len(seeded))

        def summed(seed: Cotangent, tags: Tags) -> Cotangent:
            axes = tuple(axis for axis in adapter.sizes if axis in whole - tags)
            is_float = is_present(seed) and is_inexact(jax.typeof(seed))
            return lax.psum(seed, axes) if axes and is_float else seed

        values = [*residuals, *map(summed, seeds, self.outs)]
        given = [tags | (adapter.axes - whole) for tags in given]
        jaxpr = adapter.adapted(staged.jaxpr, given, control)
        results, logs = staged.apply(jaxpr, values)

        # A whole cotangent goes back into parts, since they are summed at the end.
        found = iter(adapter.jaxpr(staged.jaxpr, given, control))
        for index, (tags, result) in enumerate(zip(self.ins, results)):
            if is_present(result):
                count = adapter.size(whole - tags - next(found))
                results[index] = result / count if count > 1 else result
        return results, logs

    def _whole_axes(
        self, staged: StagedRule, seeds: Sequence[Cotangent], given: list[Tags]
    ) -> Axes:
        """The axes along which the rule expects a shared value's whole cotangent."""
        adapter, rule = self.adapter, staged.jaxpr.jaxpr
        axes = adapter.axes
        named = join(named_axes(eqn) for eqn in find(rule, NAMED))
        reach = join([*self.operands, *self.outs, named]) & axes
        targets = list(itertools.compress(self.ins, [z is None for z in staged.zeros]))
        seeded = [
            tags
            for tags, seed in zip(self.outs, seeds)
            if is_present(seed) and is_inexact(jax.typeof(seed))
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
