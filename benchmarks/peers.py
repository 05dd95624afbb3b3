"""Times heston and gillespie beside Numba's `prange`, and heston beside hand-written C.

    python benchmarks/peers.py

Numba uses its own generator and float64, as its users would. The C needs `cc`.
"""

import subprocess
import tempfile
from pathlib import Path

import numba
import numpy as np
from timing import best
from workloads import WORKLOADS

import shardwise as sw


@numba.njit(parallel=True, fastmath=True)
def heston(n):
    steps, rate, rho = 252, 0.03, -0.7
    dt, payoffs = 1.0 / steps, np.empty(n)
    for i in numba.prange(n):
        log_price, variance, total = np.log(100.0), 0.04, 0.0
        for _ in range(steps):
            z0, z1 = np.random.standard_normal(), np.random.standard_normal()
            positive = max(variance, 0.0)
            scale = np.sqrt(positive * dt)
            log_price += (rate - 0.5 * positive) * dt + scale * z0
            shock = rho * z0 + np.sqrt(1 - rho**2) * z1
            variance += 1.5 * (0.04 - positive) * dt + 0.3 * scale * shock
            total += np.exp(log_price)
        payoffs[i] = max(total / steps - 100.0, 0.0)
    return payoffs


@numba.njit(parallel=True, fastmath=True)
def gillespie(n):
    population, rates, sizes = 1000, np.linspace(0.8, 3.0, n), np.empty((n, 2))
    for i in numba.prange(n):
        time, susceptible, infected = 0.0, population - 1, 1
        while infected > 0:
            infection = rates[i] * susceptible * infected / population
            total = infection + infected
            infects = np.random.random() * total < infection
            time += np.random.standard_exponential() / total
            susceptible -= infects
            infected += 2 * infects - 1
        sizes[i, 0], sizes[i, 1] = time, population - susceptible
    return sizes


def by_hand(ways: int) -> float:
    source = Path(__file__).with_name("heston_by_hand.c")
    with tempfile.TemporaryDirectory() as folder:
        program = str(Path(folder, "heston"))
        flags = ["-O3", "-march=native", "-fopenmp", f"-DWAYS={ways}"]
        subprocess.run(["cc", *flags, str(source), "-lm", "-o", program], check=True)
        return float(subprocess.check_output([program]).split()[-1]) / 1e3


def main() -> None:
    numba.set_parallel_chunksize(64)  # Members differ widely in length.
    ours = {}
    for name, peer in (("heston", heston), ("gillespie", gillespie)):
        n = WORKLOADS[name].members
        member, args = WORKLOADS[name].build(n)
        run = sw.ensemble(member)
        (ours[name],) = best(lambda run=run, args=args: run(*args))
        (theirs,) = best(lambda peer=peer, n=n: peer(n))
        print(
            f"{name:10} {1e3 * ours[name]:6.1f} ms, Numba {1e3 * theirs:6.1f} ms:"
            f" {theirs / ours[name]:.1f}x as fast"
        )
    hand, ways = min((by_hand(ways), ways) for ways in (1, 2, 4, 8))
    print(
        f"heston by hand {1e3 * hand:.1f} ms at WAYS={ways}:"
        f" ours takes {ours['heston'] / hand:.2f}x its time"
    )


if __name__ == "__main__":
    main()
