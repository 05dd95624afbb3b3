"""Give a mesh-free jaxpr the types and casts that `jax.shard_map` expects.

Simple operations and collectives become what JAX would have traced, so they
differentiate to the same program. Anything else runs untouched in a `per_shard`,
unless it is control flow that has to be opened to type what is inside.
"""

import functools
from collections.abc import Sequence, Set

from jax import lax
from jax.core import ShapedArray
from jax.extend.core import DebugInfo, Jaxpr, JaxprEqn, Primitive, Var, new_jaxpr_eqn

from shardwise import _compat
from shardwise._compat import ClosedJaxpr
from shardwise._jaxpr.collectives import NAMED, communicates, named_axes
from shardwise._jaxpr.control import CONTROL_FLOW, view_cond, view_while
from shardwise._jaxpr.interpreter import interpret, unsharded_params
from shardwise._jaxpr.nesting import (
    cached_per_jaxpr,
    children,
    like,
    opened,
    primitives,
)
from shardwise._jaxpr.types import AnyJaxpr, Atom, Aval, plain_type, varying_axes

from ..analysis.flow import NONE, join
from ..analysis.gradients import cast_axes, cast_axis, has_backward_rules
from ..analysis.variance import Typing
from ..call.specs import Axes
from . import transpose as transpose  # Registers the rule.
from .per_shard import Site, per_shard_p

