"""The interpreter, the views, dataflow and editing, against Python and JAX itself."""

import operator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from shardwise._jaxpr import control, editing, interpreter, nesting
from shardwise._jaxpr.dataflow import Flow
from shardwise._jaxpr.guards import error_callback

WEIGHTS = np.float32([1, 2, 4])
ARGS = tuple(np.float32([0.5, 1.25, 2, 3]))


def last(closed, name):
    return [eqn for eqn in closed.eqns if eqn.primitive.name == name][-1]


def operands_of(f, name):
    """An equation of `f`, and the values that it is given when `f` is run."""
    closed, seen = jax.make_jaxpr(f)(*ARGS), {}

    def rule(eqn, args):
        seen[id(eqn)] = args
        return interpreter.bind(eqn, args)

    interpreter.evaluate(closed, ARGS, rule)
    return last(closed, name), seen[id(last(closed, name))]


def test_interpret_works_on_values_that_are_not_arrays():
    closed = jax.make_jaxpr(lambda x, y: (x * y + 2, y))(1.0, 1.0)
    rule = interpreter.by_primitive(
        {"mul": lambda eqn, args: [" * ".join(args)]},
        lambda eqn, args: [f"{eqn.primitive.name}({', '.join(args)})"],
    )
    texts = interpreter.interpret(closed, "xy", rule, lambda _, x: str(float(x)))
    assert texts == ["add(x * y, 2.0)", "y"]


def test_restage_applies_a_rule_and_keeps_the_constants():
    closed = jax.make_jaxpr(lambda x: jnp.sin(x * WEIGHTS))(ARGS[0])
    rules = {"sin": lambda eqn, args: [jnp.cos(*args)]}
    new = interpreter.restage(closed, interpreter.by_primitive(rules, interpreter.bind))
    (result,) = interpreter.run_jaxpr(new, ARGS[1])
    assert_allclose(result, np.cos(ARGS[1] * WEIGHTS), rtol=1e-6)


def test_view_of_a_while_loop_runs_as_the_loop_does():
    def f(x, limit, step, _):
        return lax.while_loop(lambda x: x < 4 * limit, lambda x: x + step, x)

    eqn, operands = operands_of(f, "while")
    test, body, test_consts, body_consts, carry = control.view_while(
        eqn.params, operands
    )
    while interpreter.run_jaxpr(test, *test_consts, *carry)[0]:
        carry = interpreter.run_jaxpr(body, *body_consts, *carry)
    assert carry == [6.5]


def test_view_of_a_scan_runs_as_the_scan_does():
    def f(x, factor, *_):
        return lax.scan(lambda c, w: (c * factor + w, c), x, WEIGHTS, reverse=True)

    eqn, operands = operands_of(f, "scan")
    body, length, reverse, consts, carry, xs = control.view_scan(eqn.params, operands)
    assert (length, reverse) == (3, True)
    for row in zip(*(x[::-1] for x in xs)):
        *carry, _ = interpreter.run_jaxpr(body, *consts, *carry, *row)
    assert carry == [((0.5 * 1.25 + 4) * 1.25 + 2) * 1.25 + 1]


def test_view_of_a_cond_picks_the_branch_that_runs():
    f = lambda x, y, i, _: lax.switch(i.astype(int), [jnp.add] * 2 + [lax.sub], x, y)
    eqn, operands = operands_of(f, "cond")
    branches, _, which, operands = control.view_cond(eqn.params, operands)
    assert interpreter.run_jaxpr(branches[which], *operands) == [-0.75]


@pytest.mark.parametrize(
    ("wrap", "rules"),
    [
        (jax.jit, control.Rules.NONE),
        (jax.checkpoint, control.Rules.NONE),
        (jax.custom_jvp, control.Rules.DERIVATIVE),
        (jax.custom_batching.sequential_vmap, control.Rules.BATCHING),
    ],
)
def test_call_is_opened_only_by_those_who_can_lose_its_rules(wrap, rules):
    f = wrap(lambda x: -x)
    if isinstance(f, jax.custom_jvp):
        f.defjvps(lambda t, *_: t)
    (eqn,) = jax.make_jaxpr(f)(ARGS[0]).eqns
    assert interpreter.run_jaxpr(control.callee(eqn, rules), ARGS[0]) == [-0.5]
    assert (control.callee(eqn, ~rules) is None) == bool(rules)


