"""Transformations outside the mapped function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.scipy.sparse.linalg import cg
from jax.sharding import PartitionSpec as P
from support.shards import assert_close, auto_mesh, mapped, ramp, running_total

import shardwise as sw

SHARED_AND_SPLIT = P(), P("i")


def recurrence(w, xs):
    def step(hidden, x):
        hidden = checkpoint_name(jnp.tanh(w * hidden + x), "hidden")
        return lax.cond(x > 1, jnp.sin, lambda h: h * w, hidden), None

    return lax.scan(step, jnp.zeros(2), xs)[0] ** 2


def sharded_loss(w, x):
    body = lambda w, x: lax.psum(recurrence(w, x).sum(), "i")
    return mapped(body, SHARED_AND_SPLIT, P())(w, x)


def plain_loss(w, x):
    return jax.vmap(recurrence, (None, 0))(w, x.reshape(4, -1)).sum()


def in_a_scan(loss):
    def total(w, x):
        return lax.scan(lambda c, k: (c + loss(w, x * k), None), 0.0, ramp(2))[0]

    return jax.grad(total)


POLICIES = jax.checkpoint_policies
TRANSFORMS = {
    "jvp": lambda f: lambda *args: jax.jvp(f, args, args),
    "linearize": lambda f: lambda *args: jax.linearize(f, *args)[1](*args),
    "hessian": jax.hessian,
    "grad_of_grad": lambda f: jax.grad(lambda *a: jax.grad(f)(*a).prod(), (0, 1)),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f), (0, 1)),
    "checkpoint_policy": lambda f: jax.grad(
        jax.checkpoint(f, policy=POLICIES.save_only_these_names("hidden")), (0, 1)
    ),
    "vmap_of_grad": lambda f: (
        lambda w, x: jax.vmap(jax.grad(f), (0, None))(jnp.stack([w, -w]), x)
    ),
    "grad_of_scan": in_a_scan,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformation_outside_matches_one_device(name):
    args, transform = (ramp(2) / 2, ramp(12)), TRANSFORMS[name]
    expected = jax.jit(transform(plain_loss))(*args)
    assert_close(jax.jit(transform(sharded_loss))(*args), expected, 1e-4)


def test_gradient_needs_no_jit():
    args = ramp(2) / 2, ramp(12)
    assert_close(jax.grad(sharded_loss)(*args), jax.jit(jax.grad(plain_loss))(*args))


def test_gradient_through_a_gathered_output_counts_each_shard_once():
    fn = mapped(lambda x: lax.all_gather(x**2, "i", tiled=True), out_specs=P())
    assert_close(jax.grad(lambda x: fn(x) @ ramp(4))(ramp(4)), 2 * ramp(4) ** 2)


def test_gradient_through_a_solver_that_communicates():
    def solve(diagonal, b, total):
        return cg(lambda v: diagonal * v + total(v), b, maxiter=8, tol=1e-7)[0]

    def body(diagonal, b):
        whole = lambda x: lax.all_gather(x, "i", tiled=True)
        total = lambda v: lax.psum(v[lax.axis_index("i")], "i")
        return solve(whole(diagonal), whole(b), total)

    def gradient(fn):
        loss = lambda *args: jnp.sum(fn(*args) ** 2)
        return jax.jit(jax.grad(loss, (0, 1)))(ramp(4), ramp(4) ** 2)

    expected = gradient(lambda d, b: solve(d, b, jnp.sum))
    assert_close(gradient(mapped(body, out_specs=P())), expected, 1e-3)


def with_rule(forward, backward):
    """`forward` with `backward(cotangent, *args)` as its rule."""
    fn = jax.custom_vjp(forward)
    fn.defvjp(lambda *args: (forward(*args), args), lambda a, ct: backward(ct, *a))
    return fn


clip_gradient = with_rule(lambda w: w, lambda ct, w: (jnp.clip(ct, -1.5, 1.5),))
product = with_rule(jnp.multiply, lambda ct, w, x: (ct * x, ct * w))
summing_product = with_rule(
    lambda w, x: w * x, lambda ct, w, x: (lax.psum(ct * x, "i"), ct * w)
)
fan_out = with_rule(
    lambda w: lax.pcast(w, "i", to="varying"), lambda ct, w: (lax.psum(ct, "i"),)
)
fan_in = with_rule(
    lambda x: lax.psum(x, "i"), lambda ct, x: (lax.pcast(ct, "i", to="varying"),)
)
RULES_FOR_JAX = {
    "nonlinear_on_shared": lambda w, x: jax.jit(lambda w, x: clip_gradient(w) * x)(
        w, x
    ),
    "nonlinear_on_cast": lambda w, x: (
        clip_gradient(lax.pcast(w, "i", to="varying")) * x
    ),
    "sums_for_itself": summing_product,
    "fan_out": lambda w, x: fan_out(w) * x,
    "fan_in": lambda w, x: fan_in(w * x) * x,
}


@pytest.mark.parametrize("name", RULES_FOR_JAX)
def test_backward_rule_that_jax_accepts_means_the_same(name):
    def gradient(**options):
        fn = mapped(RULES_FOR_JAX[name], SHARED_AND_SPLIT, **options)
        return jax.jit(jax.grad(lambda *a: fn(*a).sum(), (0, 1)))(ramp(1), ramp(4))

    assert_close(gradient(), gradient(using=jax.shard_map))


@pytest.mark.parametrize("beside", [lambda: 0, lambda: jax.new_ref(jnp.zeros(()))[...]])
def test_cast_before_a_nonlinear_rule_is_not_ignored_where_jax_refuses(beside):
    def gradient(prepare):
        body = lambda w, x: running_total(clip_gradient(prepare(w)) * x[:, None])
        fn = mapped(lambda w, x: body(w, x) + beside(), SHARED_AND_SPLIT)
        return jax.jit(jax.grad(lambda w: fn(w, ramp(4)).sum()))(ramp(1))

    with pytest.raises(ValueError, match="rule that is not linear"):
        gradient(lambda w: lax.pcast(w, "i", to="varying"))
    assert_close(gradient(lambda w: w), np.float32([1.5]))
    each_clipped = np.minimum(ramp(4), 1.5).sum(keepdims=True)
    assert_close(gradient(lambda w: w + 0 * lax.axis_index("i")), each_clipped)


def test_backward_rule_for_one_device_needs_no_sum():
    both = with_rule(
        lambda w, x: (2 * w, w * x),
        lambda cts, w, x: (2 * cts[0] + cts[1] * x, cts[1] * w),
    )
    fn = mapped(both, SHARED_AND_SPLIT, SHARED_AND_SPLIT)
    gradient = jax.grad(lambda w: sum(y.sum() for y in fn(w, ramp(4))))(ramp(1))
    assert_close(gradient, 2 + ramp(4).sum(keepdims=True))


def test_backward_rule_that_would_sum_twice_is_refused():
    body = lambda w, x: running_total(fan_out(w) * x[:, None])
    fn = mapped(body, SHARED_AND_SPLIT)
    with pytest.raises(ValueError, match="custom_vjp rule meets a collective"):
        jax.grad(lambda w: fn(w, ramp(8)).sum())(ramp(1))


def test_jacrev_inside():
    w = ramp(2)
    each = jax.jacrev(lambda x: recurrence(w, x))
    assert_close(
        mapped(each)(ramp(12)), jax.jit(jax.vmap(each))(ramp(4, 3)).reshape(8, 3)
    )


def rounded_up(x):
    """A count that JAX types as shared, although each shard's loop has its own."""
    return lax.while_loop(lambda n: n < x[0], lambda n: n + 1, jnp.int32(0))


