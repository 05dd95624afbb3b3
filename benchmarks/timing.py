"""How the benchmarks of ensembles take times."""

import time
from collections.abc import Callable
from typing import Any

import jax


def once(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def best(*runs: Callable[[], Any], seconds: float = 1.0) -> list[float]:
    """Each contender's best time. They take turns, so that noise hits all alike."""
    for run in runs:
        once(run)
    rounds, start = [], time.perf_counter()
    while len(rounds) < 3 or time.perf_counter() - start < seconds:
        rounds.append([min(once(run), once(run)) for run in runs])
    return [min(times) for times in zip(*rounds)]
