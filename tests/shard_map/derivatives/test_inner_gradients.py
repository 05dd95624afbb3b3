"""A derivative taken inside the mapped function is the one that forward mode gives.

References run on one device: a loop over the shards, or `vmap` with the axis's name.
"""

import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support.shards import (
    assert_close,
    auto_mesh,
    explicit_mesh,
    mapped,
    place,
    ramp,
    running_total,
)

import shardwise as sw

W, X = ramp(3) / 2, ramp(8, 3)
SPECS = P(), P("i")
BOTH_REMEDIES = r"(?s)pcast.*psum"


def loss(w, x):
    return jnp.sum(jnp.tanh(x @ w) ** 2)


def refused_by_jax(x):
    return 0 * running_total(x.ravel())


def needs_the_mesh(x):
    return jax.new_ref(jnp.zeros(()))[...]


BESIDE = {
    "nothing": lambda x: 0.0,
    "refused": refused_by_jax,
    "mesh": needs_the_mesh,
    "both": lambda x: refused_by_jax(x) + needs_the_mesh(x),
}
beside_anything = pytest.mark.parametrize("beside", BESIDE)


def on_shards(body, beside="nothing", **options):
    """Each shard's result, computed next to code that has nothing to do with it."""
    with_it = lambda w, x: (body(w, x) + BESIDE[beside](x))[None]
    return jax.jit(mapped(with_it, SPECS, **options))(W, X)


def in_a_loop(body):
    compiled = jax.jit(body)
    return np.stack([compiled(W, rows) for rows in np.split(X, 4)])


def under_vmap(body):
    each = jax.vmap(body, (None, 0), axis_name="i")
    return jax.jit(each)(W, X.reshape(4, 2, 3))


def by_transposing(fn):
    return lambda w: jax.linear_transpose(jax.linearize(fn, w)[1], w)(1.0 + 0 * fn(w))[
        0
    ]


def by_a_rule(fn):
    wrapped = jax.custom_vjp(lambda w, x: fn(w, x))
    wrapped.defvjp(lambda *a: (fn(*a), a), lambda a, ct: jax.vjp(fn, *a)[1](ct))
    return wrapped


def in_a_while_loop(step, start):
    return lax.while_loop(lambda c: c[0] < 1, lambda c: (1, step(c[1])), (0, start))[1]


WAYS = {
    "grad": jax.grad(loss),
    "value_and_grad": lambda w, x: jax.value_and_grad(loss)(w, x)[1],
    "jacrev": jax.jacrev(loss),
    "linear_transpose": lambda w, x: by_transposing(lambda w: loss(w, x))(w),
    "jit": jax.jit(jax.grad(jax.jit(loss))),
    "checkpoint": jax.checkpoint(jax.grad(jax.checkpoint(loss))),
    "vmap": lambda w, x: jax.vmap(jax.grad(loss), (None, 0))(w, x).sum(0),
    "scan": lambda w, x: lax.map(lambda row: jax.grad(loss)(w, row), x).sum(0),
    "while": lambda w, x: in_a_while_loop(lambda w: jax.grad(loss)(w, x), w),
    "cond": lambda w, x: lax.cond(w[0] > 0, jax.grad(loss), lambda w, x: w, w, x),
    "custom_vjp": jax.grad(by_a_rule(loss)),
}
OWN = jax.jacfwd(loss)


@pytest.mark.parametrize("way", WAYS)
def test_gradient_at_a_point_made_inside_is_each_shards_own(way):
    start = lambda w: jnp.ones_like(w) / 3
    result = on_shards(lambda w, x: WAYS[way](start(w), x * w))
    assert_close(result, in_a_loop(lambda w, x: OWN(start(w), x * w)))


@pytest.mark.parametrize("way", WAYS)
def test_mean_of_gradients_is_the_mean_of_each_shards_own(way):
    fn = mapped(lambda w, x: lax.pmean(WAYS[way](w, x), "i"), SPECS, P())
    assert_close(jax.jit(fn)(W, X), in_a_loop(OWN).mean(0))


