"""Calls, which are inlined."""

from jax.extend.core import JaxprEqn

from shardwise._jaxpr.control import BODY_NAMES, CALLS, Rules, callee

from ...registry import Advice, Unsupported, among, harmless, structure
from ..definitions import Definition, Kind

_DERIVATIVE = "num_consts", "symbolic_zeros"
# The parameters that say nothing of a call's results. Derivatives have been taken by
# the time that it is compiled.
_HARMLESS = {
    "jit": harmless(
        *("inline", "keep_unused", "donated_invars", "ctx_mesh"),
        *("in_shardings", "out_shardings", "in_layouts", "out_layouts"),
        compiler_options_kvs=among(()),
    ),
    "remat2": harmless("prevent_cse", "differentiated", "policy"),
    "checkpoint": harmless("prevent_cse", "differentiated", "policy"),
    "custom_jvp_call": harmless(*_DERIVATIVE, "jvp_jaxpr_fun"),
    "custom_vjp_call": harmless(*_DERIVATIVE, "fwd_jaxpr_thunk", "bwd", "out_trees"),
    "custom_vmap_call": harmless("rule", "in_tree", "out_tree"),
    "composite": harmless("attributes", "version"),
}
# Lanes would run the function itself, and its rule may compute something else.
_HAS_OWN_BATCHING = Advice(lambda *_: "it has a rule of its own for vmap")


def _call(eqn: JaxprEqn) -> Definition:
    if (body := callee(eqn, losing=Rules.ALL)) is None:
        raise Unsupported("it holds no jaxpr")
    return Definition(Kind.CALL, (body,))


for _name, _rules in CALLS.items():
    structure(
        _name,
        accepts={**harmless("name", *BODY_NAMES), **_HARMLESS.get(_name, {})},
        advice=_HAS_OWN_BATCHING if Rules.BATCHING in _rules else None,
    )(_call)
