"""`run`, `sweep` and `open_run`."""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from shardwise._jaxpr.types import PyTree

from . import arguments, shortfalls
from .drive.chunks import Chunker
from .drive.driver import Driver
from .drive.engine import Backend, Engine
from .drive.progress import Interrupt, deferred_interrupt
from .grid import Grid
from .places import locate
from .results.goal import Goal
from .results.memory import MemoryRecord, require_room
from .results.result import Result
from .team import Team
from .tracing import points
from .tracing.inputs import Inputs
from .tracing.key import RunKey
from .tracing.recipe import MemberFunction, Recipe, Validity, neutral_context


def run(
    member: MemberFunction,
    n: int,
    *,
    key: jax.Array | np.ndarray | None = None,
    inputs: PyTree = None,
    keep: bool = True,
    quantiles: bool = False,
    until_stderr: PyTree = None,
    store: str | os.PathLike[str] | None = None,
    chunk: int | None = None,
    mesh: Mesh | None = None,
    backend: Literal["auto", "lanes", "xla"] = "auto",
    valid: Validity | None = None,
    on_error: Literal["raise", "record"] = "raise",
    force: bool = False,
    progress: bool = True,
) -> Result:
    """Run `n` members in chunks, with streaming statistics and a resumable store.

    On lanes, no bit of the result depends on `chunk`, `mesh` or interruptions. Ctrl-C
    drops the chunk in flight, and raises `KeyboardInterrupt`. Only a run that is
    unfinished and has no store instead returns what it has, with a warning.

    Args:
        member: Called as `member(key_i)`, `member(input_i)` or
            `member(key_i, input_i)`. It returns a pytree of arrays and keys.
        n: The number of members, at most `2**32`.
        key: Member `i` gets `jax.random.fold_in(key, i)`.
        inputs: A pytree of arrays, memory maps or Zarr arrays, each with `n` rows.
            Member `i` gets row `i`. A pandas or Polars DataFrame's row is a dict.
        keep: Whether to keep every member's outputs, or only the statistics.
        quantiles: Keep a sketch of each output, so that `quantile` and `histogram`
            work without `keep`.
        until_stderr: Stop before `n` once every output's `stderr` is at most this. It
            may be a prefix of the outputs, with None for those that do not matter.
        store: A folder, or an `s3://`, `gs://` or `az://` URL, to record the run in.
            The same call continues where it stopped, and a larger `n` extends it.
        chunk: Members at a time. By default it is chosen from time and memory.
        mesh: Split the members over these devices. If they belong to several
            processes, all of those must make the same call.
        backend: As for `ensemble`.
        valid: A JAX function from one member's outputs to a boolean. Invalid members
            are listed in `failed`. By default those with a NaN are invalid.
        on_error: With `"record"`, a member that raises, as at `equinox.error_if`, is
            listed in `failed`, and the run goes on.
        force: Continue a store although `member` or `valid` has changed, or has a
            host callback or another part that cannot be proved unchanged.
        progress: Whether to show a progress bar in a terminal or a notebook.
    """
    options = _Options(
        keep,
        quantiles,
        until_stderr,
        store,
        chunk,
        mesh,
        backend,
        valid,
        on_error,
        force,
        progress,
    )
    with _calling(mesh) as (team, interrupt):
        with team.together():
            n = arguments.member_count(n)
            arguments.check_member(member, has_inputs=inputs is not None)
            arguments.check_variety(key, inputs)
        return _study(member, Grid(), n, key, inputs, options, team, interrupt)


def sweep(
    member: MemberFunction,
    grid: Mapping[str, ArrayLike | Sequence[complex]],
    *,
    key: jax.Array | np.ndarray | None = None,
    replicates: int | None = None,
    keep: bool = True,
    quantiles: bool = False,
    until_stderr: PyTree = None,
    store: str | os.PathLike[str] | None = None,
    chunk: int | None = None,
    mesh: Mesh | None = None,
    backend: Literal["auto", "lanes", "xla"] = "auto",
    valid: Validity | None = None,
    on_error: Literal["raise", "record"] = "raise",
    force: bool = False,
    progress: bool = True,
) -> Result:
    """Run a function at each point of a grid, with statistics for each point.

    Outputs have the shape `(*grid, replicates, ...)`, and statistics `(*grid, ...)`.
    The arguments that are not listed here are those of `run`.

    Args:
        member: Called as `member(**point)`, or with `key` as `member(key_i, **point)`.
        grid: A dict from names to 1-D numbers. The points are their product.
        key: A member's key comes from this one, its replicate, and its point's names
            and values. So a point draws the same numbers in any grid that has it.
        replicates: Members at each point. More of them extend a store. By default
            there is one, and outputs have no axis for it.
        until_stderr: As for `run`, but each point stops by itself, and `replicates`
            is the most that it may take.
    """
    options = _Options(
        keep,
        quantiles,
        until_stderr,
        store,
        chunk,
        mesh,
        backend,
        valid,
        on_error,
        force,
        progress,
    )
    with _calling(mesh) as (team, interrupt):
        with team.together():
            arguments.check_member(member, has_inputs=False)
            axes = points.read(grid, replicated=replicates is not None)
            n = arguments.replicate_count(replicates, key, until_stderr)
            points.require_takes(member, axes, has_key=key is not None)
        return _study(member, axes, n, key, None, options, team, interrupt)


