import functools
import subprocess

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import lineax
import numpy as np
import pytest
from jax.experimental import io_callback, sparse
from jax.extend.core import Primitive
from support.runs import python

import shardwise as sw
from shardwise._run.tracing.digest import identify


def identity(f):
    return identify(jax.make_jaxpr(f)(1.0))


def digest(f):
    found = identity(f)
    assert found.unproven == ()
    return found.digest


def with_own_solver(c):
    class Scaling(lineax.Diagonal):
        def compute(self, state, vector, options):
            return c * vector, lineax.RESULTS.successful, {}

    def solve(x):
        operator = lineax.DiagonalLinearOperator(x[None])
        return lineax.linear_solve(operator, x[None], Scaling()).value

    return solve


def with_custom_jvp(c):
    f = jax.custom_jvp(lambda x: x * c)
    f.defjvps(lambda t, *_: t)
    return f


def long_table(c):
    table = np.zeros(5000, np.float32)
    table[2500] = c
    return table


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
    "reduction": lambda c: (
        lambda x: jax.lax.reduce(
            x[None], 0.0, (lambda a, b: a + b, lambda a, b: a * b)[c - 1], (0,)
        )
    ),
    "custom_root": lambda c: (
        lambda x: jax.lax.custom_root(
            lambda y: y - x, x, lambda f, y: c * y, lambda g, y: y
        )
    ),
    "inner ensemble": lambda c: lambda x: sw.ensemble(lambda y: c * y)(x[None]),
    "sampler": lambda c: lambda x: sw.random.normal(jr.key(0), (4096 * c,)),
    "linear solver": with_own_solver,
    "linear solver under vmap": lambda c: (
        lambda x: jax.vmap(with_own_solver(c))(x[None])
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


def with_rule(x):
    return jax.custom_batching.sequential_vmap(jnp.sin)(x)


def with_primitive(x):
    foreign = Primitive("sin")
    foreign.def_abstract_eval(lambda aval: aval)
    return foreign.bind(x)


def with_generator(x):
    impl = jax.extend.random.define_prng_impl(
        key_shape=(1,),
        seed=lambda seed: jnp.zeros(1, np.uint32),
        split=None,
        random_bits=lambda key, width, shape: jnp.zeros(shape, np.uint32),
        fold_in=None,
    )
    return jr.bits(jr.key(0, impl=impl))


UNTRACED = [
    (lambda x: jax.pure_callback(np.sin, x, x), "host callback"),
    (lambda x: io_callback(np.sin, x, x), "host callback"),
    (with_rule, "custom_vmap"),
    (lambda x: jax.jvp(with_rule, (x,), (x,)), "custom_vmap"),
    (with_primitive, "primitive `sin`"),
    (lambda x: jax.ffi.ffi_call("target", x)(x), "FFI"),
    (with_generator, "generator"),
]


@pytest.mark.parametrize(("f", "what"), UNTRACED)
def test_code_that_is_not_traced_is_unproven_at_any_depth(f, what):
    def nested(x):
        return jax.lax.scan(lambda c, _: (c, jax.jit(f)(c)), x, length=2)[1]

    assert what in " ".join(identity(nested).unproven)


def reporting(x):
    io_callback(float, x, x)
    jax.debug.callback(print, x)
    return eqx.error_if(x, x < 0, "negative")


def with_meter(x):
    term, meter = diffrax.ODETerm(lambda t, y, _: -y), diffrax.TextProgressMeter()
    solution = diffrax.diffeqsolve(
        term, diffrax.Euler(), 0, 1, 0.5, x, progress_meter=meter
    )
    return solution.ys


def with_many_parameters(x):
    a = x * jnp.eye(3)
    return (
        jnp.linalg.solve(a, a[0].at[1].apply(jnp.sin)),
        jnp.dot(a, jnp.fft.fft(a).real, precision="F32_F32_F32"),
        jax.lax.exp(x, accuracy=jax.lax.Tolerance(atol=1e-3)),
        sparse.BCOO.fromdense(a, nse=3) @ jnp.convolve(a[0], a[1], "same"),
        jax.device_put(jax.checkpoint(jnp.sort)(a), jax.devices()[0]),
        jr.poisson(jr.PRNGKey(0), x),
    )


@pytest.mark.parametrize("f", [reporting, with_meter, with_many_parameters])
def test_what_cannot_change_a_row_unseen_is_proven(f):
    assert identity(f).unproven == ()


def test_a_setting_that_changes_draws_counts():
    f = lambda x: jr.bits(jr.key(0), (2,))
    before = digest(f)
    with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable):
        assert digest(f) != before


SOLVERS = """
import jax, jax.random as jr, optimistix, shardwise as sw
from shardwise._run.tracing.digest import identify

def member(rate):
    newton = optimistix.Newton(1e-3, 1e-3)
    root = optimistix.root_find(lambda y, _: y**2 - rate, newton, 1.0).value
    total = sw.ensemble(jax.numpy.cumsum)(root[None, None])
    total += sw.random.normal(jr.key(0), (4096,))
    total, _ = jax.lax.scan(lambda x, _: (2 * x, x), total, length=3)
    return jax.nn.relu(total) + jr.gamma(jr.key(0), rate)

digest = identify(jax.make_jaxpr(member)(1.0)).digest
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

        return identify(jax.make_jaxpr(draw)(jax.random.key(0))).digest

    assert digest_with(True) != digest_with(False)
