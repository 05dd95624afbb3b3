"""A stiff parameter sweep: Robertson's chemical kinetics, with an implicit solver.

Three reactions, with rates nine orders of magnitude apart, are followed over sixteen
decades of time. Each member is an unchanged diffrax solve for its own rates, with its
own step sizes and Newton iterations.

The first member has Robertson's rates, for which the solution at the last time is
published as problem ROBER of the Test Set for IVP Solvers (Mazzia and Magherini).
"""

import time
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from matplotlib.figure import Figure

import shardwise as sw

OUTPUT = Path(__file__).parent / "output"
RATES = np.array([0.04, 3e7, 1e4])
TIMES = np.logspace(-5, 11, 65)
PUBLISHED = np.array([0.2083340149701255e-7, 0.8333360770334713e-13, 0.999999979166505])


def reactions(_, y, rates):
    """A -> B, 2B -> B + C, and B + C -> A + C."""
    slow, fast, back = rates * jnp.stack([y[0], y[1] ** 2, y[1] * y[2]])
    return jnp.stack([back - slow, slow - fast - back, fast])


def solve(rates):
    """One member: the concentrations at `TIMES`, and how many steps they took."""
    # Fresh Jacobians need far fewer steps here than diffrax's default root finder.
    newton = diffrax.with_stepsize_controller_tols(optimistix.Newton)()
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(reactions),
        diffrax.Kvaerno5(root_finder=newton),
        t0=0.0,
        t1=TIMES[-1],
        dt0=1e-6,
        y0=jnp.array([1.0, 0.0, 0.0]),
        args=rates,
        saveat=diffrax.SaveAt(ts=TIMES),
        stepsize_controller=diffrax.PIDController(rtol=1e-7, atol=1e-16),
    )
    return solution.ys, solution.stats["num_steps"]


def plot(concentrations, path):
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    scaled = np.moveaxis(concentrations * [1, 1e4, 1], -1, 0)
    for label, y in zip(["A", "$10^4$ B", "C"], scaled):
        axes.fill_between(TIMES, *np.quantile(y, [0.05, 0.95], axis=0), alpha=0.25)
        axes.plot(TIMES, y[0], label=label)
    title = "Robertson's rates, and the middle 90% of the sweep"
    axes.set(xscale="log", xlabel="time", ylabel="concentration", title=title)
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)


def main(members=4096, output=OUTPUT):
    # Each rate is from half to twice Robertson's.
    rates = RATES * 2 ** np.random.default_rng(0).uniform(-1, 1, (members, 3))
    rates[0] = RATES

    start = time.perf_counter()
    with jax.enable_x64(True):
        concentrations, steps = jax.device_get(sw.ensemble(solve)(rates))
    seconds = time.perf_counter() - start
    print(f"{members:,} solves of {steps.min()} to {steps.max()} steps", end=" ")
    print(f"took {seconds:.1f} s, compilation included.\n")

    print(f"{'at t = 1e11':12}{'solved':>15}{'published':>15}")
    for name, solved, published in zip("ABC", concentrations[0, -1], PUBLISHED):
        print(f"{name:12}{solved:15.7e}{published:15.7e}")
    plot(concentrations, output / "robertson.png")
    print(f"\nSaved {output / 'robertson.png'}")
    return rates, concentrations


if __name__ == "__main__":
    main()
