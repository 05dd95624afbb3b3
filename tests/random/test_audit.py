"""The audit finds each kind of reuse, and leaves sound programs alone."""

import functools
import inspect

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpyro import distributions, infer
from support.generators import square

import shardwise as sw
import shardwise.random as jr

UNSOUND, SOUND = [], []


def finds(kind):
    """The program's one finding is on the lines marked `first` and `second`."""

    def add(program):
        UNSOUND.append(pytest.param(program, kind, id=program.__name__))
        return program

    return add


def sound(program):
    SOUND.append(program)
    return program


def marked(program, mark):
    lines, start = inspect.getsourcelines(program)
    (number,) = (i for i, text in enumerate(lines) if mark in text.partition("#")[2])
    return f"{__file__}:{start + number}"


def mesh():
    return jax.make_mesh((4, 2), ("i", "j"), (AxisType.Auto,) * 2)


@finds("reused")
def two_draws(key, x):
    a = jr.normal(key)  # first
    return a + jax.random.beta(key, 1.0, 2.0)  # second


@finds("reused")
def two_splits(key, x):
    a, _ = jr.split(key)  # first
    b, _ = jr.split(key)  # second
    return jr.normal(a), jr.normal(b)


@finds("reused")
def same_row_twice(key, x):
    keys = jr.split(key, (2, 3))
    jr.uniform(keys[0, 0])
    jr.uniform(keys[1, -1])  # first
    jr.uniform(keys.swapaxes(0, 1)[::-1][0, 1])  # second


@finds("reused")
def one_key_of_a_batch_again(key, x):
    keys = jr.split(key, 9)
    jax.vmap(jr.normal)(keys[jnp.array([1, 7])])  # first
    jr.normal(keys[7])  # second


@finds("reused")
def key_that_a_scan_used(key, x):
    keys = jr.split(key, 9)
    lax.map(lambda k: jr.normal(k), keys)  # first
    jr.normal(keys[5])  # second


@finds("reused")
def inside_and_outside_a_call(key, x):
    @jax.jit
    @jax.checkpoint
    def noise(key):
        return jr.normal(key)  # first

    return noise(key) + jr.poisson(key, 3.0)  # second


@finds("reused")
def in_a_branch_and_after(key, x):
    lax.cond(x > 0, lambda: jr.normal(key), lambda: 0.0)  # first
    jr.normal(key)  # second


@finds("reused")
def through_key_data(key, x):
    jr.normal(key)  # first
    jr.normal(jr.wrap_key_data(jr.key_data(key)))  # second


@finds("reused")
def same_seed_twice(key, x):
    jr.normal(jr.key(1))  # first
    jr.normal(jr.key(2))
    jr.normal(jr.key(1))  # second


@finds("reused")
def fold_in_meets_split(key, x):
    jr.normal(jr.split(key)[1])  # first
    jr.normal(jr.fold_in(key, 1))  # second


@finds("split_and_drawn")
def draw_from_the_parent(key, x):
    _, child = jr.split(key)  # first
    return jr.normal(child) + jr.gamma(key, 2.0)  # second


@finds("split_and_drawn")
def draw_from_the_carried_key(key, x):
    def step(_, key):
        key, _ = jr.split(key)  # second
        jr.normal(key)  # first
        return key

    lax.fori_loop(0, 5, step, key)


@finds("loop")
def scan_closes_over_its_key(key, x):
    def step(total, _):
        return total + jr.normal(key), None  # second

    lax.scan(step, x, length=5)  # first


@finds("loop")
def while_drops_the_new_key(key, x):
    def step(state):
        key, total = state
        _, child = jr.split(key)
        return key, total + jr.uniform(child)  # second

    lax.while_loop(lambda state: state[1] < 9, step, (key, x))  # first


@finds("loop")
def inner_index_only(key, x):
    def inner(j, total):
        return total + jr.normal(jr.fold_in(key, j))  # second

    def outer(i, total):
        return lax.fori_loop(0, 3, inner, total)

    lax.fori_loop(0, 3, outer, x)  # first


