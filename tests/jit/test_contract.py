"""`sw.jit` takes what `jax.jit` takes, and does what it does."""

import functools
import gc
import inspect
import pickle
import weakref

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback
from support.compiling import unoptimised  # noqa: F401
from support.ensembles import assert_close
from support.programs import X, eagerly, has_kernel, rollout  # noqa: F401

import shardwise as sw

pytestmark = pytest.mark.usefixtures("eagerly")


@functools.cache
def expected():
    return np.asarray(jax.jit(rollout)(X))


def test_it_has_the_signature_of_jax_jit():
    ours, theirs = (inspect.signature(m.jit).parameters.values() for m in (sw, jax))
    *ours, added = ours
    assert added.name == "progress"
    assert [(p.name, p.kind) for p in ours] == [(p.name, p.kind) for p in theirs]
    assert [p.default for p in ours][1:] == [p.default for p in theirs][1:]


def test_it_runs_a_kernel_and_has_the_stages_of_jax_jit():
    f = sw.jit(rollout)
    assert has_kernel(f, X)
    assert_close(f(X), expected())
    assert_close(f.trace(X).lower().compile()(X), expected())
    assert f.eval_shape(X) == jax.jit(rollout).eval_shape(X)


def test_static_arguments_go_by_number_or_name_and_may_be_keywords():
    @sw.jit(static_argnums=[1], static_argnames=iter(["op"]))
    def f(x, copies, *, op, shift):
        return {"y": [getattr(jnp, op)(x) + shift] * copies, "none": None}

    wanted = {"y": [np.abs(X) + 1] * 2, "none": None}
    assert_close(f(X, 2, op="abs", shift=1), wanted)
    by_name = sw.jit(lambda x, n: x[:n], static_argnames="n")
    assert by_name(X, 2).shape == by_name(n=2, x=X).shape == (2, 3)


@pytest.mark.parametrize("how", [{"donate_argnums": 0}, {"donate_argnames": "x"}])
def test_a_donated_argument_is_given_up(how):
    x = jnp.array(X)
    assert_close(sw.jit(rollout, **how)(x), expected())
    assert x.is_deleted()


def test_it_keeps_the_functions_name_and_works_as_a_method():
    class Model:
        rate = 0.5

        @sw.jit(static_argnums=0)
        def step(self, x):
            """One step."""
            return rollout(x, self.rate)

    assert_close(Model().step(X), expected())
    assert Model.step.explain(Model(), X).regions
    assert (Model.step.__name__, Model.step.__doc__) == ("step", "One step.")
    assert sw.jit(rollout).__wrapped__ is rollout
    assert inspect.signature(sw.jit(rollout)) == inspect.signature(rollout)


def test_types_are_kept_weak_types_keys_and_float0_too():
    def f(number, key, nothing, empty):
        return number * 2, jr.split(key), nothing, empty + 1, 3, X[0, 0] * number

    args = 1.5, jr.key(0), np.zeros(2, jax.dtypes.float0), np.zeros((0, 2), np.int32)
    ours, theirs = sw.jit(f)(*args), jax.jit(f)(*args)
    assert list(map(jax.typeof, ours)) == list(map(jax.typeof, theirs))
    assert_close(ours[:2] + ours[3:], theirs[:2] + theirs[3:])


def test_it_may_close_over_tracers_and_large_arrays():
    table = np.arange(5000, dtype=np.float32)

    def f(jit, rate):
        return jit(lambda: rollout(X, rate).sum() + (rate * table).mean())()

    assert_close(jax.grad(f, 1)(sw.jit, 0.5), jax.grad(f, 1)(jax.jit, 0.5))


def test_references_may_be_arguments_closed_over_or_its_own():
    total = jax.new_ref(jnp.zeros((8, 3)))

    @sw.jit
    def f(ref):
        own = jax.new_ref(ref[...])
        own[...] = rollout(own[...])
        ref[...] = own[...]
        total[...] += own[...]

    f(ref := jax.new_ref(jnp.array(X)))
    assert_close([ref[...], total[...]], [expected()] * 2)
    assert has_kernel(f, ref)


