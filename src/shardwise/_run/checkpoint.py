"""`save` and `load`: one pytree in one file."""

import contextlib
import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding

from shardwise._jaxpr.types import PyTree, is_key

from .results.lazy import LazyRows
from .serialise import archive, files, statics, structure
from .serialise.leaves import LeafType, is_numeric, refuse_masked, to_host, widened
from .team import Team, place

FORMAT = 1
_PYTHON_TYPES = (bool, int, float, complex, str)
# These hold nothing but their values. Other arrays may have units or labels.
_PLAIN_ARRAYS = (np.ndarray, np.memmap, np.ma.MaskedArray, LazyRows)


def save(path: str | os.PathLike[str], tree: PyTree) -> None:
    """Write a pytree of arrays, typed keys and Python scalars to one file.

    The file is replaced atomically: a crash leaves the old one or the new one. If an
    array spans several processes, all of them must call `save`, and the first writes.

    Args:
        path: The file to write, or a link to it. Missing folders are made.
        tree: The pytree. It is stored without pickle.
    """
    target = files.as_path(path, "path")
    layout = structure.describe(tree)
    leaves = jax.tree.leaves(tree)
    entries = [_entry(x, at) for x, at in zip(leaves, structure.labels("tree", layout))]
    arrays = {
        str(i): _storable(to_host(x))
        for i, x in enumerate(leaves)
        if entries[i]["kind"] != "python"
    }
    header = {"shardwise_checkpoint": FORMAT, "tree": layout, "leaves": entries}
    header["static"] = dict(statics.describe(tree))
    team = Team(
        d for x in leaves if isinstance(x, jax.Array) for d in x.sharding.device_set
    )
    remedy = "Whatever was there is unchanged."
    with team.together(), files.explaining_failure(target, remedy):
        if team.leads:
            # A rename would replace a pipe or a device, not write to it.
            if (old := files.status(target)) and not stat.S_ISREG(old.st_mode):
                raise OSError("it is not a regular file")
            target.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.closing(files.Transaction(target.parent)) as staged:
                with staged.open(target) as file:
                    archive.write(file, header, arrays)
                staged.commit()


def load(
    path: str | os.PathLike[str], *, like: PyTree = None, force: bool = False
) -> PyTree:
    """Read a pytree that `save` wrote.

    Args:
        path: The file to read.
        like: A pytree of arrays or `jax.ShapeDtypeStruct`s with the same paths, shapes
            and types, and the same static fields. The result takes its node types and
            its shardings, which may be on another mesh. Without it, custom nodes come
            back as dictionaries of their children, and JAX's arrays on the default
            device.
        force: Take the static fields of `like` although they differ from the saved
            ones, as to go on training with another optimiser's settings.
    """
    source = files.as_path(path, "path")
    header, arrays = _read(source)
    saved = [_saved(x, arrays.get(str(i))) for i, x in enumerate(header["leaves"])]
    if like is None:
        return structure.rebuild(header["tree"], map(_restore, saved))

    by_path = dict(zip(structure.paths(header["tree"]), saved))
    wanted = structure.paths(structure.describe(like))
    if unmatched := sorted(by_path.keys() ^ set(wanted), key=repr):
        has, lacks = ("the file", "`like`")[:: 1 if unmatched[0] in by_path else -1]
        raise ValueError(
            f"`like` must have the structure of the tree in {source}, but {has} has a "
            f"leaf at {structure.show('tree', unmatched[0])} and {lacks} has none. "
            "Load without `like` to see what was saved."
        )
    models, treedef = jax.tree.flatten(like)
    tree = treedef.unflatten(
        _restore_like(by_path[at], model, structure.show("like", at))
        for at, model in zip(wanted, models)
    )
    if not force:
        _require_same_statics(header.get("static", {}), tree)
    return tree


def _require_same_statics(saved: dict[str, dict[str, str]], tree: object) -> None:
    """A static field is not restored but taken from `like`, so it must be the same."""
    for at, fields in statics.describe(tree):
        for name, value in saved.get(at, {}).items():
            if fields.get(name) != value:
                raise ValueError(
                    f"`like{at}` has the static field {name}={fields.get(name)}, but "
                    f"the saved node has {name}={value}. Give `like` the saved value, "
                    "or pass force=True to keep its own."
                )


