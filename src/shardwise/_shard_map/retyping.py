"""Give a mesh-free jaxpr the types and casts that `jax.shard_map` expects.

Simple operations and collectives become what JAX would have traced, so they
differentiate to the same program. Anything else runs untouched in a `per_shard`,
unless it is control flow that has to be opened to type what is inside.
"""

import functools
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend.core import (
    Jaxpr,
    JaxprEqn,
    Primitive,
    Var,
    new_jaxpr_eqn,
)

from shardwise import _compat
from shardwise._compat import ClosedJaxpr
from shardwise._jaxpr.collectives import NAMED, communicates, named_axes
from shardwise._jaxpr.control import view_while
from shardwise._jaxpr.interpreter import unsharded_params
from shardwise._jaxpr.nesting import (
    cached_per_jaxpr,
    children,
    like,
    opened,
    primitives,
)
from shardwise._jaxpr.types import plain_type, varying_axes

from . import transpose as transpose  # Registers the rule.
from .flow import NONE, join
from .gradients import cast_axis, has_casts
from .per_shard import Site, per_shard_p
from .variance import Typing

# The primitives of `lax` that do not simply give results the type of their operands,
# or whose derivatives and lowerings are loops.
_NOT_SIMPLE = NAMED | {
    *("cond", "custom_linear_solve", "scan", "while"),
    *("after_all", "create_token", "device_put", "optimization_barrier"),
    *("approx_top_k", "reduce", "reduce_window", "select_and_scatter"),
    *("igamma", "igamma_grad_a", "igammac", "regularized_incomplete_beta"),
    *("rng_bit_generator", "rng_uniform"),
}
_SIMPLE = {
    "add_any",
    *(value.name for value in vars(lax).values() if isinstance(value, Primitive)),
} - _NOT_SIMPLE
_SIMPLE_OR_JIT = _SIMPLE | {"jit"}


@cached_per_jaxpr
def retype(jaxpr: Any, site: Site, ins: tuple, outs: tuple | None = None) -> Any:
    """A jaxpr whose inputs vary along `ins`, and whose outputs along `outs`.

    An output may be typed as varying less than its operands, if it is known to.
    """
    body = opened(jaxpr)
    builder = _Builder(site, body.debug_info.with_unknown_names())
    invars = [Var(site.typed(var.aval, axes)) for var, axes in zip(body.invars, ins)]
    renamed = dict(zip(body.invars, invars))

    def read(atoms):
        return [renamed.get(a, a) if isinstance(a, Var) else a for a in atoms]

    for eqn in body.eqns:
        renamed.update(zip(eqn.outvars, builder.add(eqn, read(eqn.invars))))
    results = read(body.outvars)
    if outs is not None:
        results = list(map(builder.cast, results, outs))
    typed = Jaxpr(
        body.constvars, invars, results, builder.eqns, body.effects, builder.origin
    )
    return like(jaxpr, typed)


