"""A sweep's grid in a store: in the manifest, in a private file and as Zarr arrays."""

import hashlib
from typing import Any

import jax.numpy as jnp
import numpy as np
import zarr
from zarr.abc.buffer import Buffer
from zarr.codecs import BytesCodec, Crc32cCodec

from ..grid import Grid
from ..places import PRIVATE, Place
from ..serialise import archive
from ..serialise.archive import DamagedError
from ..serialise.leaves import blank, widened

# What the manifest says of a grid.
Description = dict[str, Any]
# Unlike the arrays, this can be written before the folder becomes a store.
VALUES = f"{PRIVATE}/grid.npz"
_WIDEST = {"b": "?", "i": "<i8", "u": "<u8", "f": "<f8", "c": "<c16"}


def describe(grid: Grid) -> Description:
    axes = [
        {"name": name, "dtype": x.dtype.name, "size": len(x), "digest": _digest(x)}
        for name, x in grid.coordinates.items()
    ]
    return {"axes": axes, "replicated": grid.replicated}


def identity(stored: Description) -> object:
    """All but the width of the values' types, which does not make another grid."""
    return [stored["replicated"], [[x["name"], x["digest"]] for x in stored["axes"]]]


def difference(place: Place, stored: Description | None, grid: Grid) -> str | None:
    """How a grid differs from the stored one, if it does."""
    if not grid.shape:
        return "`sweep`, but this call is to `run`" if stored else None
    if stored is None:
        return "`run`, but this call is to `sweep`"
    before, now = [x["name"] for x in stored["axes"]], list(grid.coordinates)
    if before != now:
        return f"another grid: it has the axes {before}, but this call has {now}"
    if stored["replicated"] != grid.replicated:
        if stored["replicated"]:
            return "`replicates`, but this call has none"
        return "no `replicates`, so its arrays have no axis for them"
    for axis, values in zip(stored["axes"], grid.coordinates.values()):
        subject = f"another grid: `grid[{axis['name']!r}]`"
        if axis["size"] != len(values):
            return f"{subject} had {axis['size']} values, but now has {len(values)}"
        if axis["digest"] != _digest(values):
            old = load(place, stored).coordinates[axis["name"]]
            pairs = enumerate(zip(map(repr, old.tolist()), map(repr, values.tolist())))
            for at, (was, is_now) in pairs:
                if was != is_now:
                    return f"{subject} had {was} at index {at}, but now has {is_now}"
            return f"{subject} had the type {old.dtype}, but now has {values.dtype}"
    return None


def load(place: Place, stored: Description) -> Grid:
    damage = DamagedError(
        f"The store at {place} is damaged: the values of its grid are missing, or do "
        "not match the manifest. Repeat the call to `sweep` that made it, with the "
        "same grid, which writes them again."
    )
    try:
        with place.open(VALUES) as file:
            arrays = list(archive.read(file)[1].values())
    except (FileNotFoundError, DamagedError) as error:
        raise damage from error
    if list(map(_digest, arrays)) != [axis["digest"] for axis in stored["axes"]]:
        raise damage
    pairs = zip(stored["axes"], arrays)
    values = {axis["name"]: x.astype(jnp.dtype(axis["dtype"])) for axis, x in pairs}
    return Grid(values, stored["replicated"])


def pack(grid: Grid) -> bytes:
    """The contents of `VALUES`."""
    arrays = {str(i): _plain(x) for i, x in enumerate(grid.coordinates.values())}
    return archive.pack({}, arrays)


def as_array(name: str, values: np.ndarray) -> dict[str, bytes]:
    """The files of the Zarr array that other readers take for an axis's coordinates."""
    written: dict[str, Buffer] = {}  # Zarr takes a dictionary for a store.
    zarr.create_array(
        written,
        data=(values := _plain(values)),
        chunks=values.shape,
        fill_value=blank(values.dtype),
        serializer=BytesCodec(endian="little"),
        compressors=[Crc32cCodec()],
        dimension_names=[name],
        config={"write_empty_chunks": True},
        zarr_format=3,
    )
    return {file: content.to_bytes() for file, content in written.items()}


def _plain(values: np.ndarray) -> np.ndarray:
    return values.astype(widened(values.dtype).newbyteorder("<"))


def _digest(values: np.ndarray) -> str:
    values = _plain(values)
    kind = values.dtype.kind
    content = values.astype(_WIDEST[kind]).tobytes()
    return hashlib.sha256(kind.encode() + content).hexdigest()
