import re
from concurrent.futures import ThreadPoolExecutor

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from support.compiling import unoptimised as unoptimised
from support.ensembles import assert_close, mesh_of

import shardwise as sw
from shardwise._ensemble import recording_ensemble

GOOD = np.arange(1.0, 8.0, dtype=np.float32)
BAD = np.where(np.isin(np.arange(7), [4, 6]), -1, GOOD)


def checked(x):
    return jnp.sqrt(eqx.error_if(x, x <= 0, "x must be positive"))


def fails(f, x, message):
    with pytest.raises(RuntimeError, match=message):
        jax.block_until_ready(f(x))


@pytest.mark.parametrize("backend", ["lanes", "xla"])
@pytest.mark.parametrize("mesh", [None, mesh_of(3)])
def test_the_first_failing_member_is_named_and_padding_never_fails(backend, mesh):
    mapped = sw.ensemble(checked, backend=backend, mesh=mesh)
    fails(mapped, BAD, "member 4 raised: x must be positive")
    assert_close(mapped(GOOD), np.sqrt(GOOD))


@pytest.mark.parametrize("backend", ["lanes", "xla"])
def test_the_message_is_the_members_own(backend):
    member = lambda x: eqx.branched_error_if(x, x > 2, (x < 4).astype(int), ["a", "b"])
    fails(sw.ensemble(member, backend=backend), GOOD, "member 2 raised: b")


@pytest.mark.parametrize("backend", ["lanes", "xla"])
def test_a_branch_that_a_member_does_not_take_cannot_fail(backend):
    member = lambda x: lax.cond(x > 0, checked, jnp.abs, x)
    assert_close(sw.ensemble(member, backend=backend)(BAD), np.sqrt(np.abs(BAD)))


def test_a_failure_ends_a_loop_of_interacting_members_on_every_device():
    def member(x):
        step = lambda x: x + 0 * checked(x).astype(int)
        return lax.while_loop(lambda x: lax.pmin(x, "i") < 0, step, x)

    fails(sw.ensemble(member, axis_name="i", mesh=mesh_of(3)), BAD, "member 4 raised")


def test_a_shared_effect_outlives_the_members_of_the_first_device():
    seen = []

    def member(x, start):
        x = eqx.error_if(x, x < 2, "too small")
        count = io_callback(lambda: np.float32(3), jax.typeof(start))
        limit = lax.while_loop(lambda n: n < 10, lambda n: n + count, start)
        jax.debug.callback(lambda n: seen.append(float(n)), limit)
        return x

    mapped = recording_ensemble(member, (0, None), mesh=mesh_of(3))
    np.testing.assert_array_equal(mapped(GOOD[:3], GOOD[0])[1], [True, False, False])
    jax.effects_barrier()
    assert seen == [10]


def test_a_failure_raises_under_jit_and_grad():
    loss = lambda x: sw.ensemble(checked)(x).sum()
    # JAX keeps a failed callback's error for its thread's next `effects_barrier`.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(fails, jax.jit(jax.grad(loss)), BAD, "member 4 raised").result()


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_diffrax_reports_the_member_that_ran_out_of_steps(backend):
    def member(end):
        term = diffrax.ODETerm(lambda t, y, _: -y)
        return diffrax.diffeqsolve(
            term, diffrax.Euler(), 0, end, 0.25, 1.0, max_steps=22
        ).ys

    mapped = sw.ensemble(member, backend=backend)
    fails(mapped, GOOD, "member 5 raised: The maximum number of solver steps")
    assert_close(mapped(np.ceil(GOOD / 2)), 0.75 ** (4 * np.ceil(GOOD / 2))[:, None])


@pytest.mark.parametrize(("backend", "mesh"), [("auto", mesh_of(3)), ("xla", None)])
def test_recording_flags_members_instead_of_raising(backend, mesh):
    roots, raised = recording_ensemble(checked, mesh=mesh, backend=backend)(BAD)
    np.testing.assert_array_equal(raised, BAD < 0)
    assert_close(np.asarray(roots)[BAD > 0], np.sqrt(BAD[BAD > 0]))


def test_recording_a_member_that_cannot_fail():
    assert_close(recording_ensemble(jnp.abs)(BAD), (np.abs(BAD), np.zeros(7, bool)))