def test_effects_come_in_their_order_once_each():
    seen = []

    @sw.jit
    def f(x):
        def step(x, i):
            io_callback(lambda i: seen.append(int(i)), None, i, ordered=True)
            x = rollout(x)
            jax.debug.callback(lambda x: seen.append(x.shape), x)
            return x, None

        x = lax.scan(step, x / 9, jnp.arange(3))[0]
        io_callback(lambda: seen.append(9), None, ordered=True)
        return x

    f(X), f(X)
    jax.effects_barrier()
    assert [x for x in seen if x != X.shape] == [0, 1, 2, 9] * 2
    assert seen.count(X.shape) == 6


def test_without_jit_the_function_meets_its_own_arguments():
    f = sw.jit(lambda x: "big" if x > 1 else "small")
    with jax.disable_jit():
        assert f(2) == "big"


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["call", "grad"])
def test_debug_nans_names_the_operation(transform):
    f = transform(sw.jit(lambda x: jnp.sqrt(x).sum()))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="sqrt"):
        f(X)


def test_checkify_sees_inside():
    def f(x):
        checkify.check(x.min() > 0, "least is {}", x.min())
        return rollout(x)

    error, y = checkify.checkify(sw.jit(f))(X)
    assert "least is -1" in error.get()
    assert_close(y, expected())


def test_it_passes_jaxs_strict_checks():
    with (
        jax.checking_leaks(),
        jax.enable_checks(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        y = sw.jit(lambda x: rollout(x) + rollout(x).sum())(X)
    assert_close(y, expected() + expected().sum())


def test_64_bits_are_kept_where_only_the_function_asks_for_them():
    def f(x):
        with jax.enable_x64(True):
            x = x.astype(np.float64)
            return (1e12 * (rollout(x, 1e-12) - x)).astype(np.float32)

    assert_close(sw.jit(f)(X), 3 * np.sin(X) * X.sum(1, keepdims=True), 1e-2)


def test_reused_keys_are_found():
    draw = sw.jit(lambda key: jr.bits(key))
    with jax.debug_key_reuse(True), pytest.raises(jax.errors.KeyReuseError):
        sw.jit(lambda key: draw(key) + draw(key)).trace(jr.key(0))


@pytest.mark.parametrize("shape", ["8, 3", "n, 3"])
def test_an_exported_program_has_no_kernel(shape):
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), X.dtype)
    exported = jax.export.export(sw.jit(rollout))(like)
    assert "@shardwise" not in exported.mlir_module()
    assert_close(exported.call(X), expected())


def test_what_it_adds_to_jax_jit_can_be_pickled():
    # JAX's own part holds a local function, and so needs cloudpickle.
    f = sw.jit(functools.partial(rollout))
    function, explain = pickle.loads(pickle.dumps((f._fun, f.explain)))
    gc.collect()
    assert_close(jax.jit(function)(X), expected())
    assert explain(X).regions


def branches(x, y):
    return x if y + 1 else 0


MISTAKES = {
    "no function": lambda jit: jit(3),
    "no such argument": lambda jit: jit(rollout, static_argnums=5),
    "no such name": lambda jit: jit(rollout, static_argnames="z"),
    "static and donated": lambda jit: jit(rollout, static_argnums=0, donate_argnums=0),
    "no array": lambda jit: jit(rollout)("text"),
    "unhashable": lambda jit: jit(rollout, static_argnums=1)(X, []),
    "too few": lambda jit: jit(rollout)(),
    "bad result": lambda jit: jit(str)(X),
    "branch on a tracer": lambda jit: jit(branches)(1, 2),
    "shapes": lambda jit: jit(rollout)(X, X.T),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_gets_the_error_that_jax_gives(mistake):
    errors = []
    for jit in sw.jit, jax.jit:
        with pytest.raises((TypeError, ValueError)) as caught:
            mistake(jit)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_it_traces_and_compiles_once_until_its_cache_is_cleared():
    traces = []

    def f(x):
        traces.append(x.shape)
        return x + 1

    sw.jit(f)(X)
    gc.collect()
    again = sw.jit(f)
    with jax.no_tracing():
        again(X)
    again.lower(X), again.explain(X), jax.vmap(again)(X[None]), jax.jit(again)(X)
    assert traces == [X.shape]
    again.clear_cache()
    again(X)
    assert traces == [X.shape] * 2


def test_it_keeps_its_function_alive_and_nothing_else_does():
    class Model:
        def step(self, x):
            return x + 1

    model = Model()
    first, second = sw.jit(model.step), sw.jit(model.step)
    alive = weakref.ref(model)
    del model, first
    gc.collect()
    assert_close(second(X), X + 1)
    del second
    gc.collect()
    assert alive() is None
