import functools
import pathlib
import subprocess
import types

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pandas
import pytest
from support.runs import python

from shardwise._run.digest import function_digest


def digest(f):
    return function_digest(jax.make_jaxpr(f)(1.0))


def on_host(f):
    return lambda x: jax.pure_callback(f, x, x)


def with_custom_jvp(c):
    f = jax.custom_jvp(lambda x: x * c)
    f.defjvps(lambda t, *_: t)
    return f


def long_table(c):
    table = np.zeros(5000, np.float32)
    table[2500] = c
    return table


def reading(make):
    def family(c):
        state = make(c)
        return on_host(lambda x: state)

    return family


def script(source):
    """A callback from a script, which may import the user's own module `config`."""

    def family(c):
        config = types.ModuleType("config")
        vars(config).update(__file__="config.py", RATE=c)
        names = {"__name__": "__main__", "config": config, "c": c, "np": np}
        exec(source, names)
        return on_host(names["f"])

    return family


FAMILIES = {
    "scalar": lambda c: lambda x: x * (1 + c * 2e-7),
    "signed zero": lambda c: lambda x: x * (0.0, -0.0)[c - 1],
    "array": lambda c: lambda x: x * long_table(c),
    "array under jit": lambda c: jax.jit(lambda x: x * jnp.asarray(long_table(c))),
    "key": lambda c: functools.partial(lambda k, x: x * jr.normal(k), jr.key(c)),
    "generator": lambda c: lambda x: jr.bits(jr.key(0, impl=f"philox{2 * c}x32")),
    "primitive": lambda c: (jnp.sin, jnp.cos)[c - 1],
    "wiring": lambda c: lambda x: jnp.subtract(*(x, x * x)[:: 3 - 2 * c]),
    "parameter": lambda c: lambda x: x ** (c + 2),
    "trip count": lambda c: lambda x: jax.lax.fori_loop(0, c, lambda _, y: y * y, x),
    "branch": lambda c: lambda x: jax.lax.cond(x > 0, lambda: x, lambda: x + c),
    "custom_jvp": with_custom_jvp,
    "callback's closure": lambda c: on_host(lambda x: x * c),
    "callback's default": lambda c: on_host(lambda x, c=c: x * c),
    "callback's partial": lambda c: on_host(functools.partial(np.multiply, c)),
    "callback's code": lambda c: on_host((lambda x: x + 1, lambda x: x - 1)[c - 1]),
    "callback's ufunc": lambda c: on_host((np.sin, np.cos)[c - 1]),
    "callback's dictionary": reading(lambda c: {"rates": [0, c]}),
    "callback's object": reading(lambda c: types.SimpleNamespace(rate=c)),
    "callback's path": reading(lambda c: pathlib.Path(f"{c}.csv")),
    "callback's table": reading(lambda c: pandas.DataFrame({"a": long_table(c)})),
    "callback's bound method": reading(lambda c: {"rate": c}.get),
    "callback's keyword": lambda c: on_host(functools.partial(np.dot, b=[c])),
    "callback's global": script("RATES = [c]\ndef f(x): return RATES"),
    "callback's import": script("g = (np.sum, np.prod)[c - 1]\ndef f(x): return g(x)"),
    "callback's module": script("def f(x): return config.RATE"),
    "callback's class": script(
        "class A: rate = c\nclass B(A): pass\ndef f(x): return B().rate"
    ),
}


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_the_digest_changes_only_with_the_computation(family):
    assert digest(family(1)) == digest(family(1)) != digest(family(2))


def test_names_and_prints_do_not_count():
    def printing(y):
        jax.debug.print("{}", 2 * y)
        return y + 1

    assert digest(jax.jit(printing)) == digest(jax.jit(lambda x: x + 1))


def test_a_global_that_shares_an_attributes_name_does_not_count():
    family = script("real = c\ndef f(x): return x.real")
    assert digest(family(1)) == digest(family(2))


def test_a_setting_that_changes_draws_counts():
    f = lambda x: jr.bits(jr.key(0), (2,))
    before = digest(f)
    with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable):
        assert digest(f) != before


SOLVERS = """
import jax, jax.random as jr, numpy as np, optimistix
from shardwise._run.digest import function_digest

NAMES = {"a", "b", "c"}

def member(rate):
    newton = optimistix.Newton(1e-3, 1e-3)
    root = optimistix.root_find(lambda y, _: y**2 - rate, newton, 1.0).value
    total = jax.pure_callback(lambda y: np.sum(y) + len(NAMES), rate, root)
    return jax.nn.relu(total) + jr.gamma(jr.key(0), rate)

digest = function_digest(jax.make_jaxpr(member)(1.0))
"""


def test_a_solvers_digest_is_the_same_in_another_process():
    options = {"env": {"PYTHONHASHSEED": "7"}, "stdout": subprocess.PIPE}
    with python(SOLVERS + "print(digest)", **options) as other:
        here = {"__name__": "elsewhere"}
        exec(SOLVERS, here)
        assert other.communicate(timeout=300)[0].strip() == here["digest"]


def test_a_threefry_setting_inside_the_function_counts():
    def digest_with(partitionable):
        def draw(key):
            with jax.threefry_partitionable(partitionable):
                return jax.random.bits(key, (4,))

        return function_digest(jax.make_jaxpr(draw)(jax.random.key(0)))

    assert digest_with(True) != digest_with(False)
