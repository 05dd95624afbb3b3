"""More members, of other kinds than those in `workloads.py`, as users write them.

python compare.py --table everyday:WORKLOADS
"""

import jax
import jax.numpy as jnp
import jax.random as jr
from workloads import Problem, Workload


def ising(n: int) -> Problem:
    """Lattice Monte Carlo: single-spin Metropolis flips on a 16 x 16 Ising model."""
    side, flips = 16, 2000

    def member(key, beta):
        def flip(spins, key):
            site_key, accept_key = jr.split(key)
            i, j = jr.randint(site_key, (2,), 0, side)
            field = (
                spins[(i + 1) % side, j]
                + spins[i - 1, j]
                + spins[i, (j + 1) % side]
                + spins[i, j - 1]
            )
            accept = jr.uniform(accept_key) < jnp.exp(-2 * beta * spins[i, j] * field)
            return spins.at[i, j].multiply(jnp.where(accept, -1, 1)), None

        start = jnp.ones((side, side), jnp.int32)
        spins, _ = jax.lax.scan(flip, start, jr.split(key, flips))
        return spins.mean()

    return member, (jr.split(jr.key(10), n), jnp.linspace(0.2, 0.6, n))


def kalman(n: int) -> Problem:
    """The likelihood of a track under a Kalman filter, for many noise levels."""
    track = jnp.cumsum(jr.normal(jr.key(11), (100, 2)), axis=0)
    move, observe = jnp.eye(4) + 0.1 * jnp.eye(4, k=2), jnp.eye(2, 4)

    def member(noise):
        def step(belief, y):
            mean, cov = belief
            mean, cov = move @ mean, move @ cov @ move.T + noise[0] * jnp.eye(4)
            spread = observe @ cov @ observe.T + noise[1] * jnp.eye(2)
            gain = jnp.linalg.solve(spread, observe @ cov).T
            fit = jax.scipy.stats.multivariate_normal.logpdf(y, observe @ mean, spread)
            mean += gain @ (y - observe @ mean)
            return (mean, cov - gain @ spread @ gain.T), fit

        return jax.lax.scan(step, (jnp.zeros(4), jnp.eye(4)), track)[1].sum()

    return member, (jr.uniform(jr.key(12), (n, 2), minval=0.1, maxval=2.0),)


def particle_filter(n: int) -> Problem:
    """A bootstrap filter for stochastic volatility: 128 particles, 50 resamplings."""
    particles, returns = 128, jr.normal(jr.key(13), (50,))

    def member(key):
        def step(state, inputs):
            key, y = inputs
            move_key, pick_key = jr.split(key)
            state = 0.95 * state + 0.3 * jr.normal(move_key, (particles,))
            log_weights = jax.scipy.stats.norm.logpdf(y, scale=jnp.exp(state / 2))
            ladder = (jnp.arange(particles) + jr.uniform(pick_key)) / particles
            chosen = jnp.searchsorted(jnp.cumsum(jax.nn.softmax(log_weights)), ladder)
            return state[chosen], jax.nn.logsumexp(log_weights) - jnp.log(particles)

        inputs = (jr.split(key, len(returns)), returns)
        return jax.lax.scan(step, jnp.zeros(particles), inputs)[1].sum()

    return member, (jr.split(jr.key(14), n),)


def sde(n: int) -> Problem:
    """A double-well SDE in diffrax, on a virtual Brownian tree, saved at 11 times."""
    import diffrax

    def member(key):
        noise = diffrax.VirtualBrownianTree(0.0, 1.0, 1e-3, (), key)
        terms = diffrax.MultiTerm(
            diffrax.ODETerm(lambda t, y, _: y - y**3),
            diffrax.ControlTerm(lambda t, y, _: 0.5, noise),
        )
        saveat = diffrax.SaveAt(ts=jnp.linspace(0.0, 1.0, 11))
        return diffrax.diffeqsolve(
            terms, diffrax.Heun(), 0.0, 1.0, 0.02, 0.1, saveat=saveat
        ).ys

    return member, (jr.split(jr.key(15), n),)


def rollout(n: int) -> Problem:
    """A shared 3-32-32-1 policy network swings a noisy pendulum for 100 steps."""
    shapes = [(32, 3), (32, 32), (1, 32)]
    layers = [jr.normal(jr.key(k), s) / s[1] ** 0.5 for k, s in enumerate(shapes)]

    def member(key):
        def step(state, key):
            angle, speed = state
            x = jnp.stack([jnp.cos(angle), jnp.sin(angle), speed])
            for weights in layers:
                x = jnp.tanh(weights @ x)
            torque = x[0] + 0.1 * jr.normal(key)
            speed += 0.05 * (torque - 10 * jnp.sin(angle) - 0.5 * speed)
            return (angle + 0.05 * speed, speed), -(angle**2 + 0.1 * torque**2)

        start_key, run_key = jr.split(key)
        start = tuple(jr.uniform(start_key, (2,), minval=-1.0))
        return jax.lax.scan(step, start, jr.split(run_key, 100))[1].sum()

    return member, (jr.split(jr.key(16), n),)