@pytest.mark.parametrize("way", WAYS)
def test_gradient_that_jax_would_sum_may_not_stay_on_its_shard(way):
    if way == "custom_vjp" and jax.__version_info__ < (0, 12):
        # Here a rule's equations do not show their input, so nothing is summed.
        assert_close(on_shards(WAYS[way]), in_a_loop(OWN))
        return
    with pytest.raises(ValueError, match=BOTH_REMEDIES):
        on_shards(WAYS[way])


@pytest.mark.parametrize("kind", [jnp.asarray, np.asarray])
def test_gradient_of_a_closure_that_jax_would_sum_may_not_stay_on_its_shard(kind):
    closure = kind(W)
    with pytest.raises(ValueError, match=BOTH_REMEDIES):
        on_shards(lambda w, x: jax.grad(loss)(closure, x))


def test_gradients_from_one_line_are_judged_apart():
    with pytest.raises(ValueError, match=BOTH_REMEDIES):
        on_shards(lambda w, x: sum(jax.grad(loss)(p, x) for p in (w, jnp.ones(3))))


def test_sum_on_the_same_line_as_a_product_does_not_excuse_it():
    def in_turn(layers, value):
        for layer in layers:
            value = layer(value)
        return value

    def body(w, x):
        own = [partial(jnp.multiply, x), jnp.sum]
        shared = [*own, partial(lax.psum, axis_name="i")]
        return sum(jax.grad(partial(in_turn, f))(jnp.ones(3)) for f in (own, shared))

    assert_close(on_shards(body), X.reshape(4, 2, 3).sum(1) + X.sum(0))


@pytest.mark.parametrize("start", [lambda: 0.5, lambda: jnp.array([0.5, 1.0, 2.0])])
def test_constant_is_not_taken_for_the_replicated_argument_that_it_meets(start):
    body = lambda mode: lambda w, x: mode(lambda p: loss(p * w, x))(start())
    assert_close(on_shards(body(jax.grad)), in_a_loop(body(jax.jacfwd)))


@beside_anything
def test_cast_keeps_each_shards_own_gradient(beside):
    body = lambda w, x: jax.grad(loss)(lax.pcast(w, "i", to="varying"), x)
    assert_close(on_shards(body, beside), in_a_loop(OWN))


@beside_anything
def test_sum_of_hessians_does_not_depend_on_other_code(beside):
    body = lambda w, x: lax.psum(jax.hessian(loss)(w, x), "i")
    expected = jax.jacfwd(OWN)(W, X)
    assert_close(on_shards(body, beside), np.stack([expected] * 4))


@pytest.mark.parametrize("beside", ["refused", "both"])
def test_gradient_that_jax_refuses_stays_on_its_shard(beside):
    assert_close(on_shards(jax.grad(loss), beside), in_a_loop(OWN))


def test_unchecked_gradient_stays_on_its_shard():
    assert_close(on_shards(jax.grad(loss), check_vma=False), in_a_loop(OWN))


def test_gradient_through_a_per_shard_branch_stays_on_its_shard():
    branch = lambda w, x: lax.cond(x[0, 0] > 1, jnp.square, lambda w: w, w).sum()
    assert_close(on_shards(jax.grad(branch)), in_a_loop(jax.jacfwd(branch)))


@beside_anything
def test_own_gradient_declared_replicated_asks_for_a_sum(beside):
    body = lambda w, x: jax.grad(loss)(w, x + BESIDE[beside](x))
    with pytest.raises(ValueError, match=r"lax\.psum"):
        mapped(body, SPECS, P())(W, X)


def mean_loss(w, x):
    return lax.pmean(loss(w, x), "i") + jnp.sum(w**2)


def centred_loss(w, x):
    """It differs between shards, and each shard's depends on all the data."""
    y = jnp.tanh(x @ w)
    return jnp.sum((y - lax.pmean(y.mean(), "i")) ** 2 * x[:, 0])


def after_an_own_step(mode):
    stepped = lambda w, x: lax.pmean(loss(w - mode(loss)(w, x) / 4, x), "i")
    return mode(stepped)


def descent(mode):
    def body(w, x):
        step = lambda w, _: (w - mode(mean_loss)(w, x) / 8, None)
        return lax.scan(step, w, length=3)[0]

    return body


