"""Finish the gradients that pass through a collective, in a trace without types.

There a backward pass gives the gradient of the sum of all shards' losses, with
respect to this shard's copy of the input. What is left to do depends on both:

| Loss | Input | Gradient |
| --- | --- | --- |
| replicated | replicated | The mean over shards |
| replicated | varying | Divided by the number of shards |
| varying | varying | As it is, which is JAX's |
| varying | replicated | Right only once the user has summed it |

A trace does not say which values were the loss and the input. So a row applies only
if every value that could be either fits it, and anything else is refused.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, new_jaxpr_eqn
from jax.lax import div_p, psum_p

from shardwise import _compat
from shardwise._jaxpr.collectives import SUMS, is_collective
from shardwise._jaxpr.nesting import children, equations, like, map_children, opened
from shardwise._jaxpr.sources import source_line

from .flow import NONE, Tags, join
from .gradients import (
    backward_pass_of,
    is_float,
    site_of,
    transposed,
    transposes_across_shards,
)
from .variance import Typing


class _Tag(NamedTuple):
    kind: str


# A cotangent has come through a `psum` from a replicated cotangent, or has come
# through a collective from a varying one, or has been joined by a varying one.
_SHARED, _CROSSED, _JOINED = _Tag("shared"), _Tag("crossed"), _Tag("joined")
# A gradient of the table's last row.
_UNSUMMED = _Tag("unsummed")
# In `control`: a backward pass, and a body that is transformed or may be later.
_BACKWARD, _SEALED = _Tag("backward"), _Tag("sealed")

_PLAIN_CALLS = frozenset({"closed_call", "cond", "jit", "remat2", "scan", "while"})
_LINEAR = frozenset(
    {
        *("add", "add_any", "sub", "neg", "reduce_sum", "convert_element_type"),
        *("broadcast_in_dim", "concatenate", "reshape", "slice", "squeeze"),
        *("stack", "transpose"),
    }
)


def finish_gradients(jaxpr: Jaxpr, ins: Sequence[Tags], sizes: dict) -> Jaxpr:
    """`jaxpr` with the table applied along each axis of `sizes`."""
    for axis, size in sizes.items():
        if transposes_across_shards(jaxpr, frozenset({axis})):
            finisher = _Finisher(jaxpr, axis, size)
            if _UNSUMMED in join(finisher.run(jaxpr, [t & {axis} for t in ins])):
                raise finisher.refusal()
            jaxpr = finisher.finished[id(jaxpr)]
    return jaxpr


class _Finisher(Typing):
    """Rewrites each body as it is analysed, the last time at its fixed point."""

    def __init__(self, root: Jaxpr, axis: Hashable, size: int):
        super().__init__(frozenset({axis}))
        self.root, self.axis, self.size = root, axis, size
        self.finished: dict[int, Jaxpr] = {}

    def first_order(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> Tags:
        tags, name = super().first_order(eqn, ins, control), eqn.primitive.name
        crosses = is_collective(eqn, self.axes)
        if _UNSUMMED in tags:
            if crosses and name in SUMS | {"reduce_scatter"}:
                tags -= {_UNSUMMED}
            elif not self._is_linear(name, ins):
                raise self.refusal()
        if _BACKWARD not in control:
            return tags
        is_own = any(self.axis in own and _SHARED not in own for own in ins)
        if crosses and name in SUMS and self.axis not in join(ins):
            return tags | {_SHARED}
        if crosses and _SHARED not in tags:
            return tags | {_CROSSED}
        return tags | {_JOINED} if name == "add_any" and is_own else tags

    def _is_linear(self, name: str, ins: list[Tags]) -> bool:
        """Whether an operation commutes with a sum over shards."""
        if name in ("mul", "div"):
            factors = ins[1:] if name == "div" else ins
            return any(self.axis not in tags for tags in factors)
        return name in _LINEAR

    def jaxpr(self, jaxpr: Any, ins: Sequence[Tags], control: Tags) -> list[Tags]:
        body = opened(jaxpr)
        if _BACKWARD in control or not transposes_across_shards(body, self.axes):
            return super().jaxpr(jaxpr, ins, control)
        tags = dict.fromkeys(body.constvars, NONE) | dict(zip(body.invars, ins))
        eqns = []
        for number, group in itertools.groupby(body.eqns, backward_pass_of):
            group = list(group)
            for eqn in group:
                inner = control | {_BACKWARD} if number else control
                if _compat.transforms_of(eqn) or eqn.primitive.name not in _PLAIN_CALLS:
                    inner |= {_SEALED}
                outs = self.equation(eqn, _read(tags, eqn.invars), inner)
                tags.update(zip(eqn.outvars, outs))
                is_open = _SEALED not in inner
                eqns.append(self._with_finished_bodies(eqn) if is_open else eqn)
            if number:
                start = len(eqns) - len(group)
                eqns[start:] = self._finish(_Pass(body, group), tags, control)
        self.finished[id(body)] = body.replace(eqns=eqns)
        return _read(tags, body.outvars)

    def _with_finished_bodies(self, eqn: JaxprEqn) -> JaxprEqn:
        def finished(child):
            new = self.finished.get(id(opened(child)))
            return child if new is None else like(child, new)

        return eqn.replace(params=map_children(eqn, finished))

    def _finish(self, backward: "_Pass", tags: dict, control: Tags) -> list[JaxprEqn]:
        """A backward pass's equations, followed by what its gradients still need."""
        is_known = _SEALED not in control and backward.is_plain
        renamed, added = {}, []
        for gradient in backward.results:
            history = tags[gradient] & {_SHARED, _CROSSED, _JOINED}
            tags[gradient] -= history
            if not history - {_JOINED}:
                continue
            candidates = backward.inputs_like(gradient) if is_known else []
            varies = {self.axis in own for own in _read(tags, candidates)}
            if _SHARED not in history:
                if varies != {True}:
                    tags[gradient] |= {_UNSUMMED, self.axis}
            elif (
                len(varies) == 1
                and history == {_SHARED}
                and self.axis not in join(_read(tags, backward.losses))
                and not backward.has_rule_that_communicates(self.axes)
            ):
                renamed[gradient] = Var(gradient.aval)
                is_summed = varies == {False}
                added += self._mean(backward, renamed[gradient], gradient, is_summed)
                tags[gradient] -= self.axes if is_summed else NONE
            elif varies == {False} and self.axis in tags[gradient]:
                tags[gradient] |= {_UNSUMMED}
            else:
                raise self.refusal()

        def rename(atoms):
            return [renamed.get(a, a) if isinstance(a, Var) else a for a in atoms]

        return [
            eqn.replace(invars=rename(eqn.invars), outvars=rename(eqn.outvars))
            for eqn in backward.eqns
        ] + added

    def _mean(self, backward: "_Pass", part: Var, result: Var, is_summed: bool) -> list:
        """Equations that divide `part` by the size, after summing it if `is_summed`."""
        aval: Any = result.aval
        last, eqns = backward.eqns[-1], []

        def add(primitive, args, out, params, effects):
            place = last.source_info, last.ctx
            eqns.append(new_jaxpr_eqn(args, [out], primitive, params, effects, *place))
            return out

        if is_summed:
            params = {"axes": (self.axis,), "axis_index_groups": None}
            effects = {_compat.NamedAxisEffect(self.axis)}
            part = add(psum_p, [part], Var(aval), params, effects)
        scalar = aval.update(shape=(), sharding=None)
        add(
            div_p,
            [part, Literal(np.array(self.size, aval.dtype), scalar)],
            result,
            {},
            NONE,
        )
        return eqns

    def refusal(self) -> ValueError:
        eqn = next(e for e in transposed(self.root) if is_collective(e, self.axes))
        return ValueError(
            f"A gradient inside shard_map passes through the collective over "
            f"{self.axis!r} at {source_line(eqn)}, and it cannot "
            "be told whether its loss and its input are replicated, or else the loss "
            "varies and the input does not.\nDifferentiate each shard's own loss and "
            "apply lax.psum or lax.pmean directly to the gradient, or take the "
            "gradient outside shard_map, or cast the input and each loop's initial "
            f"carry with lax.pcast(x, {self.axis!r}, to='varying')."
        )


