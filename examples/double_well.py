"""How long a damped particle takes to leave a well of barrier * (x**2 - 1)**2."""

from pathlib import Path

import diffrax as dfx
import jax.numpy as jnp
import jax.random as jr
from matplotlib.figure import Figure

import shardwise as sw

GRID = {"barrier": [1, 2, 3], "friction": [0.125, 0.25, 0.5, 1, 2, 4, 8]}


def escape_time(key, barrier, friction):
    force = lambda x, v: jnp.array([v, 4 * barrier * x * (1 - x**2) - friction * v])
    kick = lambda t, y, _: jnp.array([0, jnp.sqrt(2 * friction)])  # At temperature 1.
    noise = dfx.ControlTerm(kick, dfx.UnsafeBrownianPath((), key))
    sde = dfx.MultiTerm(dfx.ODETerm(lambda t, y, _: force(*y)), noise)
    start, crossed = jnp.array([-1.0, 0]), dfx.Event(lambda t, y, args, **_: y[0] > 0.5)
    options = {"event": crossed, "adjoint": dfx.ForwardMode(), "max_steps": None}
    return dfx.diffeqsolve(sde, dfx.Heun(), 0, 2**14, 2**-5, start, **options).ts[0]


def main(stderr=0.25, path=Path(__file__).parent / "output" / "double_well.png"):
    options = {"until_stderr": stderr, "quantiles": True, "keep": False}
    study = sw.sweep(escape_time, GRID, key=jr.key(0), replicates=10**6, **options)
    axes = Figure().add_subplot(xlabel="friction", ylabel="time: mean, 10% to 90%")
    for b, mean, *band in zip(GRID["barrier"], study.mean, *study.quantile([0.1, 0.9])):
        axes.loglog(GRID["friction"], mean, "o-", base=2, label=f"barrier {b}")
        axes.fill_between(GRID["friction"], *band, alpha=0.15)
    path.parent.mkdir(exist_ok=True)
    axes.legend().figure.savefig(path, dpi=150)
    return study


if __name__ == "__main__":
    print(main())
