"""`run` and `open_run`."""

import itertools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import jax
import numpy as np
from jax.sharding import Mesh

from shardwise._jaxpr.types import PyTree

from . import arguments, extras
from .drive.chunks import Chunker
from .drive.driver import Driver
from .drive.engine import Engine
from .results.memory import MemoryRecord, require_room
from .results.records import Record
from .results.result import Result
from .serialise.files import as_path
from .team import Team
from .tracing.inputs import Inputs
from .tracing.key import RunKey
from .tracing.recipe import MemberFunction, Recipe, Validity, neutral_context

if TYPE_CHECKING:
    from .store import Store

_FAILURES_NAMED = 5


def run(
    member: MemberFunction,
    n: int,
    *,
    key: jax.Array | np.ndarray | None = None,
    inputs: PyTree = None,
    keep: bool = True,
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
    stops after the chunk in flight, and raises `KeyboardInterrupt`. Only a run that is
    unfinished and has no store instead returns what it has, with a warning.

    Args:
        member: Called as `member(key_i)`, `member(input_i)` or
            `member(key_i, input_i)`. It returns a pytree of arrays and keys.
        n: The number of members, at most `2**32`.
        key: Member `i` gets `jax.random.fold_in(key, i)`.
        inputs: A pytree of arrays, memory maps or Zarr arrays, each with `n` rows.
            Member `i` gets row `i`.
        keep: Whether to keep every member's outputs, or only the statistics.
        store: A folder to record the run in. The same call continues where it
            stopped, and a larger `n` extends it.
        chunk: Members at a time. By default it is chosen from time and memory.
        mesh: Split each chunk over these devices. If they belong to several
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
    n, chunk = arguments.member_count(n), arguments.chunk_size(chunk)
    arguments.check(member, key, inputs, mesh, valid, on_error)
    path = None if store is None else _store_path(store)
    with neutral_context():
        seed = None if key is None else RunKey.of(key)
        recipe = Recipe(member, seed, Inputs(inputs, n), valid)
        devices = [] if mesh is None else mesh.devices.ravel()
        with Team(devices).together():
            here = 1 if mesh is None else len(mesh.local_devices)
            in_memory = bool(keep) and path is None
            require_room(recipe.inputs.leaves, recipe.leaves, n, here, in_memory)
        engine = Engine(member, recipe, mesh, backend)
        if not engine.team.alone:
            options = dict(n=n, chunk=chunk, store=path is None, on_error=on_error)
            _require_same_call(engine, options, force)
        chunker = Chunker(engine, chunk, record=on_error == "record")
        driver = Driver(chunker, n, progress)
        _warn_of_xla(engine)
        if path is None:
            with engine.team.together():
                record = MemoryRecord(recipe.leaves, n, keep)
            # An unfinished result shows an interruption. A whole one would hide it.
            if driver.into(record) and record.statistics.done == n:
                raise KeyboardInterrupt
            reproducible = engine.reproducible
        else:
            if driver.into_store(path, keep=bool(keep), force=force):
                raise KeyboardInterrupt(f"Repeat the call to resume from {path}.")
            with engine.team.together():
                record = _open(path)
            reproducible = record.reproducible
        result = Result(
            record,
            recipe.structure,
            recipe.leaves,
            n=n,
            reproducible=reproducible,
            treedef=recipe.treedef,
            recompute=engine.replay,
        )
    _warn_of_missing_members(record, n)
    return result


def open_run(store: str | os.PathLike[str]) -> Result:
    """Open a run's store, finished or not, without the function that made it.

    Custom pytree nodes come back as dictionaries. The store is not changed or locked,
    so a run may be writing it: the result is its state at this moment.
    """
    record = _open(_store_path(store))
    n, reproducible = record.manifest["n"], record.reproducible
    return Result(
        record, record.structure, record.leaves, n=n, reproducible=reproducible
    )


def _require_same_call(
    engine: Engine, options: Mapping[str, object], force: bool
) -> None:
    """Otherwise the processes would hang, or each contribute to a different run."""
    recipe = engine.recipe
    # A digest may gather an array, so all must take it, even if it is not compared.
    functions = {name: recipe.digest(name) for name in ("member", "valid")}
    call = {
        **options,
        "key": recipe.key and (recipe.key.leaf, recipe.key.data.tolist()),
        "inputs": recipe.inputs.leaves,
        **{name: force or digest for name, digest in functions.items()},
    }
    engine.team.require_same({name: [repr(x).encode()] for name, x in call.items()})


def _store_path(store: object) -> Path:
    extras.require("zarr", "filelock", "google_crc32c", purpose="A store")
    return as_path(store, "store")


def _open(path: Path) -> "Store":
    from .store import Store

    return Store.open(path)


def _warn_of_xla(engine: Engine) -> None:
    if found := [r for r in engine.code.report.regions if not r.reproducible]:
        reasons = "; ".join(dict.fromkeys(str(r.reason) for r in found))
        _warn(
            f"`member` runs partly or wholly through XLA ({reasons}), so the last bits "
            "of its results may depend on the chunks, the mesh and interruptions."
        )


def _warn_of_missing_members(record: Record, n: int) -> None:
    done, count = record.statistics.done, record.statistics.count
    if done < n:
        _warn(f"Interrupted: the result covers {done} of {n} members.")
    if count < done:
        indices = itertools.chain.from_iterable(record.failures())
        first = ", ".join(map(str, itertools.islice(indices, _FAILURES_NAMED)))
        more = ", ..." if done - count > _FAILURES_NAMED else ""
        _warn(
            f"{done - count} of {done} members failed ({first}{more}) and are left out "
            "of the statistics. See `result.failed` and `result.replay(i)`."
        )


def _warn(message: str) -> None:
    # Past this function, its caller and `run`, to the user's line.
    warnings.warn(message, RuntimeWarning, stacklevel=4)