@finds("fold_in")
def same_constant_folded_twice(key, x):
    a = jr.fold_in(key, 3)  # first
    b = jr.fold_in(key, 3)  # second
    return jr.normal(a), jr.normal(b)


@finds("fold_in")
def same_traced_value_folded_twice(key, x):
    jr.fold_in(key, x.astype(int) + 1)  # first
    jr.fold_in(key, x.astype(int) + 1)  # second


@finds("shared")
def shards_share_a_key(key, x):
    def shard(key):
        return jr.normal(key, (1,))  # second

    jax.shard_map(shard, mesh=mesh(), in_specs=P(), out_specs=P("i"))(key)  # first


@finds("shared")
def our_shards_share_a_key(key, x):
    def shard(key):
        return jr.normal(jr.fold_in(key, 1), (1,))  # second

    sw.shard_map(shard, mesh=mesh(), in_specs=P(), out_specs=P("i"))(key)  # first


@finds("shared")
def members_share_a_key(key, x):
    def member(key, x):
        return x + jr.normal(jr.split(key)[0])  # second

    sw.ensemble(member, (None, 0))(key, jnp.full(5, x))  # first


@finds("shared")
def members_close_over_a_key(key, x):
    def member(x):
        return jr.gamma(key, x)  # second

    sw.ensemble(member)(jnp.full(5, x))  # first


@finds("reused")
def member_draws_twice(key, x):
    def member(key):
        a = jr.normal(key)  # first
        return a + jr.uniform(key)  # second

    sw.ensemble(member)(jr.split(key, 5))


@sound
def members_have_their_own_keys(key, x):
    def member(own, number):
        by_number = jr.normal(jr.fold_in(b, number))
        return (
            jr.normal(own) + by_number + jr.normal(jr.fold_in(c, lax.axis_index("m")))
        )

    a, b, c = jr.split(key, 3)
    return sw.ensemble(member, axis_name="m")(jr.split(a, 5), jnp.arange(5))


@sound
def split_then_draw(key, x):
    for _ in range(3):
        key, a, b = jr.split(key, 3)
        jr.binomial(a, 20, 0.3), jax.random.binomial(b, 20, 0.3)


@sound
def every_sampler_once(key, x):
    keys = iter(jr.split(key, 12))
    for module in (jr, jax.random):
        module.poisson(next(keys), x, (9000,))
        module.multinomial(next(keys), 5, jnp.ones(3) / 3)
        module.categorical(next(keys), jnp.ones(3), shape=(9000,))
        module.dirichlet(next(keys), jnp.ones(3), (9000,))
        module.permutation(next(keys), 5000)
        module.ball(next(keys), 3)


@sound
def once_in_each_branch(key, x):
    return lax.switch(x.astype(int), [jr.normal, jr.uniform, jr.exponential], key)


@sound
def once_in_each_branch_under_vmap(key, x):
    def member(key, x):
        return lax.cond(x > 0, jr.normal, jr.uniform, key)

    return jax.vmap(member)(jr.split(key, 4), jnp.arange(4.0) - x)


@sound
def loop_carries_its_key(key, x):
    def step(state):
        key, child = jr.split(state[0])
        return key, state[1] + jr.uniform(child)

    def member(key):
        key, _ = lax.while_loop(lambda state: state[1] < 9, step, (key, x))
        return jr.normal(key)

    return jax.vmap(member)(jr.split(key, 3))


@sound
def fold_in_by_loop_indices(key, x):
    def outer(i, total):
        def inner(j, total):
            k = jr.fold_in(jr.fold_in(key, i), j)
            return total + jr.normal(jr.fold_in(k, 0)) + jr.normal(jr.fold_in(k, 1))

        return lax.fori_loop(0, x.astype(int), inner, total)

    return lax.fori_loop(0, 4, outer, x)