def least_squares(n: int) -> Problem:
    """Levenberg-Marquardt in optimistix: a decay curve through 32 points, float64."""
    import optimistix

    times = jnp.linspace(0.0, 4.0, 32)

    def residuals(p, data):
        return p[0] * jnp.exp(-p[1] * times) + p[2] - data

    def member(data):
        solver = optimistix.LevenbergMarquardt(rtol=1e-8, atol=1e-8)
        return optimistix.least_squares(
            residuals, solver, jnp.array([1.0, 1.0, 0.0]), data, throw=False
        ).value

    curve = 2 * jnp.exp(-1.3 * times) + 0.5
    return member, (curve + 0.05 * jr.normal(jr.key(17), (n, 32)),)


def numpyro_nuts(n: int) -> Problem:
    """NumPyro's own NUTS on a Poisson regression with 40 rows."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer.hmc import hmc
    from numpyro.infer.util import initialize_model

    x = jr.normal(jr.key(18), (40, 3))
    counts = jr.poisson(jr.key(19), jnp.exp(x @ jnp.array([0.3, -0.2, 0.1]) + 1))

    def model():
        scale = numpyro.sample("scale", dist.HalfNormal(1.0))
        slope = numpyro.sample("slope", dist.Normal(0.0, 1.0).expand([3]))
        level = numpyro.sample("level", dist.Normal(0.0, 2.0))
        numpyro.sample(
            "y", dist.Poisson(jnp.exp(x @ slope * scale + level)), obs=counts
        )

    info = initialize_model(jr.key(20), model)
    start = jax.tree.map(jnp.zeros_like, info.param_info.z) | {"level": jnp.array(1.0)}

    def member(key):
        init, sample = hmc(info.potential_fn, algo="NUTS")
        fixed = {"adapt_step_size": False, "adapt_mass_matrix": False}
        state = init(start, 0, step_size=0.04, rng_key=key, **fixed)
        return jax.lax.fori_loop(0, 5, lambda _, state: sample(state), state).z

    return member, (jr.split(jr.key(21), n),)


def tall_data(n: int) -> Problem:
    """A few BlackJAX HMC chains on a logistic regression with 100,000 rows."""
    import blackjax

    features, truth = jr.normal(jr.key(22), (100_000, 8)), jnp.linspace(-1, 1, 8)
    labels = jr.bernoulli(jr.key(23), jax.nn.sigmoid(features @ truth))

    def log_density(weights):
        logits = features @ weights
        return (
            jnp.sum(labels * logits - jax.nn.softplus(logits)) - weights @ weights / 2
        )

    kernel = blackjax.hmc(log_density, 0.001, jnp.ones(8), 8)

    def member(key):
        step = lambda state, key: (kernel.step(key, state)[0], None)
        return jax.lax.scan(step, kernel.init(truth), jr.split(key, 5))[0].position

    return member, (jr.split(jr.key(24), n),)


def reservoir(n: int) -> Problem:
    """An echo-state network: nearly all its work is a shared 512 x 512 matrix."""
    weights = jr.normal(jr.key(25), (512, 512)) * 0.8 / 512**0.5

    def member(key):
        drive = jr.normal(key, (512,))
        step = lambda _, state: jnp.tanh(weights @ state + drive)
        return jax.lax.fori_loop(0, 20, step, jnp.zeros(512)).mean()

    return member, (jr.split(jr.key(26), n),)


def bootstrap(n: int) -> Problem:
    """Bootstrap quartiles of 200 observations: a resample and a sort."""
    sample = jr.exponential(jr.key(27), (200,))

    def member(key):
        resample = jr.choice(key, sample, sample.shape)
        return jnp.quantile(resample, jnp.array([0.25, 0.5, 0.75]))

    return member, (jr.split(jr.key(28), n),)


WORKLOADS = {
    "ising": Workload(ising, 2048, agreement=0.99),
    "kalman": Workload(kalman, 4096),
    "particle_filter": Workload(particle_filter, 1024, agreement=0.9),
    "sde": Workload(sde, 2048),
    "rollout": Workload(rollout, 4096),
    "least_squares": Workload(least_squares, 4096, x64=True),
    "numpyro_nuts": Workload(numpyro_nuts, 1024, agreement=0.9),
    "tall_data": Workload(tall_data, 4),
    "reservoir": Workload(reservoir, 1024),
    "bootstrap": Workload(bootstrap, 8192),
}