def _read(tags: dict, atoms: Sequence) -> list[Tags]:
    return [NONE if isinstance(atom, Literal) else tags[atom] for atom in atoms]


def _float_shape(atom: Any) -> tuple[int, ...] | None:
    return atom.aval.shape if is_float(atom.aval) else None


def _operands(eqns: Sequence[JaxprEqn]) -> set[Var]:
    return {atom for eqn in eqns for atom in eqn.invars if isinstance(atom, Var)}


def _results(eqns: Sequence[JaxprEqn]) -> list[Var]:
    return [var for eqn in eqns for var in eqn.outvars]


class _Pass:
    """The equations of one backward pass, and of the forward pass that it undoes."""

    def __init__(self, body: Jaxpr, eqns: list[JaxprEqn]):
        self.eqns = eqns
        stacks = [_compat.transforms_of(eqn) for eqn in eqns]
        undone = {stack[1] for stack in stacks if len(stack) > 1}
        self.forward = [
            eqn for eqn in body.eqns if undone & set(_compat.transforms_of(eqn)[:1])
        ]
        both = set(map(id, self.forward + eqns))
        others = [eqn for eqn in body.eqns if id(eqn) not in both]
        self._inside = _operands(self.forward + eqns)
        self._outside = _operands(others)
        self._outside |= {atom for atom in body.outvars if isinstance(atom, Var)}
        self.results = [var for var in _results(eqns) if var in self._outside]
        self._computed = set(_results(self.forward))
        # Under another transformation, a gradient need not have its input's shape.
        self.is_plain = all(stack[0][0] == "transpose" for stack in stacks) and not any(
            backward_pass_of(eqn) == backward_pass_of(eqns[0]) for eqn in others
        )

    def inputs_like(self, gradient: Var) -> list:
        """The values that a gradient could be with respect to."""
        return [
            atom
            for eqn in self.forward
            for atom in eqn.invars
            if _float_shape(atom) == _float_shape(gradient)
            if isinstance(atom, Literal) or atom not in self._computed
        ]

    @property
    def losses(self) -> list[Var]:
        """The values that could have been differentiated, and their cotangents."""
        known = _operands(self.forward) | self._computed | set(_results(self.eqns))
        seeds = [var for var in _operands(self.eqns) - known if is_float(var.aval)]
        shapes = {(), *map(_float_shape, seeds)}
        ends = []
        for eqn in self.forward:
            # The loss of an inner gradient is dropped, and is not this one's.
            is_inner = [name for name, _ in _compat.transforms_of(eqn)].count("jvp") > 1
            is_last = not is_inner and self._inside.isdisjoint(eqn.outvars)
            ends += [var for var in eqn.outvars if is_last or var in self._outside]
        return seeds + [v for v in ends if _float_shape(v) in shapes]

    def has_rule_that_communicates(self, axes: frozenset) -> bool:
        """Whether a collective in the backward pass is not the transpose of one."""

        def sites(eqns):
            inner = [child for eqn in eqns for child in children(eqn)]
            everything = itertools.chain(eqns, equations(*inner))
            return {site_of(eqn) for eqn in everything if is_collective(eqn, axes)}

        return not sites(self.eqns) <= sites(self.forward)
