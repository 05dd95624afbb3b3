"""One Zarr array of a store: its metadata, and the bytes of its blocks.

Zarr's own reader takes a missing block for fill values, and its writer cannot join a
transaction. So Zarr describes the array, and the blocks are read and written here.
"""

import dataclasses
import functools
import json
import math
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import zarr
from zarr.codecs import BytesCodec, Crc32cCodec

from shardwise._run import names
from shardwise._run.archive import DamagedError
from shardwise._run.files import Transaction
from shardwise._run.leaves import Leaf, as_bytes, blank, widened

METADATA = "zarr.json"


@dataclasses.dataclass(frozen=True)
class Column:
    """The rows of one leaf, `block` to a file. A sparse column omits zero blocks."""

    folder: Path
    leaf: Leaf
    block: int
    attributes: dict[str, Any]
    sparse: bool = False

    @functools.cached_property
    def _dtype(self) -> np.dtype:
        return widened(self.leaf.dtype).newbyteorder("<")

    @functools.cached_property
    def _row_bytes(self) -> int:
        return math.prod(self.leaf.data_shape) * self._dtype.itemsize

    @functools.cached_property
    def _template(self) -> dict[str, Any]:
        files: dict[str, Any] = {}
        shape = self.leaf.data_shape
        zarr.create_array(
            files,
            shape=(0, *shape),
            chunks=(self.block, *(max(size, 1) for size in shape)),
            dtype=self._dtype,
            fill_value=blank(self._dtype),
            serializer=BytesCodec(endian="little"),
            compressors=[Crc32cCodec()],
            filters=None,
            chunk_key_encoding={"name": "default", "separator": "/"},
            dimension_names=names.dimensions(self.folder.name, self.leaf),
            attributes=self.attributes,
            zarr_format=3,
        )
        return json.loads(files[METADATA].to_bytes())

    def metadata(self, rows: int) -> dict[str, Any]:
        """The array's `zarr.json` once it has this many rows."""
        return self._template | {"shape": [rows, *self.leaf.data_shape]}

    def path(self, index: int) -> Path:
        return self.folder.joinpath("c", str(index), *"0" * len(self.leaf.data_shape))

    def stage(self, files: Transaction, index: int, rows: np.ndarray) -> int:
        """Stage a block that starts with these rows, and return their checksum."""
        data = as_bytes(rows.astype(self._dtype, copy=False))
        checksum = google_crc32c.value(data)
        needed = data.size and (
            not self.sparse or rows.any() or self.path(index).exists()
        )
        if needed:
            missing = (self.block - len(rows), *self.leaf.data_shape)
            padding = as_bytes(np.full(missing, blank(self._dtype), self._dtype))
            trailer = google_crc32c.extend(checksum, padding).to_bytes(4, "little")
            files.write(self.path(index), data, padding, trailer)
        return checksum

    def read(self, index: int, rows: int, checksum: int) -> np.ndarray:
        """The first rows of a block, which must have this checksum."""
        path, size = self.path(index), self.block * self._row_bytes
        try:
            content = np.fromfile(path, np.uint8)
        except (FileNotFoundError, NotADirectoryError):
            data = np.zeros(rows * self._row_bytes, np.uint8)
            intact = (self.sparse or not size) and google_crc32c.value(data) == checksum
            problem = "is missing"
        else:
            data, padding = np.split(content[:size], [rows * self._row_bytes])
            trailer = google_crc32c.extend(checksum, padding).to_bytes(4, "little")
            intact = (
                google_crc32c.value(data) == checksum
                and content[size:].tobytes() == trailer
            )
            problem = "does not match its checksum"
        if not intact:
            first = index * self.block
            raise DamagedError(
                f"The store is damaged: {path} (members {first} to {first + rows - 1}) "
                f"{problem}. Repeat the call to `run` that made it, which recomputes "
                "damaged chunks."
            )
        values = data.view(self._dtype).reshape(rows, *self.leaf.data_shape)
        return values.astype(self.leaf.dtype, copy=False)
