import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.ensembles import assert_close, assert_same_bits, mesh_of

import shardwise as sw

X = np.linspace(0.1, 1.5, 7, dtype=np.float32)
W = np.array([0.7, -0.2], np.float32)


def lanes(member, *axes, **options):
    return sw.ensemble(member, *axes, backend="lanes", **options)


def path(x, w):
    step = lambda x, t: (x + 0.1 * jnp.sin(w[0] * x + t) + w[1], x)
    end, xs = lax.scan(step, x, jnp.arange(4.0))
    return jax.nn.relu(end) * xs.sum(), (x > 1).astype(int)


TRANSFORMS = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x, w)),
    "jacfwd": lambda f: jax.jacfwd(f, 1),
    "grad": lambda f: jax.value_and_grad(f, (0, 1)),
    "hessian": lambda f: jax.hessian(f, 1),
    "grad of grad": lambda f: jax.grad(lambda x, w: jax.grad(f, 1)(x, w)[0], 1),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f), 1),
    "linearize": lambda f: lambda x, w: jax.linearize(f, x, w)[1](x, w),
    "grad of scan": lambda f: jax.grad(
        lambda x, w: lax.fori_loop(0, 2, lambda _, y: f(x * y, w) / 9, 1.0), 1
    ),
    "grad of vmap": lambda f: jax.grad(
        lambda x, w: jax.vmap(f, (None, 0))(x, jnp.stack([w, -w])).sum(), 1
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives_agree_with_vmap(name):
    def derivative(mapper):
        mapped = mapper(path, (0, None))
        return jax.jit(TRANSFORMS[name](lambda x, w: mapped(x, w)[0].sum()))(X, W)

    assert_close(derivative(lanes), derivative(jax.vmap), 1e-4)


def test_a_shared_result_has_a_gradient_without_members():
    mapped = lanes(lambda x, w: (x * w, jnp.exp(w)), (0, None), (0, None))
    assert_close(jax.grad(lambda w: mapped(X[:0], w)[1])(0.0), np.float32(1))


def test_gradients_pass_through_the_checkpointed_adjoint_of_diffrax():
    def member(y0, rate):
        term = diffrax.ODETerm(lambda t, y, _: -rate * y)
        control = diffrax.PIDController(rtol=1e-5, atol=1e-6)
        return diffrax.diffeqsolve(
            term,
            diffrax.Bosh3(),
            0,
            1,
            0.1,
            y0,
            stepsize_controller=control,
            max_steps=64,
        ).ys[0]

    mapped = lanes(member, (0, None), mesh=mesh_of(2))
    by_start, by_rate = jax.grad(lambda *a: mapped(*a).sum(), (0, 1))(X, 0.8)
    np.testing.assert_allclose(by_start, np.exp(-0.8), rtol=1e-3)
    np.testing.assert_allclose(by_rate, -np.exp(-0.8) * X.sum(), rtol=1e-3)


def interacting(x, w):
    def step(x, _):
        ring = [(i, (i + 1) % len(X)) for i in range(len(X))]
        other = lax.ppermute(x, "i", ring) + lax.all_gather(x, "i")[2]
        return jnp.sin(w[0] * x + lax.pmean(x * x, "i")) + w[1] * other, None

    x = lax.scan(step, x, length=3)[0]
    return x, lax.psum(x, "i") * w[0]


@pytest.mark.parametrize("mesh", [None, mesh_of(3), mesh_of(7, explicit=True)])
def test_gradients_pass_through_collectives_and_shared_results(mesh):
    def gradient(mapper, **options):
        mapped = mapper(interacting, (0, None), (0, None), axis_name="i", **options)

        def loss(x, w):
            own, shared = mapped(x, w)
            return jnp.sum(own**2) + shared

        return jax.grad(loss, (0, 1))

    with jax.set_mesh(mesh):
        actual = gradient(lanes, mesh=mesh)(X, W)
    assert_close(actual, jax.jit(gradient(jax.vmap))(X, W), 1e-4)


def test_gradients_have_the_same_bits_on_1_3_and_8_devices():
    noise = np.random.default_rng(0).normal(size=1001)

    def gradient(mapper, **options):
        def loss(w, scale):
            member = lambda z, w: path(scale * z, w)[0]
            return mapper(member, (0, None), **options)(noise, w).mean()

        return jax.jit(jax.grad(loss, (0, 1)))(W, 0.5)

    expected = gradient(lanes)
    assert_close(expected, gradient(jax.vmap), 1e-4)
    for devices in (3, 8):
        assert_same_bits(gradient(lanes, mesh=mesh_of(devices)), expected)


def test_a_gradient_through_vmap_has_the_same_bits_on_a_mesh():
    def gradient(**options):
        mapped = lanes(lambda x, w: x * w, (0, None), **options)
        loss = lambda w, x: jax.vmap(mapped, (None, 0))(x, w).sum()
        return jax.jit(jax.grad(loss))(W, np.float32([1e8, 1, 1, 1, 1, -1e8]))

    assert gradient().tolist() == gradient(mesh=mesh_of(3)).tolist() == [4, 4]


def test_a_shared_gradient_does_not_take_members_times_parameters_of_memory():
    x, w = jnp.linspace(0, 1, 5000), jnp.linspace(-1, 1, 4096)

    def gradient(mapper, **options):
        mapped = mapper(lambda x, w: jnp.sin(x * w).sum(), (0, None), **options)
        return jax.jit(jax.grad(lambda w, x: mapped(x, w).sum())).lower(w, x).compile()

    compiled = gradient(lanes)
    assert compiled.memory_analysis().temp_size_in_bytes < x.size * w.nbytes / 3
    exact = np.asarray(x, float) @ np.cos(np.outer(x, w).astype(float))
    np.testing.assert_allclose(compiled(w, x), exact, rtol=1e-5)
    assert_same_bits(gradient(lanes, mesh=mesh_of(3))(w, x), compiled(w, x))


def test_a_member_prints_once_under_grad():
    seen = []

    def member(x, w):
        jax.debug.callback(lambda x: seen.append(float(x)), x)
        return jnp.sin(x * w)

    gradient = jax.grad(lambda w: sw.ensemble(member, (0, None))(X, w).sum())(0.5)
    jax.effects_barrier()
    assert_close(gradient, np.sum(X * np.cos(X * 0.5)))
    assert sorted(seen) == X.tolist()


def test_interacting_members_do_not_each_carry_a_large_gradient():
    x, w = jnp.linspace(0, 1, 4000), jnp.linspace(-1, 1, 2048)

    def member(x, w):
        at = (x * 1024).astype(int)
        step = lambda x, i: (x * w[at + i] + lax.pmean(x, "i") / 2, None)
        return lax.scan(step, x, jnp.arange(2))[0]

    def gradient(mapper):
        mapped = mapper(member, (0, None), axis_name="i")
        return jax.jit(jax.grad(lambda w, x: mapped(x, w).sum())).lower(w, x).compile()

    compiled = gradient(lanes)
    assert compiled.memory_analysis().temp_size_in_bytes < x.size * w.nbytes / 2
    assert_close(compiled(w, x), gradient(jax.vmap)(w, x), 1e-4)


@pytest.mark.parametrize("mesh", [None, mesh_of(3)])
def test_heavy_shared_work_is_done_once_and_differentiated(mesh):
    def member(x, w):
        return jnp.sin(x * jnp.log(jnp.exp(w).sum()))

    w = jnp.linspace(-9, -7, 5000)
    mapped = lanes(member, (0, None), mesh=mesh)
    gradient = lambda f: jax.value_and_grad(lambda w: f(X, w).sum())(w)
    assert "once, for all members" in str(mapped.explain(X, w))
    assert_close(gradient(mapped), gradient(jax.vmap(member, (0, None))))


def test_residuals_do_not_cross_a_collective_as_members_times_steps():
    x, steps = jnp.linspace(0, 1, 4000), 100

    def member(x, w):
        x = lax.fori_loop(0, steps, lambda _, x: x + jnp.sin(w * x) / steps, x)
        return lax.pmean(x, "i") ** 2

    def gradient(mapper):
        loss = mapper(member, (0, None), None, axis_name="i")
        return jax.jit(jax.grad(loss, 1)).lower(x, 0.5).compile()

    compiled = gradient(lanes)
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes * steps / 4
    assert_close(compiled(x, 0.5), gradient(jax.vmap)(x, 0.5))
