"""What identifies a run, and the checks that a call continues the same one."""

import functools
import hashlib
import importlib.metadata
import json
import platform
from typing import Any

import jax
import numpy as np

from ..places import Place
from ..serialise import names, structure
from ..serialise.leaves import LeafType, widened
from ..tracing.recipe import Recipe
from . import coordinates
from .first_digest import first_digest

Manifest = dict[str, Any]

# The newest format.
FORMAT = 3
# A block of the widest leaf has at most this many rows and, but for one row, bytes.
BLOCK_ROWS = 2**16
BLOCK_BYTES = 2**20
# Each commit rewrites the last block of every leaf, so those are bounded together too.
_ALL_BLOCKS_BYTES = 2**24
_LIBRARIES = ("shardwise", "jax", "jaxlib", "llvmlite", "numpy", "zarr")
ELSEWHERE = "To start afresh, choose another `store` or delete this one."


def checksum(content: object) -> str:
    """SHA-256 of some JSON, however it was laid out."""
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def version(stored: Manifest) -> int:
    """The oldest format that can say all this, so that earlier releases may read it."""
    return FORMAT if "grid" in stored or "quantiles" in stored else 2


def progress(done: np.ndarray, is_sweep: bool) -> Manifest:
    """The fields that say how many replicates each point has."""
    if not is_sweep:
        return {"done": int(done.max())}
    starts = np.flatnonzero(np.diff(done, prepend=-1))
    runs = zip(done[starts].tolist(), np.diff(starts, append=len(done)).tolist())
    text = " ".join(f"{count}x{points}" for count, points in runs)
    return {"done": int(done.max()), "done_at": text}


def done_at(stored: Manifest) -> np.ndarray:
    """The inverse of `progress`."""
    if "done_at" not in stored:
        return np.array([stored["done"]], np.int64)
    runs = np.array([run.split("x") for run in stored["done_at"].split()], np.int64)
    return np.repeat(*runs.T)


def identify(recipe: Recipe, keep: bool) -> Manifest:
    """The parts of the manifest that the arguments of `run` determine."""

    def describe(tree: structure.Structure, leaves: list[LeafType]) -> object:
        return {"tree": tree, "leaves": [leaf.to_json() for leaf in leaves]}

    inputs, key = recipe.inputs, recipe.key
    return {
        "key": key and {"generator": key.leaf.generator, "data": key.data.tolist()},
        "inputs": describe(inputs.structure, inputs.leaves) if inputs.given else None,
        "outputs": describe(recipe.structure, recipe.leaves),
        "keep": keep,
        "function": recipe.digest("member"),
        "valid": recipe.digest("valid"),
    } | ({"grid": coordinates.describe(recipe.grid)} if recipe.grid.shape else {})