@sound
def loop_indexes_its_keys(key, x):
    return lax.fori_loop(0, 4, lambda i, s: s + jr.normal(jr.split(key, 4)[i]), x)


@sound
def loop_draws_on_one_pass(key, x):
    def step(i, total):
        return total + lax.cond(i == 3, lambda: jr.normal(key), lambda: 0.0)

    return lax.fori_loop(0, 9, step, x)


@sound
def loop_of_one_pass(key, x):
    return lax.scan(lambda s, _: (s + jr.normal(key), None), x, length=1)


@sound
def counter_is_folded_in_after_its_loop(key, x):
    step = lambda state: (state[0] + 1, jr.normal(jr.fold_in(key, state[0] + 9)))
    count, _ = lax.while_loop(lambda state: state[1] < 2, step, (0, x))
    return jr.normal(jr.fold_in(key, count)), jr.normal(jr.fold_in(key, 2))


@sound
def checkpointed_gradient(key, x):
    return jax.grad(jax.checkpoint(lambda x: jr.gamma(key, x) ** 2))(x)


@sound
def cloned_on_purpose(key, x):
    key = jr.wrap_key_data(jr.key_data(key))
    return jr.normal(key), jr.normal(jr.clone(key))


@sound
def shards_have_their_own_keys(key, x):
    def shard(shared, own):
        mine = jr.fold_in(shared, lax.axis_index("i"))
        return jr.normal(mine, (1,)) + jr.normal(own[0], (1,))

    a, b, c, d = jr.split(key, 4)
    specs = {"in_specs": (P(), P("i")), "out_specs": P("i")}
    jax.shard_map(shard, mesh=mesh(), **specs)(a, jr.split(b, 4))
    sw.shard_map(shard, mesh=mesh(), **specs)(c, jr.split(d, 4))


@pytest.fixture(params=[jr.key, jr.PRNGKey], ids=["typed", "raw"])
def key(request):
    return request.param(0)


@pytest.mark.parametrize(("program", "kind"), UNSOUND)
def test_fault_is_found_with_both_lines(program, kind, key):
    (finding,) = jr.audit(program, key, 1.0)
    lines = marked(program, "first"), marked(program, "second")
    assert (finding.kind, finding.first, finding.second) == (kind, *lines)
    assert all(line in str(finding) for line in lines)


@pytest.mark.parametrize("program", SOUND)
def test_sound_program_has_no_findings(program, key):
    assert jr.audit(program, key, 1.0) == []


@pytest.mark.parametrize(
    "build",
    [
        lambda f: blackjax.nuts(f, 0.1, jnp.ones(2)),
        lambda f: blackjax.hmc(f, 0.1, jnp.ones(2), 3),
        lambda f: blackjax.mala(f, 0.1),
        lambda f: blackjax.elliptical_slice(f, mean=jnp.zeros(2), cov=jnp.eye(2)),
    ],
    ids=["nuts", "hmc", "mala", "elliptical_slice"],
)
def test_blackjax_chain_is_sound_only_with_new_keys(build):
    sampler = build(lambda x: -jnp.sum(x**2))
    start = sampler.init(jnp.zeros(2))

    def chain(key, keys):
        return lax.scan(lambda s, k: (sampler.step(k, s)[0], None), start, keys(key))

    assert jr.audit(chain, jr.key(0), lambda key: jr.split(key, 5)) == []
    stuck = jr.audit(chain, jr.key(0), lambda key: jnp.stack([key] * 5))
    assert {finding.kind for finding in stuck} == {"loop"}


def test_numpyros_trial_run_for_shapes_is_no_reuse():
    def model():
        numpyro.sample("x", distributions.Normal())

    def start(key):
        return infer.NUTS(model).init(key, 10, None, (), {})

    assert jr.audit(start, jr.key(0)) == []
    assert jr.audit(lambda key: start(key) and None, jr.key(0)) == []
    assert jr.audit(lambda key: (start(key), start(key)), jr.key(0))


