"""A member calls the host, loops and fails exactly where it would alone."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import diffrax
import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from support.compiling import unoptimised as unoptimised
from support.ensembles import assert_close, mesh_of

import shardwise as sw
from shardwise._ensemble import recording_ensemble
from shardwise._jaxpr.nesting import find
from shardwise._regions.analysis.pools import is_pooled_loop
from shardwise._regions.plan.separation import separated

X = np.float32([3, 0, 1, 4, 2])
# On four devices, five members leave one device part full and one empty.
LAYOUTS = pytest.mark.parametrize(
    "layout",
    [{"mesh": mesh_of(4)}, {"backend": "xla"}],
    ids=["lanes on a mesh", "xla"],
)


class Host:
    """Notes the values that reach it."""

    def __init__(self):
        self.seen = []

    def _note(self, x):
        self.seen.extend(np.ravel(x).tolist())

    def write(self, x):
        io_callback(self._note, None, x)

    def log(self, x):
        jax.debug.callback(self._note, x)

    def ask(self, x):
        answer = lambda x: (self._note(x), x)[1]
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(answer, like, x, vmap_method="expand_dims")

    def take(self):
        jax.effects_barrier()
        seen, self.seen = self.seen, []
        return sorted(seen)


def alone(member, xs=X):
    results = list(map(jax.jit(member), xs))
    return jax.tree.map(lambda *rows: np.stack(rows), *results)


def doubled(x):
    """It ends for positive `x` only."""
    return lax.while_loop(lambda x: ~(x >= 8), lambda x: 2 * x, x)


def positive(x):
    return eqx.error_if(x, x <= 0, "not positive")


def in_loop(host, x):
    def step(y):
        host.write(10 * x + y)
        host.write(-1.0)
        return y + 1

    return lax.while_loop(lambda y: host.ask(y) < x, step, 0.0)


def in_branches(host, x):
    def first(x):
        host.log(-1.0)
        return x

    return lax.switch(x.astype(int) % 3, [first, host.ask, partial(in_loop, host)], x)


def in_equinox_loop(kind, host, x):
    def step(y):
        host.log(10 * x + y)
        return eqx.error_if(y, y >= x, "a false step") + 1

    return eqxi.while_loop(lambda y: y < x, step, 0.0, max_steps=4, kind=kind)


@LAYOUTS
@pytest.mark.parametrize(
    "program",
    [
        in_branches,
        partial(in_equinox_loop, "checkpointed"),
        partial(in_equinox_loop, "bounded"),
    ],
    ids=["branches", "checkpointed", "bounded"],
)
def test_the_host_hears_what_it_would_from_each_member_alone(program, layout):
    host = Host()
    member = partial(program, host)
    expected, heard = alone(member), host.take()
    assert_close(sw.ensemble(member, **layout)(X), expected)
    assert host.take() == heard


def test_an_effect_on_shared_values_happens_once_on_a_mesh():
    calls = []

    def ticket():
        calls.append(None)
        return np.float32(len(calls))

    step = lambda _, x: x + io_callback(ticket, jax.ShapeDtypeStruct((), np.float32))
    member = lambda x: lax.fori_loop(0, 2, step, x)
    assert_close(sw.ensemble(member, mesh=mesh_of(4))(X), X + 3)
    assert len(calls) == 2


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(lambda x: f(x).sum()),
        lambda f: lambda x: jax.vmap(f)(x[None]),
        lambda f: lambda x: lax.map(f, x[None]),
    ],
    ids=["grad", "vmap", "scan"],
)
def test_an_effect_happens_once_under_a_transformation(transform):
    host = Host()

    def taken(x):
        host.log(x)
        return jnp.sin(x)

    member = lambda x: lax.cond(x > 1, taken, jnp.cos, x)
    result = jax.jit(transform(sw.ensemble(member)))(X).block_until_ready()
    assert host.take() == [2, 3, 4]
    assert_close(result, transform(jax.vmap(member))(X))
    host.take()


def test_forward_mode_does_not_repeat_the_effects_of_a_loop():
    host = Host()
    step = jax.jit(lambda y: (host.log(y), 2 * y)[1])
    member = lambda x: lax.while_loop(lambda y: y < 4, step, x + 1)
    tangents = jax.jvp(sw.ensemble(member), (X,), (X,))[1]
    assert_close(tangents, X * np.float32([1, 4, 2, 1, 2]))
    assert host.take() == [1, 2, 2, 3]


def test_the_gradient_of_large_weights_has_no_effect_in_an_untaken_branch():
    host = Host()

    def member(x, w):
        lax.cond(x > 1, host.log, lambda _: None, x)
        return x * (w @ w).sum()

    mapped = sw.ensemble(member, (0, None), backend="xla")
    gradient = jax.grad(lambda w: mapped(X, w).sum())(np.ones((40, 40), np.float32))
    assert_close(gradient, np.full((40, 40), 80 * X.sum()))
    assert host.take() == [2, 3, 4]


@LAYOUTS
def test_a_loop_does_not_run_for_members_that_skip_it(layout):
    slow = lambda x: doubled(x.astype(jnp.bfloat16).astype(float))
    member = lambda x: lax.cond(x > 0, slow, jnp.negative, x)
    mapped = sw.ensemble(member, **layout)
    assert_close(mapped(X), alone(member))
    assert_close(mapped(-X), X)


@LAYOUTS
def test_a_failed_member_stops_at_its_check_and_its_neighbours_go_on(layout):
    host = Host()

    def member(x):
        host.write(x + 100)
        y = doubled(positive(x))
        host.write(y)
        return y

    with pytest.raises(RuntimeError, match="member 1 raised: not positive"):
        sw.ensemble(member, **layout)(X)
    assert host.take() == [8, 8, 8, 12, 100, 101, 102, 103, 104]
    results, failed = recording_ensemble(member, **layout)(X)
    assert_close((results[X > 0], failed), (np.float32([12, 8, 8, 8]), X == 0))


@LAYOUTS
def test_no_member_goes_on_with_a_sum_that_holds_a_failed_one(layout):
    host = Host()

    def member(x):
        total = lax.psum(-jnp.log(positive(x)), "i")
        total = eqx.error_if(total, jnp.isinf(total), "a consequence")
        host.write(x + total)
        return doubled(x / total**2) + doubled(1 / total**2)

    mapped = sw.ensemble(member, axis_name="i", **layout)
    with pytest.raises(RuntimeError, match="member 1 raised: not positive"):
        mapped(X)
    assert host.take() == []
    assert_close(mapped(X + 1), jax.vmap(member, axis_name="i")(X + 1))
    assert len(host.take()) == 2 * len(X)


def test_under_jit_an_error_comes_before_any_use_of_the_results():
    program = jax.jit(lambda x: doubled(sw.ensemble(positive)(x).min()))
    assert program(X + 1) == 8

    def fail():
        with pytest.raises((RuntimeError, ValueError), match="member 1 raised"):
            program(X).block_until_ready()

    # JAX keeps a failed callback's error for its thread's next `effects_barrier`.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(fail).result()


@pytest.mark.parametrize(
    ("backend", "dtype"), [("lanes", float), ("auto", np.float16), ("xla", float)]
)
def test_a_check_that_gives_nan_spoils_only_its_member(backend, dtype):
    def member(x):
        return eqx.error_if(x.astype(dtype), x <= 0, "", on_error="nan").astype(float)

    expected = np.where(X > 0, X, np.nan)
    assert_close(sw.ensemble(member, backend=backend)(X), expected)


def test_a_branch_that_unvmap_steers_sees_its_own_member():
    def member(x):
        some = lax.cond(eqxi.unvmap_any(x > 3), jnp.sin, jnp.cos, x)
        every = lax.cond(eqxi.unvmap_all(x > 1), jnp.sin, jnp.cos, x)
        most = lax.switch(eqxi.unvmap_max(x.astype(int)), [jnp.sin, jnp.cos], x)
        return some, every, most

    assert_close(sw.ensemble(member, backend="xla")(X), alone(member))


def test_a_declared_pool_of_the_users_sees_its_own_member():
    def member(x):
        large = eqxi.nonbatchable(eqxi.unvmap_any(x > 3))
        step = lambda y: lax.cond(large, lambda: y + 3, lambda: y + 2)
        looped = eqxi.while_loop(lambda y: y < 9, step, x, kind="lax")
        start = eqxi.unvmap_max(x.astype(int))
        count = lambda s: (eqxi.nonbatchable(s[0]) + 1, s[1] + 1)
        _, trips = eqxi.while_loop(lambda s: s[0] < 6, count, (start, x), kind="lax")
        return lax.cond(large, jnp.sin, jnp.cos, x), looped, trips

    assert_close(sw.ensemble(member, backend="xla")(X), alone(member))


def test_the_pools_of_diffrax_still_keep_its_loops_in_step():
    def member(rate):
        term = diffrax.ODETerm(lambda t, y, _: -rate * y)
        control = diffrax.PIDController(1e-3, 1e-3)
        arguments = (term, diffrax.Bosh3(), 0, 1, 0.1, 1.0)
        options = {"stepsize_controller": control, "throw": False}
        return diffrax.diffeqsolve(*arguments, **options).ys

    jaxpr = separated(jax.make_jaxpr(member)(1.0), None, "cpu", results=True).jaxpr
    loops = list(find(jaxpr, {"while"}))
    assert len(loops) > 1 and all(map(is_pooled_loop, loops))
    # One pool in the test of each loop, and one that chooses the first stage.
    assert len(list(find(jaxpr, {"unvmap_any"}))) > len(loops)


def test_a_chunk_of_a_run_does_not_show_in_a_result_of_unvmap():
    member = lambda x: x + eqxi.unvmap_max(x.astype(int))
    assert_close(recording_ensemble(member)(X)[0], 2 * X)


def test_printing_a_result_of_unvmap_does_not_change_a_run():
    def member(x):
        most = eqxi.unvmap_max(x.astype(int))
        Host().log(most)
        return x + most + Host().ask(eqxi.unvmap_max(x.astype(int)))

    assert_close(recording_ensemble(member)(X)[0], 3 * X)


@LAYOUTS
def test_no_callback_carries_a_neighbours_value_into_a_member(layout):
    host = Host()

    def member(x):
        large = eqxi.unvmap_any(x > 3)
        host.log(large)
        step = lambda _, y: y + host.ask(eqxi.unvmap_max(y.astype(int)))
        return lax.cond(large, jnp.sin, jnp.cos, x), lax.fori_loop(0, 2, step, x)

    expected, heard = alone(member), host.take()
    assert_close(sw.ensemble(member, **layout)(X), expected)
    assert host.take() == heard


def test_lineax_fails_in_xla_only_for_a_member_that_solves():
    def solve(x):
        operator = lineax.MatrixLinearOperator(x * jnp.eye(2))
        return lineax.linear_solve(operator, jnp.ones(2)).value[0]

    with pytest.raises(RuntimeError, match="member 1 raised"):
        sw.ensemble(solve, backend="xla")(X)
    member = lambda x: lax.cond(x > 0, solve, jnp.negative, x)
    assert_close(sw.ensemble(member, backend="xla")(X), alone(member))


@pytest.mark.parametrize(
    "sealed",
    [
        lambda f, x: lax.custom_linear_solve(lambda v: v, x, lambda _, b: f(b)),
        lambda f, x: lax.platform_dependent(x, cpu=f, default=jnp.sin),
    ],
    ids=["custom solve", "choice by platform"],
)
def test_a_check_or_loop_inside_another_primitive_is_each_members_own(sealed):
    mapped = lambda f: sw.ensemble(partial(sealed, f), backend="xla")(X)
    for f in (positive, doubled):
        guarded = lambda x, f=f: lax.cond(x > 0, f, jnp.negative, x)
        assert_close(mapped(guarded), alone(guarded))
    with pytest.raises(RuntimeError, match="member 1 raised: not positive"):
        mapped(positive)


@pytest.mark.parametrize(
    ("meter", "layout"),
    [
        (diffrax.TextProgressMeter(), {"mesh": mesh_of(4)}),
        (diffrax.TqdmProgressMeter(), {"backend": "xla"}),
    ],
    ids=["text", "tqdm"],
)
def test_diffrax_shows_one_progress_meter_for_all_members(meter, layout, capsys):
    def member(end):
        term = diffrax.ODETerm(lambda t, y, _: -y)
        arguments = (term, diffrax.Euler(), 0, end, 0.25, 1.0)
        return diffrax.diffeqsolve(*arguments, progress_meter=meter).ys[0]

    assert_close(sw.ensemble(member, **layout)(X + 1), 0.75 ** (4 * X + 4))
    jax.effects_barrier()
    text, bar = capsys.readouterr()
    assert "100.00%" in text + bar
    assert text.splitlines().count("0.00%") + bar.count("\n") == 1