def test_a_check_on_a_value_that_lanes_lack_still_names_its_member():
    member = lambda x: eqx.error_if(x.astype(jnp.bfloat16), x < 0, "negative")
    fails(sw.ensemble(member), BAD, "member 4 raised: negative")


@pytest.mark.parametrize("mesh", [None, mesh_of(8)])
def test_a_shared_result_may_pass_a_members_check(mesh):
    member = lambda x, w: eqx.error_if(w, x < 0, "negative")
    mapped = sw.ensemble(member, (0, None), None, mesh=mesh)
    assert_close(mapped(GOOD, GOOD), GOOD)
    fails(lambda x: mapped(x, GOOD), BAD, "member 4 raised")


def test_a_predicate_that_passes_a_members_check_stays_shared():
    def step(state):
        x, count = state
        return eqx.error_if((x + lax.pmax(x, "i"), count + 1), x < 0, "negative")

    member = lambda x: lax.while_loop(lambda s: s[1] < 2, step, (x, 0))[0]
    mapped = sw.ensemble(member, axis_name="i", backend="lanes")
    assert_close(mapped(GOOD), GOOD + 21)
    fails(mapped, BAD, "member 4 raised")


def test_a_shared_loop_does_not_see_the_failure_of_an_earlier_call():
    def member(x, limit):
        power = lax.while_loop(lambda n: n < limit, lambda n: n * 2, 1.0)
        return checked(x * power)

    mapped = sw.ensemble(member, (0, None))
    for _ in range(20):
        fails(lambda x: mapped(x, 5.0), -GOOD, "member 0 raised")
        assert_close(mapped(GOOD, 5.0), np.sqrt(GOOD * 8))


def refuse_5(x):
    if np.any(x == 5):
        raise LookupError("not five")
    return x


def ask(x, method="sequential", host=refuse_5):
    return jax.pure_callback(
        host, jax.ShapeDtypeStruct((), x.dtype), x, vmap_method=method
    )


RAISING = {
    "io_callback": lambda x: io_callback(refuse_5, x, x),
    "pure_callback": ask,
    "a batch": lambda x: ask(x, "expand_dims"),
    "debug.callback": lambda x: (jax.debug.callback(refuse_5, x), x)[1],
    "in a branch": lambda x: lax.cond(x > 2, ask, lambda x: x, x),
    "an inner ensemble": lambda x: sw.ensemble(ask)(jnp.stack([x + 9, x]))[1],
    "an inner check": lambda x: sw.ensemble(
        lambda y: eqx.error_if(y, y == 5, "LookupError: not five")
    )(jnp.stack([x + 9, x]))[1],
    "a batching rule": jax.custom_batching.sequential_vmap(lambda x: ask(x)),
    "a key": lambda x: (
        jax.debug.callback(lambda _, y: refuse_5(y), jax.random.key(0), x),
        x,
    )[1],
    "before a sum": lambda x: x + 0 * lax.psum(ask(x), "i"),
}


@pytest.mark.parametrize("member", RAISING.values(), ids=RAISING)
def test_a_callback_that_raises_leaves_no_device_waiting(member):
    mapped = sw.ensemble(member, axis_name="i", mesh=mesh_of(4))
    assert_close(mapped(GOOD + 5), GOOD + 5)
    # JAX keeps a failed callback's error for its thread's next `effects_barrier`.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(lambda: np.asarray(mapped(GOOD))).exception()
    assert re.search("member 4 raised: .*LookupError: not five", str(error))


def test_a_callback_that_gives_the_wrong_shape_leaves_no_device_waiting():
    host = lambda x: np.stack([x, x]) if x == 5 else x
    mapped = sw.ensemble(lambda x: ask(x, host=host), mesh=mesh_of(4))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(fails, mapped, GOOD, r"member 4 raised: .*float32\[2\]").result()


def test_a_check_in_a_batching_rule_fails_only_if_a_member_reaches_it():
    rule = jax.custom_batching.sequential_vmap(checked)
    member = lambda x: lax.cond(x != -1, rule, jnp.negative, x)
    mapped = sw.ensemble(member, mesh=mesh_of(4))
    assert_close(mapped(BAD[::-1]), np.sqrt(abs(BAD[::-1])))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(fails, mapped, 2 * BAD, "member 4 .* batch .* positive").result()
