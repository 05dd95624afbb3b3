"""Members written with other libraries run whole on lanes, and agree with vmap."""

import blackjax
import diffrax
import jax
import jax.numpy as jnp
import jax.random as jr
import lineax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optimistix
import pytest
from numpyro.infer.util import log_density
from support.lanes import QUICKLY

import shardwise as sw

RATES = np.linspace(0.5, 3, 9, dtype=np.float32)
TIMES = np.linspace(0, 1, 15, dtype=np.float32)


def _solve(rate, solver, **options):
    term = diffrax.ODETerm(lambda t, y, rate: jnp.stack([y[1], -rate * jnp.sin(y[0])]))
    return diffrax.diffeqsolve(term, solver, 0, 1, 0.1, jnp.ones(2), rate, **options)


def diffrax_adaptive(key, rate):
    controller, saved = diffrax.PIDController(1e-5, 1e-5), diffrax.SaveAt(ts=TIMES)
    return _solve(
        rate, diffrax.Bosh3(), stepsize_controller=controller, saveat=saved
    ).ys


def diffrax_gradient(key, rate):
    return jax.grad(lambda r: _solve(r, diffrax.Euler(), max_steps=16).ys.sum())(rate)


def optimistix_least_squares(key, rate):
    residuals = lambda p, _: p[0] * jnp.exp(-p[1] * TIMES) - 2 * jnp.exp(-rate * TIMES)
    solver = optimistix.LevenbergMarquardt(1e-5, 1e-5)
    return optimistix.least_squares(residuals, solver, jnp.ones(2)).value


def lineax_solvers(key, rate):
    matrix = jnp.outer(TIMES[:4], TIMES[:4]) + rate * jnp.eye(4)
    operator = lineax.MatrixLinearOperator(matrix, lineax.positive_semidefinite_tag)
    solvers = lineax.LU(), lineax.Cholesky(), lineax.CG(1e-5, 1e-5)
    return [lineax.linear_solve(operator, TIMES[4:8], s).value for s in solvers]


def blackjax_nuts(key, rate):
    kernel = blackjax.nuts(lambda x: -rate * x @ x, 0.2, jnp.ones(2))
    state, info = kernel.step(key, kernel.init(jnp.ones(2)))
    return state.position, info.num_integration_steps


def numpyro_model(key, rate):
    def model(observed=None):
        scale = numpyro.sample("scale", dist.LogNormal(0.0, 1 / rate))
        with numpyro.plate("rows", len(TIMES)):
            return numpyro.sample("y", dist.Laplace(TIMES, scale), obs=observed)

    y = numpyro.handlers.seed(model, key)()
    density = lambda scale: log_density(model, (y,), {}, {"scale": scale})[0]
    return y, jax.value_and_grad(density)(rate)


@pytest.mark.parametrize(
    "member",
    [
        diffrax_adaptive,
        diffrax_gradient,
        optimistix_least_squares,
        lineax_solvers,
        blackjax_nuts,
        numpyro_model,
    ],
)
def test_library_code_runs_unchanged(member):
    args, member = (jr.split(jr.key(0), len(RATES)), RATES), jax.jit(member)
    found = sw.ensemble(member, backend="lanes")(*args)
    expected = jax.jit(jax.vmap(member), compiler_options=QUICKLY)(*args)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-3, atol=1e-4)


def test_an_error_inside_a_primitives_definition_raises_for_its_member():
    def member(corner):
        matrix = jnp.ones((2, 2)).at[0, 0].set(corner)
        return lineax.linear_solve(lineax.MatrixLinearOperator(matrix), TIMES[:2]).value

    with pytest.raises(Exception, match=r"(?s)member 1 .*linear solver"):
        sw.ensemble(member, backend="lanes")(jnp.array([2.0, 1.0, 3.0])).tolist()


def test_a_solver_that_runs_out_of_steps_raises_for_its_member():
    def member(end):
        term = diffrax.ODETerm(lambda t, y, _: -y)
        return diffrax.diffeqsolve(
            term, diffrax.Euler(), 0, end, 0.1, 1.0, max_steps=8
        ).ys

    with pytest.raises(
        Exception, match=r"(?s)member 2 .*maximum number of solver steps"
    ):
        sw.ensemble(member, backend="lanes")(jnp.array([0.3, 0.5, 2.0, 0.1])).tolist()