class _Builder:
    """Collects the typed equations of one jaxpr."""

    def __init__(self, site: Site, origin: Any):
        self.site, self.origin = site, origin
        self.typing = Typing(site.axes)
        self.eqns: list[JaxprEqn] = []
        self._source = _compat.no_source()
        self.typed = functools.cache(site.typed)
        # An equation's settings, with the mesh back in view.
        self._context = functools.cache(site.reveal)

    def add(self, eqn: JaxprEqn, args: list) -> list:
        """Add what stands for `eqn`, and return its results."""
        name, self._source = eqn.primitive.name, eqn.source_info
        ins = [varying_axes(atom.aval) for atom in args]
        if name in _SIMPLE:
            axes = join(ins)
            outs = [axes] * len(eqn.outvars)
            return self.copy(eqn, args, [axes] * len(args), outs)
        if cast_axis(eqn) is not None:
            return args
        if name in NAMED and self._is_plain_collective(eqn):
            return self._collective(eqn, args, ins)
        if name in _CONTROL_FLOW and self._should_open(eqn, ins):
            return _CONTROL_FLOW[name](self, eqn, args, ins)
        return self._opaque(eqn, args)

    def copy(
        self, eqn: JaxprEqn, args: list, ins: Sequence, outs: Sequence, **params: Any
    ) -> list:
        """Repeat `eqn` on operands cast to `ins`, typing its results as `outs`."""
        args = list(map(self.widen, args, ins))
        results = [Var(self.typed(v.aval, a)) for v, a in zip(eqn.outvars, outs)]
        params = unsharded_params(eqn) | params
        context = self._context(eqn.ctx)
        self.eqns.append(
            eqn.replace(invars=args, outvars=results, params=params, ctx=context)
        )
        return results

    def _emit(self, primitive, args, avals, effects: Any = NONE, **params) -> list:
        results = list(map(Var, avals))
        self.eqns.append(
            new_jaxpr_eqn(args, results, primitive, params, effects, self._source)
        )
        return results

    def widen(self, atom: Any, axes: frozenset) -> Any:
        """Cast a value so that it varies along `axes` too."""
        present = varying_axes(atom.aval)
        if axes <= present or not hasattr(atom.aval, "mat"):
            return atom
        missing = tuple(a for a in self.site.mesh.axis_names if a in axes - present)
        aval = self.typed(atom.aval, present | axes)
        return self._emit(_compat.pvary_p, [atom], [aval], axes=missing)[0]

    def cast(self, atom: Any, axes: frozenset) -> Any:
        """Give a value the type `axes`, knowing that it differs along no others."""
        present = varying_axes(atom.aval)
        if not present <= axes:
            var = Var(plain_type(atom.aval))
            identity = Jaxpr((), [var], [var], [], NONE, self.origin)
            (atom,) = self._per_shard(identity, [atom], [present & axes], self.site)
        return self.widen(atom, axes)

    def _per_shard(self, jaxpr: Jaxpr, args: list, outs: Sequence, site: Site) -> list:
        types = tuple(site.typed(v.aval, axes) for v, axes in zip(jaxpr.outvars, outs))
        params = {"jaxpr": ClosedJaxpr(jaxpr, ()), "types": types, "site": site}
        return self._emit(per_shard_p, args, types, jaxpr.effects, **params)

    def _opaque(self, eqn: JaxprEqn, args: list) -> list:
        operands = {v: x for v, x in zip(eqn.invars, args) if isinstance(v, Var)}
        results = [Var(var.aval) for var in eqn.outvars]
        source = eqn.source_info.replace(name_stack=_compat.no_source().name_stack)
        eqns = [eqn.replace(outvars=results, source_info=source)]
        jaxpr = Jaxpr((), list(operands), results, eqns, eqn.effects, self.origin)
        outs = self.typing.run(jaxpr, [varying_axes(x.aval) for x in operands.values()])
        site = self.site._replace(
            is_custom_vjp=eqn.primitive.name == "custom_vjp_call",
            spans_shards=communicates(jaxpr, self.site.axes) or has_casts(jaxpr),
        )
        return self._per_shard(jaxpr, list(operands.values()), outs, site)

    def _is_plain_collective(self, eqn: JaxprEqn) -> bool:
        """Whether JAX has a typed form of this collective."""
        is_grouped = eqn.params.get("axis_index_groups")
        return NONE < named_axes(eqn) <= self.site.axes and not is_grouped

    def _collective(self, eqn: JaxprEqn, args: list, ins: list) -> list:
        axes = join(ins) | named_axes(eqn)
        outs = self.typing.equation(eqn, ins, NONE)
        if eqn.primitive.name == "psum":
            params = {"axes": eqn.params["axes"]}
            eqn = eqn.replace(primitive=_compat.psum_invariant_p, params=params)
        return self.copy(eqn, args, [axes] * len(args), outs)

    def _should_open(self, eqn: JaxprEqn, ins: list) -> bool:
        inner = join([primitives(child) for child in children(eqn)])
        if eqn.primitive.name == "jit" and inner <= _SIMPLE_OR_JIT:
            return True  # JAX then caches its derivatives, as it does for `jnp`.
        if any(communicates(child, self.site.axes) for child in children(eqn)):
            return True
        if "custom_vjp_call" not in inner:
            return False
        # A backward rule need not be linear, so it matters where shards are summed.
        axes = join(ins + self.typing.equation(eqn, ins, NONE))
        return any(own != axes for own in ins)

    def retype(self, jaxpr: Any, ins: Sequence, outs: Sequence | None = None) -> Any:
        return retype(
            jaxpr, self.site, tuple(ins), None if outs is None else tuple(outs)
        )


def _result_axes(jaxpr: Any) -> list:
    return [varying_axes(atom.aval) for atom in opened(jaxpr).outvars]


def _call(builder: _Builder, eqn: JaxprEqn, args: list, ins: list) -> list:
    body = builder.retype(eqn.params["jaxpr"], ins)
    return builder.copy(eqn, args, ins, _result_axes(body), jaxpr=body)


def _scan(builder: _Builder, eqn: JaxprEqn, args: list, ins: list) -> list:
    ins = builder.typing.scan_inputs(eqn, ins, NONE)
    outs = builder.typing.equation(eqn, ins, NONE)
    body = builder.retype(eqn.params["jaxpr"], ins, outs)
    return builder.copy(eqn, args, ins, outs, jaxpr=body)


def _while(builder: _Builder, eqn: JaxprEqn, args: list, ins: list) -> list:
    carry, _ = builder.typing.while_carry(eqn, ins, NONE)
    _, _, test_consts, body_consts, _ = view_while(eqn.params, ins)
    test = builder.retype(eqn.params["cond_jaxpr"], test_consts + carry)
    body = builder.retype(eqn.params["body_jaxpr"], body_consts + carry, carry)
    ins = test_consts + body_consts + carry
    return builder.copy(eqn, args, ins, carry, cond_jaxpr=test, body_jaxpr=body)


def _cond(builder: _Builder, eqn: JaxprEqn, args: list, ins: list) -> list:
    # A cast transposes to a sum, which must not wait inside a per-shard branch.
    ins = [axes | ins[0] for axes in ins]
    outs = builder.typing.equation(eqn, ins, NONE)
    branches = tuple(builder.retype(b, ins[1:], outs) for b in eqn.params["branches"])
    return builder.copy(eqn, args, ins, outs, branches=branches)


_CONTROL_FLOW = {
    "cond": _cond,
    "jit": _call,
    "remat2": _call,
    "scan": _scan,
    "while": _while,
}