def open_run(store: str | os.PathLike[str]) -> Result:
    """Open the store of a run or a sweep, finished or not, without its function.

    Custom pytree nodes come back as dictionaries. The store is not changed or locked,
    so a run may be writing it: the result is its state at this moment.
    """
    place = locate(store)
    from .store import Store

    record = Store.open(place)
    return Result(
        record,
        record.structure,
        record.leaves,
        grid=record.grid,
        goal=record.goal,
        reproducible=record.reproducible,
    )


class _Options(NamedTuple):
    """The keywords that `run` and `sweep` share."""

    keep: bool
    quantiles: bool
    until_stderr: PyTree
    store: str | os.PathLike[str] | None
    chunk: int | None
    mesh: Mesh | None
    backend: Backend
    valid: Validity | None
    on_error: Literal["raise", "record"]
    force: bool
    progress: bool


@contextlib.contextmanager
def _calling(mesh: Mesh | None) -> Iterator[tuple[Team, Interrupt | None]]:
    """A process that left at Ctrl-C would leave the others waiting, so it defers it."""
    arguments.check_mesh(mesh)
    team = Team(() if mesh is None else mesh.devices.ravel())
    deferring = contextlib.nullcontext() if team.alone else deferred_interrupt()
    with neutral_context(), deferring as interrupt:
        yield team, interrupt


def _study(
    member: MemberFunction,
    grid: Grid,
    n: int,
    key: jax.Array | np.ndarray | None,
    inputs: PyTree,
    options: _Options,
    team: Team,
    interrupt: Interrupt | None,
) -> Result:
    """Run up to `n` members at each point of a grid. `run` has one point."""
    mesh, keep, quantiles = options.mesh, bool(options.keep), bool(options.quantiles)
    with team.together():
        chunk = arguments.chunk_size(options.chunk)
        arguments.check_options(options.valid, options.on_error)
        place = None if options.store is None else locate(options.store)
        seed = None if key is None else RunKey.of(key)
        recipe = Recipe(member, seed, Inputs(inputs, n), options.valid, grid)
        tree, leaves = recipe.structure, recipe.leaves
        goal = Goal(
            n, arguments.tolerances(options.until_stderr, tree, recipe.treedef, leaves)
        )
        most = require_room(
            recipe.inputs.leaves,
            leaves,
            grid,
            goal,
            devices=1 if mesh is None else len(mesh.local_devices),
            keep=keep and place is None,
            quantiles=quantiles,
        )
    with team.together():
        engine = Engine(member, recipe, mesh, options.backend)
    if not team.alone:
        _require_same_call(engine, goal, options._replace(chunk=chunk))
    is_recording = options.on_error == "record"
    is_staged = goal.tolerances is not None or not team.alone
    chunk = chunk and team.portion(chunk)
    chunker = Chunker(engine, chunk, record=is_recording, staged=is_staged)
    # All processes stop where the first one's memory is full.
    most = int(team.exchange([most]).min())
    within = Goal(most, goal.tolerances)
    driver = Driver(chunker, within, keep, options.progress, interrupt)
    _warn_of_xla(engine)
    if place is None:
        with team.together():
            record = MemoryRecord(
                leaves, grid, goal, keep=keep, quantiles=quantiles, most=most
            )
        # An unfinished result shows an interruption. A whole one would hide it.
        if driver.into(record) and not goal.next(record.statistics):
            raise KeyboardInterrupt
        reproducible = engine.reproducible
    else:
        record = driver.into_store(place, quantiles=quantiles, force=options.force)
        reproducible = record.reproducible
    result = Result(
        record,
        tree,
        leaves,
        grid=grid,
        goal=goal,
        reproducible=reproducible,
        treedef=recipe.treedef,
        recompute=engine.replay,
        inputs=recipe.inputs.as_table,
    )
    for message in shortfalls.describe(record, grid, goal, tree, most):
        # Past this function and its caller, to the user's line.
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return result


def _require_same_call(engine: Engine, goal: Goal, options: _Options) -> None:
    """Otherwise the processes would hang, or each contribute to a different run."""
    recipe, grid = engine.recipe, engine.recipe.grid
    call = {
        "replicates" if grid.shape else "n": (goal.n, grid.replicated),
        "grid": [
            (name, values.dtype, hashlib.sha256(values.tobytes()).digest())
            for name, values in grid.coordinates.items()
        ],
        "until_stderr": goal.to_json(),
        "keep": bool(options.keep),
        "quantiles": bool(options.quantiles),
        "chunk": options.chunk,
        "store": options.store is None,
        "on_error": options.on_error,
        "force": bool(options.force),
        "backend": options.backend,
        "key": recipe.key and (recipe.key.leaf, recipe.key.data.tolist()),
        "inputs": recipe.inputs.leaves,
        "member": (recipe.digest("member"), recipe.leaves, engine.reproducible),
        "valid": recipe.digest("valid"),
    }
    engine.team.require_same({name: [repr(x).encode()] for name, x in call.items()})


def _warn_of_xla(engine: Engine) -> None:
    if found := [r for r in engine.code.report.regions if not r.reproducible]:
        reasons = "; ".join(dict.fromkeys(str(r.reason) for r in found))
        warnings.warn(
            f"`member` runs partly or wholly through XLA ({reasons}), so the last bits "
            "of its results may depend on the chunks, the mesh and interruptions.",
            RuntimeWarning,
            stacklevel=4,
        )
