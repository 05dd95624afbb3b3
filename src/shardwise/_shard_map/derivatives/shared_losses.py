"""Finish the gradients that pass through a collective, in a trace without types.

There a backward pass gives the gradient of the sum of all shards' losses, with
respect to this shard's copy of the input. What is left to do depends on both:

| Loss | Input | Gradient |
| --- | --- | --- |
| replicated | replicated | The mean over shards |
| replicated | varying | Divided by the number of shards |
| varying | varying | As it is, which is JAX's |
| varying | replicated | Right only once the user has summed it |

A trace does not say which values were the loss and the input. The loss is judged by
the paths that its cotangent takes, and the input by its shape. A row applies only if
every value that could be either fits it, and anything else is refused.
"""

import enum
import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, new_jaxpr_eqn
from jax.lax import div_p, psum_p

from shardwise import _compat
from shardwise._jaxpr.collectives import SUMS, is_collective
from shardwise._jaxpr.control import CALLS, CONTROL_FLOW, Rules
from shardwise._jaxpr.interpreter import interpret
from shardwise._jaxpr.nesting import (
    children,
    like,
    map_children,
    opened,
    variables,
    walk,
)
from shardwise._jaxpr.sources import source_line
from shardwise._jaxpr.types import AnyJaxpr, Atom, AxisName, aval_of, is_inexact

from ..analysis.flow import NONE, Tags, join
from ..analysis.gradients import (
    backward_pass_of,
    site_of,
    transposed,
    transposes_across_shards,
)
from ..analysis.linearity import PRODUCTS, bends
from ..analysis.variance import Typing
from ..call.specs import Axes


class _Path(enum.Enum):
    """What a value has been through."""

    # A cotangent that has met no collective since it was seeded.
    DIRECT = enum.auto()
    # One that has come through a `psum` while it was the same on every shard.
    SHARED = enum.auto()
    # One that differed between shards when it came to a collective.
    CROSSED = enum.auto()
    # One that holds the derivative of something that is a shard's own.
    OWN = enum.auto()
    # One that a nonlinear rule was given, where JAX may scale or sum it first.
    BENT = enum.auto()
    # A gradient of the table's last row.
    UNSUMMED = enum.auto()
    # The result of a collective that is being differentiated, or what comes of it.
    COMBINED = enum.auto()
    # In `control`: a backward pass, and a body that is transformed or may be later.
    BACKWARD = enum.auto()
    SEALED = enum.auto()


DIRECT, SHARED, CROSSED, OWN, BENT, UNSUMMED, COMBINED, BACKWARD, SEALED = _Path
_HISTORY = frozenset({DIRECT, SHARED, CROSSED, OWN, BENT})
_PLAIN_CALLS = CONTROL_FLOW | {name for name in CALLS if CALLS[name] is Rules.NONE}
# Every float operand of these is a cotangent if one is.
_MERGES = frozenset({"add", "add_any", "concatenate", "stack", "sub"})
_COMMUTE_WITH_SUMS = _MERGES | {
    *("broadcast_in_dim", "convert_element_type", "neg", "reduce_sum"),
    *("reshape", "slice", "squeeze", "transpose"),
}


def finish_gradients(
    jaxpr: Jaxpr, ins: Sequence[Tags], sizes: Mapping[AxisName, int], casts: Axes
) -> Jaxpr:
    """`jaxpr` with the table applied along each axis of `sizes`.

    Along `casts`, a value that looks replicated may have been cast to varying.
    """
    for axis, size in sizes.items():
        if transposes_across_shards(jaxpr, frozenset({axis})):
            finisher = _Finisher(jaxpr, axis, size, axis in casts)
            if UNSUMMED in join(finisher.run(jaxpr, [t & {axis} for t in ins])):
                raise finisher.refusal()
            jaxpr = finisher.finished[id(jaxpr)]
    return jaxpr


