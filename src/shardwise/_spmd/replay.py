"""Evaluate a mesh-free jaxpr inside `jax.shard_map`, inserting the casts it lacks.

Simple operations and collectives are bound as JAX would bind them, so they
differentiate to the same program. Anything else runs untouched in a `per_shard`,
unless it is control flow that has to be opened to type what is inside.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, DropVar, Jaxpr, JaxprEqn, Primitive, Var

from shardwise import _compat_spmd as compat
from shardwise._spmd import transpose as transpose  # Registers the rule.
from shardwise._spmd.collectives import (
    COLLECTIVES,
    SUMS,
    communicates,
    is_collective,
    named_axes,
)
from shardwise._spmd.flow import NONE, join, split_while
from shardwise._spmd.gradients import cast_axis
from shardwise._spmd.per_shard import Site, identity, per_shard
from shardwise._spmd.variance import Typing
from shardwise._trace import varying_axes
from shardwise._trace.jaxprs import children, equations, interpret, opened, rebind
from shardwise._trace.types import is_key

# The primitives of `lax` that do not simply give results the type of their operands,
# or whose derivatives and lowerings are loops.
_NOT_SIMPLE = frozenset(
    """after_all approx_top_k axis_index cond create_token custom_linear_solve
    device_put igamma igamma_grad_a igammac optimization_barrier reduce reduce_window
    regularized_incomplete_beta rng_bit_generator rng_uniform scan select_and_scatter
    while""".split()  # noqa: SIM905
)
_SIMPLE = {
    primitive.name
    for primitive in vars(lax).values()
    if isinstance(primitive, Primitive)
} - (_NOT_SIMPLE | COLLECTIVES) | {"add_any"}


def _varying(value: Any) -> frozenset:
    return varying_axes(jax.typeof(value))


class Replay:
    """Evaluates jaxprs for one `jax.shard_map` body."""

    def __init__(self, site: Site, origin: Any):
        self.site = site
        self.origin = origin.with_unknown_names()
        self.typing = Typing(site.axes)
        self._retyped: dict[tuple, Any] = {}

    def run(self, jaxpr: Jaxpr | ClosedJaxpr, args: Sequence) -> list:
        return interpret(jaxpr, args, self._equation)

    def widen(self, value: Any, axes: frozenset) -> Any:
        """Cast a value so that it varies along `axes` too."""
        missing = (axes & self.site.axes) - _varying(value) if axes else NONE
        if not missing or not hasattr(jax.typeof(value), "mat"):
            return value
        return lax.pcast(value, tuple(missing), to="varying")

    def narrow(self, value: Any, axes: frozenset) -> Any:
        """Retype a value that is known to differ along no axes but `axes`."""
        if _varying(value) <= axes:
            return value
        return identity(value, _varying(value) & axes, self.site, self.origin)

    def cast(self, value: Any, axes: frozenset) -> Any:
        return self.widen(self.narrow(value, axes), axes)

    def retype(self, jaxpr: Any, ins: list, outs: list | None = None) -> Any:
        """A jaxpr whose inputs vary along `ins`, and whose outputs along `outs`."""

        def body(*args):
            results = self.run(jaxpr, args)
            return results if outs is None else list(map(self.cast, results, outs))

        key = jaxpr, tuple(ins), outs and tuple(outs)
        if key not in self._retyped:
            invars = opened(jaxpr).invars
            avals = [self.site.typed(v.aval, axes) for v, axes in zip(invars, ins)]
            typed = compat.stage(body, avals, opened(jaxpr).debug_info)
            is_closed = isinstance(jaxpr, ClosedJaxpr)
            self._retyped[key] = typed if is_closed else typed.jaxpr
        return self._retyped[key]

    def _equation(self, eqn: JaxprEqn, args: list) -> Sequence:
        name = eqn.primitive.name
        ins = [_varying(arg) for arg in args]
        # The equation's own context has just hidden the mesh.
        with jax.sharding.use_abstract_mesh(self.site.mesh):
            if name in _SIMPLE:
                axes = join(ins)
                return rebind(eqn, [self.widen(arg, axes) for arg in args])
            if cast_axis(eqn) is not None:
                return args
            if name in COLLECTIVES and not eqn.params.get("axis_index_groups"):
                return self._collective(eqn, args, join(ins))
            if name in _CONTROL_FLOW and self._must_open(eqn, ins):
                return _CONTROL_FLOW[name](self, eqn, args, ins)
            return self._opaque(eqn, args, ins)

    def _must_open(self, eqn: JaxprEqn, ins: list) -> bool:
        manual = frozenset(self.site.mesh.manual_axes)
        if any(communicates(child, manual) for child in children(eqn)):
            return True
        # A backward rule need not be linear, so it matters where shards are summed.
        has_rule = any(
            inner.primitive.name == "custom_vjp_call"
            for inner in equations(*children(eqn))
        )
        if not has_rule or not self.site.axes:
            return False
        outs = self.typing.equation(eqn, ins, NONE)
        return any(axes != join(ins + outs) for axes in ins)

    def _collective(self, eqn: JaxprEqn, args: list, varying: frozenset) -> list:
        args = [self.widen(arg, varying | named_axes(eqn)) for arg in args]
        if eqn.primitive.name in SUMS:
            return [lax.psum(arg, eqn.params["axes"]) for arg in args]
        if not is_key(eqn.invars[0].aval):
            return rebind(eqn, args)
        (keys,) = args
        (words,) = rebind(eqn, [jax.random.key_data(keys)])
        return [jax.random.wrap_key_data(words, impl=jax.random.key_impl(keys))]

    def _opaque(self, eqn: JaxprEqn, args: list, ins: list) -> list:
        operands = {v: x for v, x in zip(eqn.invars, args) if isinstance(v, Var)}
        outvars = [Var(v.aval) if isinstance(v, DropVar) else v for v in eqn.outvars]
        source = eqn.source_info.replace(name_stack=type(eqn.source_info.name_stack)())
        eqns = [eqn.replace(outvars=outvars, source_info=source)]
        jaxpr = Jaxpr((), list(operands), outvars, eqns, eqn.effects, self.origin)
        if self.site.axes:
            outs = self.typing.run(jaxpr, [_varying(x) for x in operands.values()])
        else:
            outs = [NONE] * len(outvars)
        site = self.site._replace(
            is_custom_vjp=eqn.primitive.name == "custom_vjp_call",
            spans_shards=any(
                is_collective(inner, self.site.axes) or cast_axis(inner) is not None
                for inner in equations(jaxpr)
            ),
        )
        types = [site.typed(var.aval, axes) for var, axes in zip(outvars, outs)]
        return per_shard(ClosedJaxpr(jaxpr, ()), list(operands.values()), types, site)


def _call(replay: Replay, eqn: JaxprEqn, args: list, ins: list) -> list:
    return rebind(eqn, args, jaxpr=replay.retype(eqn.params["jaxpr"], ins))


def _scan(replay: Replay, eqn: JaxprEqn, args: list, ins: list) -> list:
    ins = replay.typing.scan_inputs(eqn, ins, NONE)
    outs = replay.typing.equation(eqn, ins, NONE)
    body = replay.retype(eqn.params["jaxpr"], ins, outs)
    return rebind(eqn, list(map(replay.widen, args, ins)), jaxpr=body)


def _while(replay: Replay, eqn: JaxprEqn, args: list, ins: list) -> list:
    carry, _ = replay.typing.while_carry(eqn, ins, NONE)
    test_consts, body_consts, _ = split_while(eqn, ins)
    return rebind(
        eqn,
        list(map(replay.widen, args, test_consts + body_consts + carry)),
        cond_jaxpr=replay.retype(eqn.params["cond_jaxpr"], test_consts + carry),
        body_jaxpr=replay.retype(eqn.params["body_jaxpr"], body_consts + carry, carry),
    )


def _cond(replay: Replay, eqn: JaxprEqn, args: list, ins: list) -> list:
    # A cast transposes to a sum, which must not wait inside a per-shard branch.
    ins = [axes | ins[0] for axes in ins]
    outs = replay.typing.equation(eqn, ins, NONE)
    branches = tuple(replay.retype(b, ins[1:], outs) for b in eqn.params["branches"])
    return rebind(eqn, list(map(replay.widen, args, ins)), branches=branches)


_CONTROL_FLOW = {
    "cond": _cond,
    "jit": _call,
    "remat2": _call,
    "scan": _scan,
    "while": _while,
}