def test_reuse_inside_a_library_is_reported_if_both_draws_are_kept():
    def both_initialisations(key):
        model = lambda: numpyro.sample("x", distributions.Normal())
        info = infer.util.initialize_model(key, model)
        return info.param_info.z, info.model_trace["x"]["value"]

    assert jr.audit(both_initialisations, jr.key(0))


@functools.cache
def additive():
    """A generator whose `fold_in` adds."""
    count = lambda shape: jnp.arange(np.prod(shape, dtype=int), dtype=jnp.uint32)
    jr.register(
        "additive",
        key_shape=(1,),
        seed=lambda seed: seed.astype(jnp.uint32)[None],
        split=lambda k, shape: k + (count(shape) << 16).reshape(*shape, 1),
        fold_in=lambda k, data: k + data,
        bits=lambda k, n, shape: (
            (k[0] + count(shape)).reshape(shape).astype(f"uint{n}")
        ),
    )
    return "additive"


def fold(key, *values):
    return functools.reduce(jr.fold_in, values, key)


PAIRS_OF_KEYS = [
    lambda key, n: (fold(key, 1, 2), fold(key, 2, 1)),
    lambda key, n: (fold(key, n, 2), fold(key, 2, n)),
    lambda key, n: (fold(key, 1, 2), fold(key, 3)),
    lambda key, n: (fold(key, n, n), key),
    lambda key, n: (fold(key, 1), jr.split(key)[1]),
    lambda key, n: (fold(key, 1), fold(key, n)),
]


@pytest.mark.parametrize(
    "impl", ["threefry2x32", "rbg", "unsafe_rbg", additive, square]
)
def test_equal_keys_are_reported_whatever_law_makes_them_equal(impl):
    key, n = jr.key(0, impl=impl() if callable(impl) else impl), np.uint32(77)
    for pair in PAIRS_OF_KEYS:
        equal = np.array_equal(*map(jr.key_data, pair(key, n)))
        draws = lambda *args, pair=pair: [jr.bits(key) for key in pair(*args)]
        assert bool(jr.audit(draws, key, n)) == equal


def test_loop_whose_fold_in_undoes_itself_is_reported():
    def walk(key):
        step = lambda key, _: (jr.fold_in(key, 1), jr.normal(key))
        return lax.scan(step, key, length=9)[1]

    assert jr.audit(walk, jr.key(0, impl="rbg")) == []
    assert [x.kind for x in jr.audit(walk, jr.key(0, impl="unsafe_rbg"))] == ["loop"]


def test_both_calls_of_a_helper_are_shown():
    def noise(key):
        return jr.normal(key)

    def program(key):
        noise(key)  # first
        noise(key)  # second

    (finding,) = jr.audit(program, jr.key(0))
    assert marked(program, "first") in str(finding)
    assert marked(program, "second") in str(finding)


def test_closed_over_keys_are_known_by_value():
    a, b, also_a = jr.key(1), jr.key(2), jr.key(1)
    assert jr.audit(lambda: (jr.normal(a), jr.normal(b))) == []
    assert len(jr.audit(lambda: (jr.normal(a), jr.normal(also_a)))) == 1


def test_nothing_is_run():
    calls = []

    def program(key, size):
        jax.debug.callback(calls.append, jr.normal(key, (size, size)))

    key = jax.ShapeDtypeStruct((), jr.key_dtype())
    assert jr.audit(program, key, size=30_000) == []
    assert calls == []


def test_huge_batch_of_keys_is_followed_as_a_whole():
    def program(key, times):
        keys = jr.split(key, 10**9)
        return [jax.vmap(jr.normal)(keys) for _ in range(times)]

    assert jr.audit(program, jr.key(0), 1) == []
    assert len(jr.audit(program, jr.key(0), 2)) == 1


def test_result_in_place_of_a_function_is_refused():
    with pytest.raises(TypeError, match=r"audit\(f, \*args\)"):
        sw.random.audit(np.ones(3))
