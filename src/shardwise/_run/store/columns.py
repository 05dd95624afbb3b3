"""One Zarr array of a store: its metadata, and the bytes of its blocks.

Zarr's own reader takes a missing block for fill values, and its writer cannot join a
transaction. So Zarr describes the array, and the blocks are read and written here.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import google_crc32c
import numcodecs
import numpy as np
import zarr
from zarr.abc.buffer import Buffer
from zarr.codecs import BytesCodec, Crc32cCodec, TransposeCodec, ZstdCodec

from ..places import Place
from ..serialise import names
from ..serialise.leaves import LeafType, as_bytes, blank, widened
from .layout import Block, Layout

METADATA = "zarr.json"
# Where a sweep's points have stopped, its blocks are mostly blank. This level squeezes
# those, and passes over noise at about the speed of a copy.
_ZSTD_LEVEL = -1


@dataclasses.dataclass(frozen=True)
class Column:
    """The rows of one leaf, a block to a file. A sparse column omits zero blocks.

    A block's rows are in order of member number, in memory and in its file.
    """

    name: str
    leaf: LeafType
    layout: Layout
    dimensions: Sequence[str]
    attributes: dict[str, str]
    sparse: bool = False

    @functools.cached_property
    def dtype(self) -> np.dtype:
        return widened(self.leaf.dtype).newbyteorder("<")

    @functools.cached_property
    def _bytes(self) -> int:
        return self.layout.rows * math.prod(self.leaf.data_shape) * self.dtype.itemsize

    @functools.cached_property
    def _template(self) -> dict[str, object]:
        written: dict[str, Buffer] = {}  # Zarr takes a dictionary for a store.
        layout, shape = self.layout, self.leaf.data_shape
        order = list(range(len(layout.chunk) + len(shape)))
        if layout.replicated:  # Members are numbered by replicate first.
            order.insert(0, order.pop(len(layout.shape)))
        squeezed = [ZstdCodec(level=_ZSTD_LEVEL)] if layout.shape else []
        zarr.create_array(
            written,
            shape=(*layout.lengths(0), *shape),
            chunks=(*layout.chunk, *(max(size, 1) for size in shape)),
            dtype=self.dtype,
            fill_value=blank(self.dtype),
            filters=None if order == sorted(order) else [TransposeCodec(order=order)],
            serializer=BytesCodec(endian="little"),
            compressors=[*squeezed, Crc32cCodec()],
            chunk_key_encoding={"name": "default", "separator": "/"},
            dimension_names=[
                *self.dimensions,
                *names.dimensions(self.name, self.leaf)[1:],
            ],
            attributes={**self.attributes},
            zarr_format=3,
        )
        return json.loads(written[METADATA].to_bytes())

    def metadata(self, length: int) -> dict[str, object]:
        """The array's `zarr.json` once some point has this many replicates."""
        shape = [*self.layout.lengths(length), *self.leaf.data_shape]
        return self._template | {"shape": shape}

    def matches(self, metadata: dict[str, Any] | None, rows: int) -> bool:
        """Whether a `zarr.json`, by any version of Zarr, describes this run's array."""
        if metadata is None:
            return False
        block = metadata["chunk_grid"]["configuration"]["chunk_shape"][0]
        return (
            metadata["shape"] == [rows, *self.leaf.data_shape]
            and metadata["data_type"] == self.dtype.name
            and block == self.layout.rows
            and self.attributes.items() <= metadata["attributes"].items()
        )

    def file(self, block: Block) -> str:
        at = (*block.at, *[0] * len(self.leaf.data_shape))
        return "/".join([self.name, "c", *map(str, at)])

    def blank(self) -> np.ndarray:
        """The rows of a block that has no members."""
        shape = (self.layout.rows, *self.leaf.data_shape)
        return np.full(shape, blank(self.dtype), self.dtype)

    def checksum(self, rows: np.ndarray) -> int:
        return google_crc32c.value(as_bytes(rows.astype(self.dtype, copy=False)))

    def encode(self, rows: np.ndarray) -> list[bytes | memoryview]:
        """The parts of the file of a block, given all its rows."""
        data = as_bytes(rows.astype(self.dtype, copy=False))
        if self.layout.shape:
            data = np.frombuffer(numcodecs.Zstd(_ZSTD_LEVEL).encode(data), np.uint8)
        return [data.data, _trailer(data)]

    def find(self, place: Place, block: Block) -> np.ndarray | None:
        """All the rows of a block, if its file is sound by its own checksum."""
        content = place.read(self.file(block)) if self._bytes else None
        if content is None:
            return self.blank() if self.sparse or not self._bytes else None
        data = np.frombuffer(content, np.uint8)[:-4]
        if not data.size or _trailer(data) != content[-4:]:
            return None
        if self.layout.shape:
            try:
                data = np.frombuffer(numcodecs.Zstd().decode(data), np.uint8)
            except RuntimeError:  # A sound file, but of some other array.
                return None
        if data.size != self._bytes:
            return None
        return data.view(self.dtype).reshape(self.layout.rows, *self.leaf.data_shape)


def _trailer(data: np.ndarray) -> bytes:
    return google_crc32c.value(data).to_bytes(4, "little")