def passed_along(a, b, c, d):
    step = lambda carry, _: ((carry[1], carry[2], carry[2]), carry[0])
    carry, stacked = lax.scan(step, (a, b, c), length=5)
    return stacked.sum(), carry[2], d


def counted(a, b, c, d):
    test = lambda state: state[0] < 3 * b
    return *lax.while_loop(test, lambda s: (s[0] + 1, s[1] + 1), (a, c)), jax.jit(abs)(
        d
    )


def chosen(a, b, c, d):
    return *lax.cond(a > 1, lambda: (b, d), lambda: (c, -d)), 1.0


class Tags(Flow):
    nothing = frozenset()


@pytest.mark.parametrize("f", [passed_along, counted, chosen])
def test_flow_finds_the_inputs_that_can_change_each_result(f):
    run, other = jax.jit(f), tuple(x + 1.5 for x in ARGS)
    expected = [set() for _ in run(*ARGS)]
    for base, moved in ((ARGS, other), (other, ARGS)):
        for i in range(len(base)):
            results = run(*base[:i], moved[i], *base[i + 1 :])
            for tags, differs in zip(expected, map(operator.ne, results, run(*base))):
                tags.update([i] if differs else [])
    ins = [frozenset({i}) for i in range(len(ARGS))]
    assert Tags().jaxpr(jax.make_jaxpr(f)(*ARGS), ins, frozenset()) == expected


def test_prune_keeps_what_the_used_results_need():
    f = lambda a, b: (jnp.sin(a) * WEIGHTS[::-1], b * WEIGHTS)
    pruned, kept = editing.prune(jax.make_jaxpr(f)(*ARGS[:2]), (False, True))
    assert (kept, len(pruned.consts)) == ((False, True), 1)
    assert_allclose(interpreter.run_jaxpr(pruned, ARGS[1]), [ARGS[1] * WEIGHTS])


def test_inline_gives_each_call_its_own_variables():
    inner = jax.jit(lambda x: x * WEIGHTS)
    closed = jax.make_jaxpr(jax.jit(lambda x: inner(inner(x)) - inner(x)))(WEIGHTS)
    flat = editing.inline(closed, lambda eqn: True)
    assert nesting.primitives(flat.jaxpr) == {"mul", "sub"}
    assert_allclose(interpreter.run_jaxpr(flat, WEIGHTS), [WEIGHTS**3 - WEIGHTS**2])


def test_map_equations_reaches_any_depth_and_spares_what_it_leaves():
    f = lambda x: lax.fori_loop(0, 2, lambda _, x: jax.jit(lax.sin)(x), x)
    closed = jax.make_jaxpr(f)(ARGS[0])
    swap = lambda e: e.replace(primitive=lax.cos_p) if e.primitive is lax.sin_p else e
    (result,) = interpreter.run_jaxpr(editing.map_equations(closed, swap), ARGS[0])
    assert_allclose(result, np.cos(np.cos(0.5)), rtol=1e-6)
    assert editing.map_equations(closed, lambda eqn: eqn) is closed


def test_only_the_callback_of_error_if_is_a_guard():
    def raises(x):
        return x

    def guards(f):
        conds = nesting.find(jax.make_jaxpr(f)(ARGS[0]).jaxpr, {"cond"})
        return [bool(error_callback(b)) for e in conds for b in e.params["branches"]]

    assert guards(lambda x: eqx.error_if(x, x < 0, "negative")) == [False, True]
    own = lambda x: jax.pure_callback(raises, x, x)
    assert guards(lambda x: lax.cond(x < 0, own, abs, x)) == [False, False]