def create(recipe: Recipe, keep: bool, reserved: list[str], fold: bool) -> Manifest:
    """The manifest of a store that has no members yet."""
    sizes = [
        leaf.nbytes * widened(leaf.dtype).itemsize // leaf.dtype.itemsize
        for leaf in recipe.leaves
        if keep
    ]
    fit = min(BLOCK_BYTES // max([1, *sizes]), _ALL_BLOCKS_BYTES // max(sum(sizes), 1))
    rows = min(max(fit, 1), BLOCK_ROWS)
    variables = names.variables(recipe.structure) if keep else []
    dimensions, axes = recipe.grid.dimensions, {}
    if recipe.grid.shape:
        # An axis's coordinates are the array of its name, so outputs yield to axes.
        variables = names.apart_from(variables, *dimensions, names.RAN)
        reserved = [*reserved, names.RAN]
        axes["dimensions"] = dimensions = names.folders(dimensions, reserved, fold)
    return (
        identify(recipe, keep)
        | axes
        | {
            "block": 1 << (rows.bit_length() - 1),
            "arrays": names.folders(variables, [*reserved, *dimensions], fold),
            "n": 0,
            "done": 0,
            "history": [],
        }
    )


def history_entry(recipe: Recipe, reproducible: bool) -> dict[str, object]:
    """How this call computes its members."""
    versions = {name: _version(name) for name in _LIBRARIES}
    return {
        "function": recipe.digest("member"),
        "reproducible": reproducible,
        "platform": jax.default_backend(),
        "versions": {"python": platform.python_version()} | versions,
    }


@functools.cache
def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None


def check(
    place: Place,
    stored: Manifest,
    version: int,
    recipe: Recipe,
    keep: bool,
    force: bool,
) -> None:
    """Raise unless a call continues the run that is stored."""
    if other := coordinates.difference(place, stored.get("grid"), recipe.grid):
        raise ValueError(f"The store at {place} was made with {other}. {ELSEWHERE}")
    called = identify(recipe, keep)
    for field, subject, show in _FIXED:
        if (old := show(stored[field])) != (new := show(called[field])):
            raise ValueError(
                f"The store at {place} was made with {subject}: it has {old}, but this "
                f"call has {new}. {ELSEWHERE}"
            )
    if force:
        return
    for name, identity in recipe.identities.items():
        if identity.unproven and stored["done"]:
            raise ValueError(
                f"The store at {place} may have been made with another function: "
                f"`{name}` has {' and '.join(identity.unproven)}, which cannot be "
                "proved unchanged. If it still computes the same thing, pass "
                f"force=True. {ELSEWHERE}"
            )
    for field, name, subject in _FORCIBLE:
        is_same = stored[field] == called[field]
        if not is_same and version == 1 and name in recipe.traced and recipe.is_proven:
            is_same = stored[field] == first_digest(recipe.traced[name])
        if not is_same:
            raise ValueError(
                f"The store at {place} was made with {subject}: its code, a value that "
                "it closes over, a JAX setting or a library has changed. "
                f"{_upgrades(stored, version)}If it still computes the same thing, "
                f"pass force=True. {ELSEWHERE}"
            )


def check_count(place: Place, stored: Manifest, done: int, n: int) -> None:
    if n < done:
        unit, name = ("replicates",) * 2 if "grid" in stored else ("members", "n")
        raise ValueError(
            f"The store at {place} has {done} {unit} already, but {name}={n}. A store "
            "can only grow. To read it, use `open_run`."
        )


def check_growth(place: Place, stored: Manifest, n: int, quantiles: bool) -> None:
    """Raise unless a store can be brought to what a call asks for."""
    check_count(place, stored, stored["done"], n)
    if quantiles and stored["done"] and not (stored["keep"] or "quantiles" in stored):
        raise ValueError(
            f"The store at {place} was made without quantiles=True, and has no outputs "
            f"to make a sketch from (keep=False). {ELSEWHERE}"
        )


def _upgrades(stored: Manifest, version: int) -> str:
    """What may have changed a digest although the user's code is as it was."""
    then = stored["history"][-1].get("versions", {}) if stored["history"] else {}
    notes = [
        f"It was written with {name} {then[name]}, and this is {_version(name)}. "
        for name in ("jax", "shardwise")
        if then.get(name, _version(name)) != _version(name)
    ]
    if version == 1:
        notes.append(
            "Since the release that wrote it, many samplers of `sw.random` trace to "
            "other programs, even where their draws are the same (see docs/keys.md). "
        )
    return "".join(notes)


def is_well_formed(stored: Manifest) -> bool:
    """Whether each field has its form. One that is missing raises, as in any lookup."""
    for field, _, show in _FIXED:
        show(stored[field])
    counts = [stored["n"], stored["done"], stored["block"]]
    counts += [entry["from"] for entry in stored["history"]]
    flags = [stored["keep"], *(entry["reproducible"] for entry in stored["history"])]
    tree, leaves = stored["outputs"]["tree"], stored["outputs"]["leaves"]
    structure.rebuild(tree, leaves)
    return (
        all(field in stored for field, _, _ in _FORCIBLE)
        and all(type(x) is int and x >= 0 for x in counts)
        and all(type(x) is bool for x in flags)
        and stored["block"].bit_count() == 1
        and stored["done"] <= stored["n"]
        and len(set(structure.paths(tree))) == len(leaves)
        and len(stored["arrays"]) == len(leaves) * stored["keep"]
    )


def _show_key(key: Manifest | None) -> str:
    return "none" if key is None else f"{key['generator']} {key['data']}"


def _show_tree(tree: Manifest | None) -> str:
    if tree is None:
        return "none"
    pairs = zip(structure.labels("", tree["tree"]), tree["leaves"], strict=True)
    shown = (f"{name} {LeafType.from_json(x)}".strip() for name, x in pairs)
    return ", ".join(shown) or "no arrays"


# Rows of different runs could not be mixed under any of these, so `force` is no help.
_FIXED = (
    ("key", "another key", _show_key),
    ("inputs", "other inputs, whose rows differ in type", _show_tree),
    ("outputs", "another function, whose outputs differ in type", _show_tree),
    ("keep", "another setting of `keep`", "keep={}".format),
)
_FORCIBLE = (
    ("function", "member", "another function"),
    ("valid", "valid", "another `valid` function"),
)