class _Finisher(Typing):
    """Rewrites each body as it is analysed, the last time at its fixed point."""

    def __init__(self, root: Jaxpr, axis: AxisName, size: int, has_casts: bool):
        super().__init__(frozenset({axis}))
        self.root, self.axis, self.size, self.has_casts = root, axis, size, has_casts
        self.finished: dict[int, Jaxpr] = {}

    def first_order(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> Tags:
        name, crosses = eqn.primitive.name, is_collective(eqn, self.axes)
        if name in PRODUCTS and SHARED in join(ins):  # The other factor is a residual.
            ins = [tags if SHARED in tags else tags - _HISTORY for tags in ins]
        tags = super().first_order(eqn, ins, control)
        is_sum = crosses and name in SUMS and self.axis not in tags
        if UNSUMMED in tags:
            is_scattered = name == "reduce_scatter" and crosses
            if is_sum or (is_scattered and not eqn.params["axis_index_groups"]):
                tags -= {UNSUMMED}
            elif not self._commutes_with_sums(name, ins):
                raise self.refusal()
        if BACKWARD not in control:
            return tags | {COMBINED} if crosses and SEALED in control else tags
        if is_sum and (SHARED in tags or self.axis not in join(ins)):
            # Until here a cotangent was whole, as JAX's is, so no rule has bent it.
            return tags - ({DIRECT} if SHARED in tags else {DIRECT, BENT}) | {SHARED}
        if crosses and (DIRECT in tags or SHARED not in tags):
            return tags | {CROSSED}
        # Every float literal is taken for a seed, but none of them is bent.
        is_live = [bool(own & {SHARED, DIRECT}) for own in ins]
        if bends(
            eqn, [type(a) is Var and live for a, live in zip(eqn.invars, is_live)]
        ):
            tags |= {BENT}
        meets_own = any(self.axis in own and SHARED not in own for own in ins)
        is_cotangent = DIRECT in tags or (SHARED in tags and name in _MERGES)
        return tags | {OWN} if meets_own and is_cotangent else tags

    def _commutes_with_sums(self, name: str, ins: list[Tags]) -> bool:
        if name in ("mul", "div"):
            factors = ins[1:] if name == "div" else ins
            return any(self.axis not in tags for tags in factors)
        return name in _COMMUTE_WITH_SUMS

    def jaxpr(self, jaxpr: AnyJaxpr, ins: Sequence[Tags], control: Tags) -> list[Tags]:
        body = opened(jaxpr)
        if BACKWARD in control or not transposes_across_shards(body, self.axes):
            outs = super().jaxpr(body, ins, control)
        else:
            outs = self._rewrite(body, ins, control)
        if self.axis not in control:
            return outs
        # Each shard decides for itself whether this body runs.
        if UNSUMMED in join(outs):
            raise self.refusal()
        return [tags | {OWN} if DIRECT in tags else tags for tags in outs]

    def _rewrite(self, body: Jaxpr, ins: Sequence[Tags], control: Tags) -> list[Tags]:
        runs = itertools.groupby(body.eqns, backward_pass_of)
        passes = [_BackwardPass(body, list(run)) for number, run in runs if number]
        pass_of = {id(eqn): backward for backward in passes for eqn in backward.eqns}
        facts: dict[Var, Tags] = {}
        eqns: list[JaxprEqn] = []

        def finished(child: AnyJaxpr) -> AnyJaxpr:
            new = self.finished.get(id(opened(child)))
            return child if new is None else like(child, new)

        def rule(eqn: JaxprEqn, ins: list[Tags]) -> list[Tags]:
            if backward := pass_of.get(id(eqn)):
                seeded = zip(ins, map(backward.may_be_seed, eqn.invars))
                ins = [tags | {DIRECT} if is_seed else tags for tags, is_seed in seeded]
                outs = self.equation(eqn, ins, control | {BACKWARD, SEALED})
                facts.update(zip(eqn.outvars, outs))
                if eqn is backward.eqns[-1]:
                    eqns.extend(self._finish(backward, facts, control))
                return [facts[var] for var in eqn.outvars]
            is_special = children(eqn) and eqn.primitive.name not in _PLAIN_CALLS
            is_open = not (is_special or _compat.transforms_of(eqn))
            outs = self.equation(eqn, ins, control if is_open else control | {SEALED})
            params = map_children(eqn, finished) if is_open else eqn.params
            eqns.append(eqn.replace(params=params))
            return outs

        outs = interpret(body, ins, rule, lambda *_: NONE, facts)
        self.finished[id(body)] = body.replace(eqns=eqns)
        return outs

    def _finish(
        self, backward: "_BackwardPass", facts: dict[Var, Tags], control: Tags
    ) -> list[JaxprEqn]:
        """A backward pass's equations, followed by what its gradients still need."""
        is_known = SEALED not in control and backward.is_plain
        renamed: dict[Var, Var] = {}
        added: list[JaxprEqn] = []
        for gradient in backward.results:
            history = facts[gradient] & _HISTORY
            facts[gradient] -= history | {COMBINED}
            if not history & {SHARED, CROSSED}:
                continue
            inputs = backward.inputs_like(gradient) if is_known else []
            varies = {isinstance(a, Var) and self.axis in facts[a] for a in inputs}
            is_shared = varies == {False}
            if SHARED not in history:
                if varies != {True}:
                    facts[gradient] |= {UNSUMMED, self.axis}
                elif BENT in history:
                    raise self.refusal()
            elif self.has_casts and is_shared:
                raise self.refusal()
            elif len(varies) == 1 and self._is_of_one_loss(
                backward, history, is_shared, facts
            ):
                renamed[gradient] = part = Var(gradient.aval)
                added += self._mean(backward.eqns[-1], part, gradient, is_shared)
                facts[gradient] -= self.axes if is_shared else NONE
            elif is_shared and self.axis in facts[gradient] and BENT not in history:
                facts[gradient] |= {UNSUMMED}
            else:
                raise self.refusal()

        return [
            eqn.replace(
                invars=[renamed.get(a, a) if type(a) is Var else a for a in eqn.invars],
                outvars=[renamed.get(var, var) for var in eqn.outvars],
            )
            for eqn in backward.eqns
        ] + added

    def _is_of_one_loss(
        self,
        backward: "_BackwardPass",
        history: Tags,
        is_shared: bool,
        facts: Mapping[Var, Tags],
    ) -> bool:
        """Whether a gradient is that of a loss which every shard holds."""
        # A replicated input may reach the loss directly too, as in weight decay.
        allowed = {SHARED, DIRECT} if is_shared else {SHARED}
        if not history <= allowed or backward.has_rule_that_communicates(self.axes):
            return False
        # A varying term with no derivative leaves no trace in the backward pass. With
        # a varying input it still matters, as JAX then adds up the shards' losses.
        ends = (facts[var] for var in backward.ends)
        return is_shared or not any({self.axis, COMBINED} <= tags for tags in ends)

    def _mean(
        self, last: JaxprEqn, part: Var, result: Var, is_summed: bool
    ) -> list[JaxprEqn]:
        """Equations that divide `part` by the size, after summing it if `is_summed`."""
        aval, place, eqns = aval_of(result), (last.source_info, last.ctx), []
        if is_summed:
            params = {"axes": (self.axis,), "axis_index_groups": None}
            effects, total = {_compat.NamedAxisEffect(self.axis)}, Var(aval)
            eqns.append(new_jaxpr_eqn([part], [total], psum_p, params, effects, *place))
            part = total
        scalar = aval.update(shape=(), sharding=None)
        size = Literal(np.array(self.size, aval.dtype), scalar)
        return [*eqns, new_jaxpr_eqn([part, size], [result], div_p, {}, NONE, *place)]

    def refusal(self) -> ValueError:
        eqn = next(e for e in transposed(self.root) if is_collective(e, self.axes))
        return ValueError(
            f"A gradient inside shard_map passes through the collective over "
            f"{self.axis!r} at {source_line(eqn)}, and it cannot "
            "be told whether its loss and its input are replicated, or else the loss "
            "varies and the input does not, or a custom_vjp rule on the way is not "
            "linear.\nDifferentiate each shard's own loss and "
            "apply lax.psum or lax.pmean directly to the gradient, or take the "
            "gradient outside shard_map, or cast the input and each loop's initial "
            f"carry with lax.pcast(x, {self.axis!r}, to='varying')."
        )


def _operands(eqns: Iterable[JaxprEqn]) -> set[Var]:
    return set(variables(atom for eqn in eqns for atom in eqn.invars))


def _results(eqns: Iterable[JaxprEqn]) -> list[Var]:
    return [var for eqn in eqns for var in eqn.outvars]


class _BackwardPass:
    """The equations of one backward pass, and of the forward pass that it undoes.

    Attributes:
        results: The gradients.
        ends: The results of the forward pass that could have been the loss.
        is_plain: Whether each gradient has its input's shape. Under another
            transformation, such as the `vmap` of `jacrev`, it need not.
    """

    def __init__(self, body: Jaxpr, eqns: list[JaxprEqn]):
        stacks = [_compat.transforms_of(eqn) for eqn in eqns]
        undone = {stack[1] for stack in stacks if len(stack) > 1}
        forward = [e for e in body.eqns if undone & set(_compat.transforms_of(e)[:1])]
        both = set(map(id, forward + eqns))
        others = [eqn for eqn in body.eqns if id(eqn) not in both]
        inside = _operands(forward + eqns)
        outside = _operands(others).union(variables(body.outvars))

        self.eqns, self._forward, self._computed = eqns, forward, set(_results(forward))
        self._unseeded = self._computed.union(_results(eqns), _operands(forward))
        self.results = [var for var in _results(eqns) if var in outside]
        ends = (v for v in self._computed if v in outside or v not in inside)
        self.ends = [var for var in ends if is_inexact(var.aval)]
        self.is_plain = all(stack[0][0] == "transpose" for stack in stacks) and not any(
            backward_pass_of(eqn) == backward_pass_of(eqns[0]) for eqn in others
        )

    def may_be_seed(self, atom: Atom) -> bool:
        """Whether an operand of the backward pass could be a loss's cotangent."""
        if not is_inexact(atom.aval):
            return False
        if isinstance(atom, Literal):
            return bool(np.any(atom.val))
        return atom not in self._unseeded

    def inputs_like(self, gradient: Var) -> list[Atom]:
        """The values that a gradient could be with respect to."""
        return [
            atom
            for eqn in self._forward
            for atom in eqn.invars
            if is_inexact(atom.aval) and aval_of(atom).shape == aval_of(gradient).shape
            if isinstance(atom, Literal) or atom not in self._computed
        ]

    def has_rule_that_communicates(self, axes: Axes) -> bool:
        """Whether a collective in the backward pass may not be the transpose of one."""
        backward, forward = (
            {site_of(e) for eqn in eqns for e in walk(eqn) if is_collective(e, axes)}
            for eqns in (self.eqns, self._forward)
        )
        return not backward <= forward - {None}
