"""What to tell the user when a result is less than they asked for."""

import itertools
from collections.abc import Iterator

import numpy as np

from .grid import Grid
from .results.goal import Goal
from .results.memory import REMEDY
from .results.records import Record
from .results.statistics import Statistics
from .serialise import structure

_FAILURES_NAMED = 5


def describe(
    record: Record, grid: Grid, goal: Goal, tree: structure.Structure, room: int
) -> Iterator[str]:
    """`room` is how many members of a point fit in memory."""
    statistics = record.statistics
    done, count = statistics.done, statistics.count
    if Goal(room, goal.tolerances).next(statistics):
        most = "at most " * (goal.tolerances is not None) + str(goal.n * grid.points)
        yield f"Interrupted: the result covers {done} of {most} members."
    elif goal.next(statistics):
        yield (
            f"Stopped short of `until_stderr`: the outputs of {room:,} members"
            f"{' a point' * bool(grid.shape)} fill the memory that this process can "
            f"have. The result holds those. {REMEDY}"
        )
    elif not (converged := goal.converged(statistics)).all():
        yield _unconverged(statistics, grid, goal, tree, ~converged)
    if count < done:
        numbers = itertools.chain.from_iterable(record.failures())
        first = np.fromiter(itertools.islice(numbers, _FAILURES_NAMED), np.int64)
        indices = np.transpose(grid.index(first)).tolist()
        named = ", ".join(str(tuple(at) if grid.shape else at[0]) for at in indices)
        more = ", ..." if done - count > _FAILURES_NAMED else ""
        yield (
            f"{done - count} of {done} members failed ({named}{more}) and are left out "
            "of the statistics. See `result.failed` and `result.replay(i)`."
        )


def _unconverged(
    statistics: Statistics,
    grid: Grid,
    goal: Goal,
    tree: structure.Structure,
    missed: np.ndarray,
) -> str:
    point, bound = int(missed.argmax()), "replicates" if grid.shape else "n"
    where = ""
    if grid.shape:
        where = f" at {missed.sum():,} of {grid.points:,} points"
        where += f", such as {grid.show_point(point)}"
    at = np.unravel_index(point, grid.shape)
    leaf, summary, within = next(
        x for x in goal.verdicts(statistics) if not x[2][at].all()
    )
    value = np.unravel_index(within[at].argmin(), within[at].shape)
    name = structure.labels("outputs", tree)[leaf] + "".join(f"[{i}]" for i in value)
    stderr = np.asarray(summary.stderr)[at + value]
    tolerance = np.broadcast_to(goal.watched[leaf], within.shape)[at + value]
    if not np.isfinite(stderr):
        why = "has no stderr, as it has a NaN or an infinity, or too few valid members"
    elif stderr > tolerance:
        needed = goal.n * (stderr / tolerance) ** 2
        why = f"has a stderr of {stderr:.2g}, not {tolerance:.2g}"
        why += f", which needs about {needed:.2g} members"
    else:
        why = "has not varied, so its stderr of 0 may hide a rare event"
    return (
        f"Reached {bound}={goal.n} without converging to `until_stderr`{where}: "
        f"`{name}` {why}. Raise `{bound}`, which continues a store, or give None as "
        "the tolerance of an output that does not matter. See `result.converged`."
    )