THROUGH_COLLECTIVES = {
    "replicated_loss": lambda mode: mode(mean_loss),
    "in_a_loop": descent,
    "beside_an_own_one": lambda mode: (
        lambda w, x: mode(mean_loss)(w, x) + mode(loss)(jnp.ones(3), x)
    ),
    "of_an_own_one": after_an_own_step,
    "own_loss_as_aux": lambda mode: (
        lambda w, x: sum(mode(lambda w: (mean_loss(w, x), loss(w, x)), has_aux=True)(w))
    ),
    "of_a_sum_of_copies": lambda mode: (
        lambda w, x: lax.pmean(mode(lambda w: loss(lax.psum(w / 4, "i"), x))(w), "i")
    ),
    "varying_loss": lambda mode: lambda w, x: lax.pmean(mode(centred_loss)(w, x), "i"),
}


@pytest.mark.parametrize("beside", ["nothing", "both"])
@pytest.mark.parametrize("name", THROUGH_COLLECTIVES)
def test_gradient_through_a_collective_is_that_of_forward_mode(name, beside):
    body = THROUGH_COLLECTIVES[name]
    assert_close(on_shards(body(jax.grad), beside), under_vmap(body(jax.jacfwd)), 1e-4)


@beside_anything
def test_gradient_of_a_replicated_loss_reaches_each_shards_data(beside):
    expected = jax.grad(loss, 1)(W, X).reshape(4, 2, 3) / 4
    assert_close(on_shards(jax.grad(mean_loss, 1), beside), expected)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "jit"])
def test_reverse_mode_may_be_applied_twice(wrap):
    twice = lambda fn: jax.jacrev(wrap(jax.jacrev(wrap(fn))))
    exact = lambda fn: jax.jacfwd(jax.jacfwd(fn))
    assert_close(on_shards(twice(mean_loss)), under_vmap(exact(mean_loss)), 1e-4)
    own = lambda mode: lambda w, x: mode(loss)(jnp.ones(3) / 4, x)
    assert_close(on_shards(own(twice)), in_a_loop(own(exact)), 1e-4)


def test_replicated_loss_may_come_with_totals_that_vary():
    def with_totals(w, x):
        step = lambda c, row: ((c[0] + (y := row @ w), c[1] + y**2), None)
        total, squares = lax.scan(step, (lax.pcast(0.0, "i", to="varying"),) * 2, x)[0]
        return lax.psum(total, "i"), squares

    body = lambda w, x: jax.grad(with_totals, has_aux=True)(w, x)[0]
    assert_close(on_shards(body), np.stack([X.sum(0)] * 4))


def shifted_loss(w, x):
    ring = [(k, (k + 1) % 4) for k in range(4)]
    return jnp.sum(lax.ppermute(x @ w, "i", ring) * x[:, 0])


def halves(w, x):
    head, tail = jnp.split(w, [1])
    total = lax.psum(loss(head, x[:, :1]), "i") + loss(tail, x[:, 1:])
    return total, total[None]


BEYOND_ONE_PASS = {
    "centred": jax.grad(centred_loss),
    "shifted": jax.grad(shifted_loss),
    "clipped": lambda w, x: lax.pmean(jnp.clip(jax.grad(centred_loss)(w, x), 0), "i"),
    "own_and_shared": jax.grad(lambda w, x: mean_loss(w, x) + loss(w, x)),
    "summed_in_groups": lambda w, x: lax.psum(
        jax.grad(centred_loss)(w, x), "i", axis_index_groups=[[0, 1], [2, 3]]
    ),
    "summed_on_some_shards": lambda w, x: lax.psum(
        lax.cond(x[0, 0] > 1, lambda g: g, lambda _: w, jax.grad(centred_loss)(w, x)),
        "i",
    ),
    "two_cotangents": lambda w, x: jax.vjp(
        lambda w: (lambda own: (lax.psum(own, "i"), own))(loss(w, x)), w
    )[1]((1.0, 1.0))[0],
    "own_and_shared_parts": lambda w, x: jax.grad(halves, has_aux=True)(w, x)[0],
    "two_outputs": lambda w, x: sum(
        jax.jacrev(lambda w: (lambda y: (lax.psum(y, "i"), y))(x @ w))(w)
    ),
}