# The primitives of `lax` that do not simply give results the type of their operands,
# or whose derivatives and lowerings are loops.
_NOT_SIMPLE = {
    *(*NAMED, *CONTROL_FLOW, "custom_linear_solve"),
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
def retype(
    jaxpr: AnyJaxpr, site: Site, ins: tuple[Axes, ...], outs: tuple[Axes, ...] | None
) -> AnyJaxpr:
    """A jaxpr whose inputs vary along `ins`, and whose outputs along `outs`, if given.

    An output may be typed as varying less than its operands, if it is known to.
    """
    body = opened(jaxpr)
    retyper = _Retyper(site, body.debug_info.with_unknown_names())
    invars = [Var(site.typed(var.aval, axes)) for var, axes in zip(body.invars, ins)]
    results = interpret(body, invars, retyper.add, lambda atom, _: atom)
    if outs is not None:
        results = list(map(retyper.cast, results, outs))
    typed = Jaxpr(
        body.constvars, invars, results, retyper.eqns, body.effects, retyper.origin
    )
    return like(jaxpr, typed)


def _axes_of(atoms: Sequence[Atom]) -> list[Axes]:
    return [varying_axes(atom.aval) for atom in atoms]


class _Retyper:
    """Collects the typed equations of one jaxpr, which is quicker than tracing them."""

    def __init__(self, site: Site, origin: DebugInfo):
        self.site, self.origin = site, origin
        self.typing = Typing(site.axes)
        self.eqns: list[JaxprEqn] = []
        self._source = _compat.no_source()
        self._typed = functools.cache(site.typed)
        self._context = functools.cache(site.reveal)

    def add(self, eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
        """Add what stands for `eqn`, and return its results."""
        name, self._source, ins = eqn.primitive.name, eqn.source_info, _axes_of(args)
        if name in _SIMPLE:
            axes = join(ins)
            return self.copy(eqn, args, [axes] * len(args), [axes] * len(eqn.outvars))
        if cast_axis(eqn) is not None:
            return args
        if name in NAMED and self._has_typed_form(eqn):
            return self._collective(eqn, args, ins)
        if name in _OPENERS and self._should_open(eqn, ins):
            return _OPENERS[name](self, eqn, args)
        return self._opaque(eqn, args)

    def copy(
        self,
        eqn: JaxprEqn,
        args: list[Atom],
        ins: Sequence[Axes],
        outs: Sequence[Axes],
        **params: object,
    ) -> list[Atom]:
        """Repeat `eqn` on operands cast to `ins`, typing its results as `outs`."""
        args = list(map(self._widen, args, ins))
        results = [Var(self._typed(v.aval, a)) for v, a in zip(eqn.outvars, outs)]
        params, context = unsharded_params(eqn) | params, self._context(eqn.ctx)
        self.eqns.append(
            eqn.replace(invars=args, outvars=results, params=params, ctx=context)
        )
        return [*results]

    def body(
        self, jaxpr: AnyJaxpr, ins: Sequence[Axes], outs: Sequence[Axes] | None = None
    ) -> AnyJaxpr:
        fixed = None if outs is None else tuple(outs)
        return retype(jaxpr, self.site, tuple(ins), fixed)

    def cast(self, atom: Atom, axes: Axes) -> Atom:
        """Give a value the type `axes`, knowing that it differs along no others."""
        present = varying_axes(atom.aval)
        if not present <= axes:  # JAX has no cast in this direction.
            var = Var(plain_type(atom.aval))
            identity = Jaxpr((), [var], [var], [], frozenset(), self.origin)
            (atom,) = self._per_shard(identity, [atom], [present & axes], self.site)
        return self._widen(atom, axes)

    def _widen(self, atom: Atom, axes: Axes) -> Atom:
        present = varying_axes(atom.aval)
        if axes <= present or not isinstance(atom.aval, ShapedArray):
            return atom
        missing = tuple(a for a in self.site.mesh.axis_names if a in axes - present)
        aval = self._typed(atom.aval, present | axes)
        return self._emit(_compat.pvary_p, [atom], [aval], NONE, axes=missing)[0]

    def _emit(
        self,
        primitive: Primitive,
        args: list[Atom],
        avals: Sequence[Aval],
        effects: Set[object],
        **params: object,
    ) -> list[Atom]:
        results = list(map(Var, avals))
        self.eqns.append(
            new_jaxpr_eqn(args, results, primitive, params, effects, self._source)
        )
        return [*results]

    def _per_shard(
        self, jaxpr: Jaxpr, args: list[Atom], outs: Sequence[Axes], site: Site
    ) -> list[Atom]:
        types = tuple(site.typed(v.aval, axes) for v, axes in zip(jaxpr.outvars, outs))
        params = {"jaxpr": ClosedJaxpr(jaxpr, ()), "types": types, "site": site}
        return self._emit(per_shard_p, args, types, jaxpr.effects, **params)

    def _opaque(self, eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
        given = {v: x for v, x in zip(eqn.invars, args) if isinstance(v, Var)}
        operands, results = list(given.values()), [Var(v.aval) for v in eqn.outvars]
        # The `per_shard` carries the name stack. A "transpose" in it must count once.
        source = eqn.source_info.replace(name_stack=_compat.no_source().name_stack)
        eqns = [eqn.replace(outvars=results, source_info=source)]
        jaxpr = Jaxpr((), list(given), results, eqns, eqn.effects, self.origin)
        axes = self.site.axes
        site = self.site._replace(
            is_custom_vjp=eqn.primitive.name == "custom_vjp_call",
            spans_shards=communicates(jaxpr, axes) or bool(cast_axes(jaxpr, axes)),
        )
        outs = self.typing.run(jaxpr, _axes_of(operands))
        return self._per_shard(jaxpr, operands, outs, site)

    def _has_typed_form(self, eqn: JaxprEqn) -> bool:
        is_grouped = eqn.params.get("axis_index_groups")
        return NONE < named_axes(eqn) <= self.site.axes and not is_grouped

    def _collective(
        self, eqn: JaxprEqn, args: list[Atom], ins: list[Axes]
    ) -> list[Atom]:
        axes = join(ins) | named_axes(eqn)
        outs = self.typing.equation(eqn, ins, NONE)
        if eqn.primitive.name == "psum":
            params = {"axes": eqn.params["axes"]}
            eqn = eqn.replace(primitive=_compat.psum_invariant_p, params=params)
        return self.copy(eqn, args, [axes] * len(args), outs)

    def _should_open(self, eqn: JaxprEqn, ins: list[Axes]) -> bool:
        bodies = children(eqn)
        if eqn.primitive.name == "jit" and primitives(bodies[0]) <= _SIMPLE_OR_JIT:
            return True  # JAX then caches its derivatives, as it does for `jnp`.
        if any(communicates(body, self.site.axes) for body in bodies):
            return True
        if not any(map(has_backward_rules, bodies)):
            return False
        # A backward rule need not be linear, so it matters where shards are summed.
        axes = join(ins + self.typing.equation(eqn, ins, NONE))
        return any(own != axes for own in ins)


def _call(retyper: _Retyper, eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
    ins = _axes_of(args)
    body = retyper.body(eqn.params["jaxpr"], ins)
    return retyper.copy(eqn, args, ins, _axes_of(opened(body).outvars), jaxpr=body)


def _scan(retyper: _Retyper, eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
    ins = retyper.typing.scan_inputs(eqn, _axes_of(args), NONE)
    outs = retyper.typing.equation(eqn, ins, NONE)
    body = retyper.body(eqn.params["jaxpr"], ins, outs)
    return retyper.copy(eqn, args, ins, outs, jaxpr=body)


def _while(retyper: _Retyper, eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
    carry, _ = retyper.typing.while_carry(eqn, _axes_of(args), NONE)
    test, body, test_consts, body_consts, _ = view_while(eqn.params, _axes_of(args))
    test = retyper.body(test, test_consts + carry)
    body = retyper.body(body, body_consts + carry, carry)
    ins = test_consts + body_consts + carry
    return retyper.copy(eqn, args, ins, carry, cond_jaxpr=test, body_jaxpr=body)


def _cond(retyper: _Retyper, eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
    branches, _, which, operands = view_cond(eqn.params, _axes_of(args))
    # A cast transposes to a sum, which must not wait inside a per-shard branch.
    operands = [axes | which for axes in operands]
    outs = retyper.typing.equation(eqn, [which, *operands], NONE)
    branches = tuple(retyper.body(branch, operands, outs) for branch in branches)
    return retyper.copy(eqn, args, [which, *operands], outs, branches=branches)


_OPENERS = {
    "cond": _cond,
    "jit": _call,
    "remat2": _call,
    "scan": _scan,
    "while": _while,
}