def on_the_host(x):
    return jax.pure_callback(np.ceil, jax.ShapeDtypeStruct((), x.dtype), x[0])


@pytest.mark.parametrize("factor", [rounded_up, on_the_host])
def test_gradient_is_right_where_jax_mistakes_a_value_for_shared(factor):
    def needs_the_mesh(w, x):
        return jax.new_ref(jnp.zeros(1))[...] + w * factor(x)

    fn = mapped(needs_the_mesh, SHARED_AND_SPLIT)
    assert jax.jit(jax.grad(lambda w: fn(w, ramp(4)).sum()))(1.0) == 1 + 1 + 2 + 2

    inside = lambda w, x: jax.grad(lambda w: w * factor(x) + w * x[0])(w)[None]
    expected = np.ceil(ramp(4)) + ramp(4)
    assert_close(mapped(inside, SHARED_AND_SPLIT)(1.0, ramp(4)), expected)


def test_backward_rule_for_one_device_may_stand_beside_a_cast():
    body = lambda w, x: product(w, x) + lax.pcast(w, "i", to="varying")
    loss = lambda w: mapped(body, SHARED_AND_SPLIT)(w, ramp(4)).sum()
    assert_close(jax.jit(jax.grad(loss))(ramp(1)), np.float32([5 + 4]))


