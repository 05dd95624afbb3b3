"""One chain's loop.

NumPyro's own is a static argument of a `jit`, whose cache would keep every run's data.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpyro.util import nested_attrgetter

from shardwise._jaxpr.types import PyTree


class Schedule(NamedTuple):
    """Which steps a chain takes, and what it keeps of them.

    Attributes:
        skipped: How many of the `steps` come before those that are thinned and kept.
        rows: The length of the results. Rows that no step fills are zero.
        fields: The parts of the state to keep. The first is the sample.
        removed: The sites to leave out of the sample.
    """

    warmup: int
    steps: int
    skipped: int
    thinning: int
    rows: int
    fields: tuple[str, ...]
    removed: tuple[str, ...]


def draw(
    sample: Callable[[PyTree], PyTree],
    postprocess: Callable[[PyTree], PyTree],
    first: PyTree,
    schedule: Schedule,
) -> tuple[dict[str, PyTree], PyTree]:
    """The kept fields, with a row for each draw, and the last state."""
    _, steps, skipped, thinning, rows, fields, removed = schedule
    skipped += (steps - skipped) % thinning  # So that the last step is kept.

    def kept(state: PyTree) -> dict[str, PyTree]:
        values = {name: nested_attrgetter(name)(state) for name in fields}
        sites = postprocess(values[fields[0]])
        return values | {fields[0]: _without(sites, removed)}

    def step(i: Array, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        state, tables = sample(carry[0]), carry[1]

        def keep(tables: PyTree) -> PyTree:
            row = lax.div(i - skipped, thinning)
            return jax.tree.map(lambda t, x: t.at[row].set(x), tables, kept(state))

        if skipped == steps:
            return state, tables
        return state, lax.cond(i >= skipped, keep, lambda tables: tables, tables)

    blank = lambda x: jnp.zeros((rows, *x.shape), x.dtype)
    tables = jax.tree.map(blank, jax.eval_shape(kept, first))
    last, tables = lax.fori_loop(0, steps, step, (first, tables))
    return tables, last


def _without(sites: PyTree, removed: tuple[str, ...]) -> PyTree:
    if not removed:
        return sites
    names = list(sites) if isinstance(sites, dict) else []
    if unknown := [name for name in removed if name not in names]:
        raise ValueError(
            f"`extra_fields` leaves out the sites {unknown}, but the sample has only "
            f"{names}."
        )
    return {name: x for name, x in sites.items() if name not in removed}
