"""Turns a jaxpr into a graph: inlines calls and definitions, and merges duplicates."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.extend import core

from shardwise import _compat

from ..parameters import read_by
from ..rules import RULES
from .complex_constants import shortcut
from .definitions import Definition, define, error_callback
from .nodes import Graph, Node, Var
from .simplify import fuse_multiply_adds, remove_dead_code
from .tracing import trace
from .updates import branch_on_updates

_COMMUTATIVE = {"add", "mul"}


def _variable(aval: Any) -> Var:
    # A float0 holds nothing, so any dtype serves.
    dtype = np.dtype(bool) if aval.dtype == jax.dtypes.float0 else aval.dtype
    return Var(tuple(map(int, aval.shape)), dtype)


class _Flattener:
    """Collects the nodes of one graph."""

    def __init__(self, exact: bool, constants: dict[Any, Var]) -> None:
        self.exact = exact
        self.constants = constants
        self.nodes: list[Node] = []
        self.seen: dict[Any, list[Var]] = {}

    def constant(self, value: Any, aval: Any) -> Var:
        var = _variable(aval)
        if _compat.is_key_dtype(aval.dtype):
            var.const = _compat.key_words(value)
        elif aval.dtype == jax.dtypes.float0:
            var.const = np.zeros(var.shape, bool)
        else:
            var.const = np.asarray(value).astype(var.dtype)
        key = (var.shape, var.dtype, var.const.tobytes())
        return self.constants.setdefault(key, var)

    def inline(
        self, closed: Any, args: Sequence[Var], until: core.JaxprEqn | None = None
    ) -> list[Var]:
        """A jaxpr's results, or else the operands of its equation `until`."""
        jaxpr, consts = _compat.open_jaxpr(closed)
        if len(args) == len(jaxpr.invars):
            pairs = zip(consts, jaxpr.constvars, strict=True)
            args = [*(self.constant(value, var.aval) for value, var in pairs), *args]
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True))

        def read(atoms: Sequence[Any]) -> list[Var]:
            return [
                self.constant(a.val, a.aval) if type(a) is core.Literal else env[a]
                for a in atoms
            ]

        for eqn in jaxpr.eqns:
            if eqn is until:
                return read(eqn.invars)
            definition = define(eqn)
            convert = getattr(self, f"_{definition.kind}")
            env.update(zip(eqn.outvars, convert(eqn, definition, read(eqn.invars))))
        return read(jaxpr.outvars)

    def body(self, jaxpr: Any, free: list[Var], ins: list[Var]) -> Graph:
        inner = _Flattener(self.exact, self.constants)
        return Graph(list(ins), inner.nodes, inner.inline(jaxpr, free + ins))

    def _node(
        self,
        name: str,
        eqn: core.JaxprEqn,
        ins: list[Var],
        params: dict[str, Any],
        bodies: Sequence[Graph] = (),
    ) -> list[Var]:
        outs = [_variable(v.aval) for v in eqn.outvars]
        if not bodies:
            operands = sorted(ins, key=id) if name in _COMMUTATIVE else ins
            types = [(v.shape, v.dtype) for v in outs]
            try:
                key = (name, *operands, *params.items(), *types)
                if (earlier := self.seen.setdefault(key, outs)) is not outs:
                    return earlier
            except TypeError:  # A parameter cannot be hashed.
                pass
        self.nodes.append(Node(name, ins, list(outs), params, list(bodies), self.exact))
        return outs

    # One method for each kind of definition.

    def _identity(self, eqn: Any, how: Definition, ins: list[Var]) -> list[Var]:
        return ins

    def _call(self, eqn: Any, how: Definition, ins: list[Var]) -> list[Var]:
        return self.inline(how.jaxprs[0], ins[how.skipped :])

    def _rule(self, eqn: Any, how: Definition, ins: list[Var]) -> list[Var]:
        name = eqn.primitive.name
        params = read_by(RULES[name].function, eqn.params)
        if name in ("select_n", "select_if_vmap") and len(set(ins[1:])) == 1:
            return ins[1:2]
        if name == "convert_element_type" and ins[0].dtype == eqn.params["new_dtype"]:
            return ins
        if how.jaxprs:
            params = params | {"update_jaxpr": _function(how.jaxprs[0])}
        outs = self._node(name, eqn, ins, params)
        if name == "broadcast_in_dim":
            (x,) = ins
            outs[0].fill = x if x.const is not None and not x.shape else x.fill
        return outs

    def _scalar(self, eqn: Any, how: Definition, ins: list[Var]) -> list[Var]:
        (jaxpr,), out = how.jaxprs, _variable(eqn.outvars[0].aval)
        if short := shortcut(eqn.primitive.name, ins, out):
            function, ins = short
            jaxpr = trace(function, tuple(((), v.dtype, False) for v in ins), {})
        return self._node(how.kind, eqn, ins, {"function": _function(jaxpr)})

    _draw = _scalar

    def _guard(self, eqn: Any, how: Definition, ins: list[Var]) -> list[Var]:
        failing = eqn.params["branches"][1]
        callback = error_callback(failing)
        assert callback
        (detail,) = self.inline(failing, ins[1:], until=callback)
        passed = self._call(eqn, how, ins)
        params = {"callback": _compat.callback_function(callback)}
        return self._node("guard", eqn, [ins[0], detail, *passed], params)

    def _cond(self, eqn: Any, how: Definition, ins: list[Var]) -> list[Var]:
        bodies = [self.body(branch, ins[1:], []) for branch in how.jaxprs]
        return self._node("cond", eqn, ins[:1], {}, bodies)

    def _scan(self, eqn: Any, how: Definition, ins: list[Var]) -> list[Var]:
        consts, carries = _compat.scan_counts(eqn.params)
        inner = _compat.open_jaxpr(how.jaxprs[0])[0].invars[consts:]
        body = self.body(
            how.jaxprs[0], ins[:consts], [_variable(v.aval) for v in inner]
        )
        length, reverse = int(eqn.params["length"]), eqn.params["reverse"]
        params = {"length": length, "reverse": reverse, "carries": carries}
        return self._node("scan", eqn, ins[consts:], params, [body])

    def _while(self, eqn: Any, how: Definition, ins: list[Var]) -> list[Var]:
        middle = eqn.params["cond_nconsts"]
        end = middle + eqn.params["body_nconsts"]
        carries = [Var(v.shape, v.dtype) for v in ins[end:]]
        test = self.body(how.jaxprs[0], ins[:middle], carries)
        step = self.body(how.jaxprs[1], ins[middle:end], carries)
        return self._node("while", eqn, ins[end:], {}, [test, step])


def _flatten(closed: Any, binders: Sequence[Any], exact: bool) -> Graph:
    graph = _Flattener(exact, {}).body(closed, [], [_variable(v.aval) for v in binders])
    remove_dead_code(graph)
    return graph


@lru_cache(maxsize=1024)
def _function(closed: Any) -> Graph:
    return _flatten(closed, _compat.open_jaxpr(closed)[0].invars, exact=True)


def flatten(jaxpr: core.Jaxpr, known: Sequence[tuple[int, bytes]] = ()) -> Graph:
    """A member's graph. Its first inputs stand for the jaxpr's constants.

    `known` gives the positions and data of inputs to compile in.
    """
    graph = _flatten(jaxpr, [*jaxpr.constvars, *jaxpr.invars], exact=False)
    for position, data in known:
        var = graph.ins[position]
        var.const = np.frombuffer(data, var.dtype).reshape(var.shape)
    branch_on_updates(graph)
    fuse_multiply_adds(graph)
    return graph