def _entry(x: PyTree, where: str) -> dict[str, object]:
    if isinstance(x, Tracer):
        raise TypeError(f"`{where}` is being traced. Call `save` outside jit and vmap.")
    if type(x) in _PYTHON_TYPES:
        value = [x.real, x.imag] if isinstance(x, complex) else x
        return {"kind": "python", "value": value}
    is_array = hasattr(x, "dtype") and hasattr(x, "shape")
    if not (is_array and (is_key(x) or is_numeric(x.dtype))):
        found = f"an array of {x.dtype}" if is_array else type(x).__name__
        raise TypeError(
            f"`{where}` must be a numeric array, a key or a Python scalar, but got "
            f"{found}. Leave it out, for example with equinox.filter."
        )
    is_jaxs = type(x).__module__.partition(".")[0] == "jax"
    if not (
        is_jaxs or isinstance(x, jax.Array | np.generic) or type(x) in _PLAIN_ARRAYS
    ):
        raise TypeError(
            f"`{where}` must be an array of NumPy or JAX, but got {type(x).__name__}, "
            "whose labels, units or layout would be lost. To save its values alone, "
            "convert it with numpy.asarray."
        )
    refuse_masked(where, x)
    if isinstance(x, jax.Array):
        weak = getattr(x, "weak_type", False)
        return {"kind": "jax", "weak": weak} | LeafType.of(x).to_json()
    return {"kind": "numpy"} | LeafType.of(x).to_json()


def _storable(data: np.ndarray) -> np.ndarray:
    """NumPy's file format has no name for types like bfloat16, so keep their bits."""
    native = widened(data.dtype) == data.dtype
    return data if native else data.view(f"u{data.dtype.itemsize}")


def _read(source: Path) -> archive.Contents:
    problem = f"{source} is damaged, or was not written by `save`."
    if source.is_dir():
        raise ValueError(
            f"`path` must be a file that `save` wrote, but {source} is a folder. "
            "To open a run's store, use `open_run`."
        )
    try:
        with source.open("rb") as file:
            header, arrays = archive.read(file)
    except archive.DamagedError as error:
        raise ValueError(problem) from error
    if "shardwise_checkpoint" not in header:
        raise ValueError(problem)
    if (version := header["shardwise_checkpoint"]) > FORMAT:
        raise ValueError(
            f"{source} has format version {version}, which is newer than this "
            f"release's ({FORMAT}). Upgrade shardwise to read it."
        )
    return header, arrays


class _SavedArray(NamedTuple):
    """An array as it was read. For keys, `data` is their words."""

    leaf: LeafType
    data: np.ndarray
    was_jaxs: bool
    weak: bool

    @property
    def fits_jax(self) -> bool:
        """With x64 off, JAX would round 64-bit values without a word."""
        return jax.dtypes.canonicalize_dtype(self.leaf.dtype) == self.leaf.dtype

    def typed(self, placed: jax.Array) -> jax.Array:
        """Keys are typed again, and a weak type promotes as it did before."""
        if not self.weak:
            return self.leaf.wrap(placed)
        # No public function makes an array weakly typed.
        return jax.lax.convert_element_type_p.bind(
            placed, new_dtype=placed.dtype, weak_type=True, sharding=None
        )


def _saved(entry: Mapping[str, Any], stored: np.ndarray | None) -> object:
    """A Python scalar, which is in the header itself, or a `_SavedArray`."""
    if stored is None:
        value = entry["value"]
        return complex(*value) if isinstance(value, list) else value
    leaf = LeafType.from_json(entry)
    native = widened(leaf.dtype) == leaf.dtype
    data = stored.astype(leaf.dtype, copy=False) if native else stored.view(leaf.dtype)
    return _SavedArray(leaf, data, entry["kind"] == "jax", entry.get("weak", False))


def _restore(saved: object) -> object:
    if not isinstance(saved, _SavedArray):
        return saved
    if saved.was_jaxs and saved.fits_jax:
        return saved.typed(jax.device_put(saved.data))
    return saved.data


def _restore_like(saved: object, model: PyTree, where: str) -> object:
    if not (isinstance(saved, _SavedArray) and hasattr(model, "dtype")):
        # A counter may be a Python number on one side, and an array on the other.
        shape = saved.leaf.shape if isinstance(saved, _SavedArray) else ()
        expected = getattr(model, "shape", ())
        _require(shape == expected, where, f"shape {expected}", f"shape {shape}")
        return _restore(saved)
    leaf, data, expected = saved.leaf, saved.data, LeafType.of(model)
    _require(leaf == expected, where, f"type {expected}", f"type {leaf}")
    if isinstance(model, np.ndarray | np.generic):
        return data
    if not saved.fits_jax:
        raise ValueError(
            f"`{where}` asks for a JAX array of {leaf.dtype}, but 64-bit types are "
            'off. Call jax.config.update("jax_enable_x64", True) first.'
        )
    sharding = getattr(model, "sharding", None)
    if sharding is None or not getattr(model, "committed", True):
        return saved.typed(jax.device_put(data))
    if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, Mesh):
        # jax.eval_shape names only the axes; the devices are the current mesh's.
        return saved.typed(jax.device_put(data, sharding.spec))
    return saved.typed(place(data, sharding))


def _require(matches: bool, where: str, expected: str, found: str) -> None:
    if not matches:
        raise ValueError(
            f"`{where}` has {expected}, but the saved leaf has {found}. "
            "Load without `like` to see what was saved."
        )
