"""Bind a traced member to its operands."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Var

from shardwise._jaxpr.editing import build
from shardwise._jaxpr.nesting import constants_of
from shardwise._regions import MapJob, Plan, Report, Sites, Verdict, describe, plan_for

from .. import keys
from ..layout import Layout
from ..primitive import bind_pruned, pruned
from .arguments import Call, Mixed
from .prelude import Part


@dataclasses.dataclass(frozen=True, eq=False)
class Staged:
    """A traced member. Its operands are the closed-over arrays, then the arguments."""

    prelude: Part | None
    members: Part
    in_axes: Sequence[int | None]
    out_axes: Sequence[int | None]
    structure: Call
    _launchers: dict[bool, Any] = dataclasses.field(default_factory=dict)

    @property
    def layout(self) -> Layout:
        return self.members.layout

    def _jobs(self) -> list[MapJob]:
        parts = filter(None, [self.prelude, self.members])
        needed = (pruned(*part, [True] * len(part.layout.out_mapped)) for part in parts)
        return [layout.job(jaxpr) for jaxpr, layout, _ in needed]

    def plans(self) -> list[Plan]:
        return [plan_for(job, self.layout.platform) for job in self._jobs()]

    def explain(self) -> Report:
        layout = self.layout
        devices = layout.placement.devices if layout.placement else 1
        return describe(self._jobs(), layout.platform, devices, layout.heading())

    @functools.cached_property
    def _raises(self) -> bool:
        return not self.layout.record and self.plans()[-1].may_fault

    def launcher(self, eager: bool) -> Callable[..., tuple[Any, Verdict | None]]:
        """The compiled function from the operands to all members' results.

        An `eager` one leaves raising to its caller, where an exception is plain and
        costs no callback.
        """
        eager = eager and self._raises
        if eager not in self._launchers:
            members = _with_verdict(self.members) if eager else self.members
            parts = (self.prelude, members, self.in_axes, self.out_axes, self.structure)
            self._launchers[eager] = _launcher(*parts)
        return self._launchers[eager]


def _with_verdict(members: Part) -> Part:
    (closed, layout), row = members, Var(ShapedArray((4,), np.dtype(np.int32)))
    jaxpr, consts = closed.jaxpr, constants_of(closed) | {row: np.zeros(4, np.int32)}
    return Part(
        build(jaxpr, consts, jaxpr.invars, jaxpr.eqns, [*jaxpr.outvars, row]),
        layout.replace(out_mapped=(*layout.out_mapped, False), sites=Sites()),
    )


def _moved(x: jax.Array, source: int, destination: int) -> jax.Array:
    return keys.unused(jnp.moveaxis(x, source, destination))


def _launcher(
    prelude: Part | None,
    members: Part,
    in_axes: Sequence[int | None],
    out_axes: Sequence[int | None],
    structure: Call,
) -> Callable[..., tuple[Any, Verdict | None]]:
    def run(part: Part, args: list[Any]) -> list[Any]:
        return bind_pruned(*part, args, [True] * len(part.layout.out_mapped))

    def ensemble(*operands: Any) -> tuple[Any, Verdict | None]:
        args = [_moved(x, a, 0) if a else x for x, a in zip(operands, in_axes)]
        shared = [x for x, axis in zip(args, in_axes) if axis is None]
        outs = run(members, [*run(prelude, shared), *args] if prelude else args)
        results = (_moved(x, 0, a) if a else x for x, a in zip(outs, out_axes))
        mixed = any(structure.static)
        whole = (
            Mixed(list(results), structure)
            if mixed
            else structure.rebuild(list(results))
        )
        sites = members.layout.sites
        return whole, Verdict(outs[-1], sites) if sites else None

    return jax.jit(ensemble)