@pytest.mark.parametrize("beside", ["nothing", "refused"])
@pytest.mark.parametrize("name", BEYOND_ONE_PASS)
def test_own_gradient_that_one_backward_pass_cannot_give_is_refused(name, beside):
    with pytest.raises(ValueError, match="pcast"):
        on_shards(BEYOND_ONE_PASS[name], beside)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, ct: (jnp.clip(ct, -0.1, 0.1),))


def plus_a_varying_constant(w, x):
    def with_aux(row):
        total = lax.pmean(row @ row, "i") + x[0, 0]
        return total, total[None]

    return jax.grad(with_aux, has_aux=True)(x[0])[0]


ONLY_TYPES_CAN_TELL = {
    "cast_input": lambda w, x: jax.grad(lambda w: lax.pmean(loss(w, x), "i"))(
        lax.pcast(w, "i", to="varying")
    ),
    "nonlinear_rule": jax.grad(lambda w, x: mean_loss(clip_gradient(w), x)),
    "nonlinear_rule_on_a_mean": lambda w, x: jax.grad(
        lambda row: clip_gradient(lax.pmean(row @ row, "i")) * row[0]
    )(x[0]),
    "varying_term": plus_a_varying_constant,
}


@pytest.mark.parametrize("name", ONLY_TYPES_CAN_TELL)
def test_gradient_that_only_types_can_tell_is_that_of_jax_or_refused(name):
    body = ONLY_TYPES_CAN_TELL[name]
    assert_close(on_shards(body), on_shards(body, using=jax.shard_map))
    with pytest.raises(ValueError, match="passes through the collective"):
        on_shards(body, "refused")


def test_input_that_could_be_either_of_two_is_refused_where_jax_cannot_tell():
    body = lambda w, x: jax.grad(lambda w, row: lax.psum(w @ row, "i"))(w, x[0])
    assert_close(on_shards(body), np.stack([X[::2].sum(0)] * 4))
    with pytest.raises(ValueError, match="passes through the collective"):
        on_shards(body, "refused")


@pytest.mark.parametrize("beside", ["nothing", "refused"])
def test_gradient_outside_passes_through_one_inside(beside):
    body = THROUGH_COLLECTIVES["replicated_loss"]

    def outer(fn):
        return jax.jit(jax.grad(lambda *a: jnp.sum(jnp.sin(fn(*a))), (0, 1)))(W, X)

    inner = lambda w, x: (body(jax.grad)(w, x) + BESIDE[beside](x))[None]
    each = jax.vmap(body(jax.jacfwd), (None, 0), axis_name="i")
    expected = outer(lambda w, x: each(w, x.reshape(4, 2, 3)))
    assert_close(outer(mapped(inner, SPECS)), expected, 1e-4)


@pytest.mark.parametrize("beside", ["nothing", "refused"])
def test_nested_call_has_its_own_gradients_along_both_axes(beside):
    def inner(w, x):
        shared = jax.grad(lambda w: lax.psum(loss(w, x), ("i", "j")))(w)
        return (shared + jax.grad(loss)(jnp.ones(3), x) + BESIDE[beside](x))[None]

    middle = sw.shard_map(
        inner, in_specs=(P(), P("j")), out_specs=P("j"), axis_names={"j"}
    )
    fn = mapped(middle, SPECS, mesh=auto_mesh(i=2, j=2), axis_names={"i"})
    expected = OWN(W, X) + in_a_loop(lambda w, x: OWN(jnp.ones(3), x))
    assert_close(jax.jit(fn)(W, X), expected)


def test_gradient_that_jax_would_sum_is_refused_beside_an_unreduced_output():
    body = lambda x: lax.pcast(jax.grad(loss)(jnp.ones(3), x) * x, "i", to="unreduced")
    mesh = explicit_mesh()
    fn = mapped(body, out_specs=P(unreduced={"i"}), mesh=mesh)
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=BOTH_REMEDIES):
        fn(place(X, mesh, "i"))