def with_two_derivatives(fn):
    def at(w):
        slope = jax.grad(lambda w: jnp.sum(fn(w, ramp(4)) ** 2))
        return slope(w), jax.grad(lambda w: slope(w).sum())(w)

    return jax.jit(at)(ramp(1))


def summed_gradient(w, x):
    return jax.grad(lambda w: lax.psum(jnp.sum(w**3 * x), "i"))(w)


@pytest.mark.parametrize(
    "mistyped",
    [
        lambda w, x: jax.nn.relu(w * rounded_up(x)),
        lambda w, x: w * on_the_host(x),
        lambda w, x: lax.cond(x[0] > 1, jnp.square, jnp.sin, w),
    ],
    ids=["loop", "callback", "branch"],
)
def test_outer_gradient_is_right_beside_a_summed_inner_one(mistyped):
    def body(w, x):
        return summed_gradient(w, x) + mistyped(w, x) + summing_product(w, x)

    def plain(w, x):
        each = jnp.concatenate([mistyped(w, own[None]) for own in x])
        return 3 * w**2 * x.sum() + each + w * x

    sharded = mapped(body, SHARED_AND_SPLIT)
    assert_close(with_two_derivatives(sharded), with_two_derivatives(plain), 1e-4)


def on_half_the_mesh(body):
    return mapped(body, SHARED_AND_SPLIT, mesh=auto_mesh(i=4, j=2), axis_names={"i"})


def test_outer_gradient_is_refused_where_mistaken_types_must_stay():
    inner = sw.shard_map(jnp.cos, in_specs=P(), out_specs=P(), axis_names={"j"})
    body = lambda w, x: summed_gradient(w, x) + w * rounded_up(x) + inner(x)
    loss = lambda w: on_half_the_mesh(body)(w, ramp(4)).sum()
    jax.eval_shape(loss, ramp(1))
    with pytest.raises(ValueError, match="Cannot differentiate"):
        jax.eval_shape(jax.grad(loss), ramp(1))


def constrained(body, is_typable):
    def needs_the_mesh(w, x):
        zero = 0.0 if is_typable else 0 * running_total(x)
        return lax.with_sharding_constraint(body(w, x) + zero, P())

    return on_half_the_mesh(needs_the_mesh)


average = with_rule(lambda w: w, lambda ct, w: (lax.pmean(ct, "i"),))
RULES_AND_MEANINGS = {
    "sums_for_itself": (jax.checkpoint(summing_product), jnp.multiply),
    "nonlinear": (lambda w, x: clip_gradient(w) * x,) * 2,
    "fan_in": (lambda w, x: fan_in(w * x) * x, lambda w, x: jnp.sum(w * x) * x),
    "averages": (lambda w, x: average(w) * x, jnp.multiply),
}


@pytest.mark.parametrize("name", RULES_AND_MEANINGS)
def test_backward_rule_means_the_same_under_the_mesh_without_types(name):
    body, plain = RULES_AND_MEANINGS[name]
    sharded = constrained(body, is_typable=False)
    assert_close(with_two_derivatives(sharded), with_two_derivatives(plain), 1e-4)


def test_backward_rule_that_may_hide_a_cast_is_refused_under_the_mesh():
    fn = constrained(lambda w, x: fan_out(w) * x, is_typable=False)
    with pytest.raises(ValueError, match="custom_vjp rule meets a collective"):
        with_two_derivatives(fn)


def test_backward_rule_for_one_device_may_stand_beside_a_constraint():
    sharded = constrained(product, is_typable=True)
    assert_close(with_two_derivatives(sharded), with_two_derivatives(jnp.multiply))
