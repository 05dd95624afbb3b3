"""Turns a jaxpr into a graph: inlines calls and definitions, and merges duplicates."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import takewhile

import jax
import numpy as np
from jax.extend import core
from jax.extend.core import JaxprEqn

from shardwise import _compat
from shardwise._jaxpr.control import view_cond, view_scan, view_while
from shardwise._jaxpr.editing import build
from shardwise._jaxpr.guards import error_callback
from shardwise._jaxpr.interpreter import interpret
from shardwise._jaxpr.nesting import constants_of, opened
from shardwise._jaxpr.types import AnyJaxpr, Atom, Params, aval_of, is_key

from .definitions import Definition, Kind, define
from .host import attend_p
from .nodes import SELECTS, Graph, Node, Var
from .rewrites.complex_constants import shortcut
from .rewrites.dead_code import remove_dead_code
from .rewrites.multiply_adds import fuse_multiply_adds
from .rewrites.observers import mark_observers
from .rewrites.related_calls import Function, share_related_calls
from .rewrites.triangles import use_triangles
from .rewrites.updates import branch_on_updates
from .tracing import is_hashable, trace

_COMMUTATIVE = {"add", "mul"}


def _variable(atom: Atom) -> Var:
    aval = aval_of(atom)
    # A float0 holds nothing, so any dtype serves.
    dtype = np.dtype(bool) if aval.dtype == jax.dtypes.float0 else aval.dtype
    return Var(tuple(map(int, aval.shape)), dtype)


def _exactly(value: object) -> object:
    """A parameter as a key. As numbers, 0.0 and -0.0 would be the same one."""
    return repr(value) if isinstance(value, float | complex | np.inexact) else value


def _calls(graph: Graph) -> bool:
    return any(node.calls for node in graph.nodes)


class _Flattener:
    """Collects the nodes of one graph. Nested graphs share its `constants`."""

    def __init__(
        self, exact: bool, constants: dict[Hashable, Var], attended: bool = False
    ) -> None:
        self.exact, self.attended = exact, attended
        self.constants = constants
        self.nodes: list[Node] = []
        self.seen: dict[Hashable, list[Var]] = {}

    def constant(self, atom: Atom, value: object) -> Var:
        var = _variable(atom)
        if is_key(atom.aval):
            var.const = _compat.key_words(value)
        elif aval_of(atom).dtype == jax.dtypes.float0:
            var.const = np.zeros(var.shape, bool)
        else:
            var.const = np.asarray(value).astype(var.dtype)
        # Equal constants must be one variable, for the nodes that read them to merge.
        key = (var.shape, var.dtype, var.const.tobytes())
        return self.constants.setdefault(key, var)

    def equation(self, eqn: JaxprEqn, ins: list[Var]) -> list[Var]:
        how = define(eqn)
        return _CONVERSIONS[how.kind](self, eqn, how, ins)

    def inline(self, jaxpr: AnyJaxpr, args: Sequence[Var]) -> list[Var]:
        return interpret(jaxpr, args, self.equation, self.constant)

    def body(self, jaxpr: AnyJaxpr, free: list[Var], ins: list[Var]) -> Graph:
        inner = _Flattener(self.exact, self.constants, self.attended)
        return Graph(list(ins), inner.nodes, inner.inline(jaxpr, free + ins))

    def node(
        self,
        name: str,
        eqn: JaxprEqn,
        ins: list[Var],
        params: Params,
        bodies: Sequence[Graph] = (),
    ) -> list[Var]:
        """The results of a new node, or of an earlier one that is the same."""
        outs = list(map(_variable, eqn.outvars))
        operands = sorted(ins, key=id) if name in _COMMUTATIVE else ins
        settings = [(key, _exactly(value)) for key, value in params.items()]
        key = (name, *operands, *settings, *((v.shape, v.dtype) for v in outs))
        if not bodies and is_hashable(key):
            if key in self.seen:
                return self.seen[key]
            self.seen[key] = outs
        node = Node(name, ins, list(outs), params, list(bodies), self.exact)
        node.calls = self.attended and any(map(_calls, bodies))
        self.nodes.append(node)
        return outs


def _call(f: _Flattener, eqn: JaxprEqn, how: Definition, ins: list[Var]) -> list[Var]:
    return f.inline(how.jaxprs[0], ins[how.skipped :])


def _rule(f: _Flattener, eqn: JaxprEqn, how: Definition, ins: list[Var]) -> list[Var]:
    name, params = eqn.primitive.name, how.params
    # Either would hide that a loop passes a carry on unchanged, or a product to a sum.
    if name in SELECTS and len(set(ins[1:])) == 1:
        return ins[1:2]
    if name == "convert_element_type" and ins[0].dtype == eqn.params["new_dtype"]:
        return ins
    if how.jaxprs:
        params = {**params, "update_jaxpr": _function(how.jaxprs[0])}
    outs = f.node(name, eqn, ins, params)
    if name == "broadcast_in_dim":
        (x,) = ins
        outs[0].fill = x if x.const is not None and not x.shape else x.fill
    return outs


def _scalar(f: _Flattener, eqn: JaxprEqn, how: Definition, ins: list[Var]) -> list[Var]:
    function = _function(how.jaxprs[0])
    if short := shortcut(eqn.primitive.name, ins, _variable(eqn.outvars[0])):
        function, ins = _compiled(*short), short[1]
    params: dict[str, object] = {"function": function}
    if all(var.kind != "c" for var in ins):  # Rewrites look for real functions by name.
        params["primitive"] = eqn.primitive.name
    return f.node("scalar", eqn, ins, params)


def _draw(f: _Flattener, eqn: JaxprEqn, how: Definition, ins: list[Var]) -> list[Var]:
    return f.node("draw", eqn, ins, {"function": _function(how.jaxprs[0])})


def _guard(f: _Flattener, eqn: JaxprEqn, how: Definition, ins: list[Var]) -> list[Var]:
    (_, failing), _, which, operands = view_cond(eqn.params, ins)
    callback, branch = error_callback(failing), opened(failing)
    assert callback
    # The callback's operand picks the message, so the branch is run up to there.
    before = list(takewhile(lambda other: other is not callback, branch.eqns))
    start = build(branch, constants_of(failing), branch.invars, before, callback.invars)
    (detail,) = f.inline(start, operands)
    params = {"callback": _compat.callback_function(callback)}
    return f.node("guard", eqn, [which, detail, *_call(f, eqn, how, ins)], params)


def _host(f: _Flattener, eqn: JaxprEqn, how: Definition, ins: list[Var]) -> list[Var]:
    f.attended |= eqn.primitive is attend_p
    outs = list(map(_variable, eqn.outvars))
    # Two equal calls are both made.
    f.nodes.append(Node(eqn.primitive.name, ins, outs, how.params, calls=f.attended))
    return list(outs)


def _cond(f: _Flattener, eqn: JaxprEqn, how: Definition, ins: list[Var]) -> list[Var]:
    branches, _, which, operands = view_cond(eqn.params, ins)
    bodies = [f.body(branch, operands, []) for branch in branches]
    # In a math function, a branch with nothing on its other side is for rare arguments.
    rare = f.exact and len(bodies) == 2 and not bodies[0].nodes
    return f.node("cond", eqn, [which], {"rare": True} if rare else {}, bodies)


def _scan(f: _Flattener, eqn: JaxprEqn, how: Definition, ins: list[Var]) -> list[Var]:
    step, length, reverse, consts, carry, xs = view_scan(eqn.params, ins)
    inner = list(map(_variable, opened(step).invars[len(consts) :]))
    params = {"length": int(length), "reverse": reverse, "carries": len(carry)}
    return f.node("scan", eqn, carry + xs, params, [f.body(step, consts, inner)])


def _while(f: _Flattener, eqn: JaxprEqn, how: Definition, ins: list[Var]) -> list[Var]:
    test, step, test_consts, step_consts, carry = view_while(eqn.params, ins)
    inner = [Var(v.shape, v.dtype) for v in carry]
    bodies = [f.body(test, test_consts, inner), f.body(step, step_consts, inner)]
    return f.node("while", eqn, carry, {"carries": len(carry)}, bodies)


_CONVERSIONS = {
    Kind.IDENTITY: lambda f, eqn, how, ins: ins,
    Kind.CALL: _call,
    Kind.RULE: _rule,
    Kind.SCALAR: _scalar,
    Kind.DRAW: _draw,
    Kind.GUARD: _guard,
    Kind.HOST: _host,
    Kind.COND: _cond,
    Kind.SCAN: _scan,
    Kind.WHILE: _while,
}


@lru_cache(maxsize=1024)
def _function(jaxpr: AnyJaxpr) -> Graph:
    """A function of scalars. Equal ones must be one graph, for their nodes to merge."""
    ins = list(map(_variable, opened(jaxpr).invars))
    graph = _Flattener(True, {}).body(jaxpr, [], ins)
    remove_dead_code(graph)
    return graph


def _compiled(function: Function, operands: Sequence[Var]) -> Graph:
    return _function(trace(function, tuple(((), v.dtype, False) for v in operands), {}))


def flatten(jaxpr: core.Jaxpr, known: Sequence[tuple[int, bytes]] = ()) -> Graph:
    """A member's graph. Its first inputs stand for the jaxpr's constants.

    `known` gives the positions and data of inputs to compile in.
    """
    f = _Flattener(False, {})
    ins = {var: _variable(var) for var in (*jaxpr.constvars, *jaxpr.invars)}

    def constant(atom: Atom, value: object) -> Var:
        return f.constant(atom, value) if isinstance(atom, core.Literal) else ins[atom]

    outs = interpret(jaxpr, [ins[var] for var in jaxpr.invars], f.equation, constant)
    graph = Graph(list(ins.values()), f.nodes, outs)
    # Before the rewrites, which count each variable's readers.
    remove_dead_code(graph)
    mark_observers(graph)
    # Before any input is known, since that depends on the caller and this sets bits.
    share_related_calls(graph, _compiled)
    use_triangles(graph)
    for position, data in known:
        var = graph.ins[position]
        var.const = np.frombuffer(data, var.dtype).reshape(var.shape)
    branch_on_updates(graph)
    fuse_multiply_adds(graph)
    return graph