def test_python_branch_does_not_hide_a_sum_beside_an_unreduced_output():
    def call(mode):
        def body(x):
            scale = 2 if lax.pmax(x.max(), "i") > 1 else 3
            own = mode(loss)(jnp.ones(3), x)
            return lax.pcast(scale * own * x[0], "i", to="unreduced")

        fn = mapped(body, out_specs=P(unreduced={"i"}), mesh=mesh)
        return jax.sharding.reshard(fn(place(X / 2, mesh, "i")), P())

    mesh = explicit_mesh()
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=BOTH_REMEDIES):
        call(jax.grad)
    expected = in_a_loop(lambda w, x: 3 * jnp.sin(x[0] / 2) * x[0] / 2).sum(0)
    with jax.set_mesh(mesh):
        assert_close(call(lambda _: lambda w, x: jnp.sin(x[0])), expected)


def test_libraries_differentiate_each_shards_own_problem():
    def fit(w, x):
        optimiser, start = optax.sgd(0.1), jnp.zeros(3)
        error = lambda p, _=None: jnp.sum((p - w * x) ** 2)
        step, _ = optimiser.update(jax.grad(error)(start), optimiser.init(start))
        return step + optx.minimise(error, optx.BFGS(1e-5, 1e-5), start).value

    means = W * X.reshape(4, 2, 3).mean(1)
    assert_close(on_shards(fit), 1.4 * means, 1e-3)


def random_function(rng, depth):
    """A function of a point and of data, both of three numbers."""
    if depth == 0:
        return rng.choice(
            [
                lambda p, d: jnp.sin(p * d),
                lambda p, d: p / 2 + jnp.tanh(d @ p),
                lambda p, d: jnp.cos(p)[::-1],
                lambda p, d: jax.nn.softplus(p - d),
                lambda p, d: jnp.where(d > 0, p**2 / 4, p),
            ]
        )
    f, g = random_function(rng, depth - 1), random_function(rng, depth - 1)
    return rng.choice(
        [
            lambda p, d: f(g(p, d), d),
            lambda p, d: f(p, d) * g(p, d),
            lambda p, d: jax.jit(f)(p, d) + jax.checkpoint(g)(p, d),
            lambda p, d: lax.cond(d[0] > 0, f, g, p, d),
            lambda p, d: lax.fori_loop(0, 2, lambda _, p: f(p, d), g(p, d)),
            lambda p, d: lax.map(lambda k: f(k * p, d), jnp.arange(2.0)).sum(0),
        ]
    )


@pytest.mark.parametrize("seed", range(6))
def test_reverse_mode_is_forward_mode_on_random_programs(seed):
    rng, axes = random.Random(seed), ("i", "j")
    fn = random_function(rng, depth=2)
    inside, after = rng.choice([(), ("i",), ("j",), axes]), rng.choice(["i", "j", axes])
    points = [lambda w, row: w, lambda w, row: jnp.ones(3) / 2]
    point = rng.choice(points if inside else [*points, lambda w, row: row[0]])
    if point is not points[1]:
        after = axes  # Only the gradient at a point made inside may stay on its shard.
    data = np.random.default_rng(seed).normal(size=(3, 2, 2, 3)).astype("f4")
    args = data[0, 0, 0], data[1, :, 0], data[2]

    def body(mode, w, row, cell):
        def total(p):
            return lax.pmean(jnp.sum(fn(p, (cell + row).reshape(3))), inside)

        return lax.pmean(jnp.sin(mode(total)(point(w, row))), after) + cell

    forward = lambda w, row, cell: body(jax.jacfwd, w, row[None], cell)
    forward = jax.vmap(forward, (None, None, 0), axis_name="j")
    expected = jax.jit(jax.vmap(forward, (None, 0, 0), axis_name="i"))(*args)
    for beside in ("nothing", "refused"):
        reverse = lambda *a, k=beside: body(jax.grad, *a) + BESIDE[k](a[2])
        specs = P(), P("i"), P(*axes)
        sharded = mapped(reverse, specs, P(*axes), mesh=auto_mesh(i=2, j=2))
        assert_close(jax.jit(sharded)(*args), expected, 1e-4)
