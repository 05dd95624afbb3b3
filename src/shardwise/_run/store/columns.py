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
from zarr.abc.buffer import Buffer
from zarr.codecs import BytesCodec, Crc32cCodec

from ..serialise import files, names
from ..serialise.archive import DamagedError
from ..serialise.leaves import LeafType, as_bytes, blank, widened

METADATA = "zarr.json"


@dataclasses.dataclass(frozen=True)
class Column:
    """The rows of one leaf, `block` to a file. A sparse column omits zero blocks."""

    folder: Path
    leaf: LeafType
    block: int
    attributes: dict[str, str]
    sparse: bool = False

    @functools.cached_property
    def _dtype(self) -> np.dtype:
        return widened(self.leaf.dtype).newbyteorder("<")

    @functools.cached_property
    def _row_bytes(self) -> int:
        return math.prod(self.leaf.data_shape) * self._dtype.itemsize

    @functools.cached_property
    def _template(self) -> dict[str, object]:
        written: dict[str, Buffer] = {}  # Zarr takes a dictionary for a store.
        shape = self.leaf.data_shape
        zarr.create_array(
            written,
            shape=(0, *shape),
            chunks=(self.block, *(max(size, 1) for size in shape)),
            dtype=self._dtype,
            fill_value=blank(self._dtype),
            serializer=BytesCodec(endian="little"),
            compressors=[Crc32cCodec()],
            filters=None,
            chunk_key_encoding={"name": "default", "separator": "/"},
            dimension_names=names.dimensions(self.folder.name, self.leaf),
            attributes={**self.attributes},
            zarr_format=3,
        )
        return json.loads(written[METADATA].to_bytes())

    def metadata(self, rows: int) -> dict[str, object]:
        """The array's `zarr.json` once it has this many rows."""
        return self._template | {"shape": [rows, *self.leaf.data_shape]}

    def matches(self, metadata: dict[str, Any] | None, rows: int) -> bool:
        """Whether a `zarr.json`, by any version of Zarr, describes this array."""
        return (
            metadata is not None
            and metadata["shape"] == [rows, *self.leaf.data_shape]
            and metadata["data_type"] == self._dtype.name
            and metadata["chunk_grid"]["configuration"]["chunk_shape"][0] == self.block
            and self.attributes.items() <= metadata["attributes"].items()
        )

    def path(self, index: int) -> Path:
        return self.folder.joinpath("c", str(index), *"0" * len(self.leaf.data_shape))

    def checksum(self, rows: np.ndarray) -> int:
        return google_crc32c.value(as_bytes(rows.astype(self._dtype, copy=False)))

    def stage(self, staged: files.Transaction, index: int, rows: np.ndarray) -> int:
        """Stage a block that starts with these rows, and return their checksum."""
        data = as_bytes(rows.astype(self._dtype, copy=False))
        checksum = google_crc32c.value(data)
        # A sparse block that exists must be replaced, even by zeros.
        needed = data.size and (
            not self.sparse or rows.any() or files.status(self.path(index))
        )
        if needed:
            missing = (self.block - len(rows), *self.leaf.data_shape)
            padding = as_bytes(np.full(missing, blank(self._dtype), self._dtype))
            trailer = google_crc32c.extend(checksum, padding).to_bytes(4, "little")
            with staged.open(self.path(index)) as file:
                file.writelines([data.data, padding.data, trailer])
        return checksum

    def find(self, index: int, rows: int) -> np.ndarray | None:
        """The first rows of a block, if its file is sound by its own checksum."""
        content, size = files.contents(self.path(index)), self.block * self._row_bytes
        if content is None and (self.sparse or not size):
            return np.zeros((rows, *self.leaf.data_shape), self._dtype)
        if content is None or len(content) != size + 4:
            return None
        data = np.frombuffer(content, np.uint8, size)
        if google_crc32c.value(data).to_bytes(4, "little") != content[size:]:
            return None
        return data.view(self._dtype).reshape(self.block, *self.leaf.data_shape)[:rows]

    def read(self, index: int, rows: int, checksum: int) -> np.ndarray:
        """The first rows of a block, which must have this checksum."""
        values, path = self.find(index, rows), self.path(index)
        if values is None or self.checksum(values) != checksum:
            exists = files.status(path)
            problem = "does not match its checksum" if exists else "is missing"
            first = index * self.block
            raise DamagedError(
                f"The store is damaged: {path} (members {first} to {first + rows - 1}) "
                f"{problem}. Repeat the call to `run` that made it, which recomputes "
                "damaged chunks."
            )
        return values.astype(self.leaf.dtype, copy=False)
