"""The files of a store that describe it: Zarr's metadata, and a grid's coordinates."""

import json

from ..grid import Grid
from ..places import PRIVATE, Transaction
from . import coordinates, manifest
from .columns import METADATA
from .reader import Store

_GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}


class Publisher:
    """Stages those that have changed. `digests` is a field of the manifest."""

    def __init__(self, store: Store, grid: Grid):
        self._store = store
        self._first = {coordinates.VALUES: coordinates.pack(grid)} if grid.shape else {}
        self._fixed = {f"{PRIVATE}/{METADATA}": _encode(_GROUP)}
        self._axes: dict[str, object] = {}
        folders = store.manifest.get("dimensions", ())
        for folder, values in zip(folders, grid.coordinates.values()):
            files = coordinates.as_array(folder, values)
            self._axes[folder] = json.loads(files[METADATA])
            self._fixed |= {f"{folder}/{name}": x for name, x in files.items()}
        self._there: dict[str, bytes | None] = {}

    def is_current(self, digests: dict[str, str]) -> bool:
        """Whether other readers of Zarr see the members that are done."""
        return not any(self._changes(digests))

    def stage(self, staged: Transaction, digests: dict[str, str]) -> None:
        for wave in self._changes(digests):
            for name, content in wave.items():
                staged.put(name, [content])
            self._there |= wave
            staged.barrier()

    def _changes(self, digests: dict[str, str]) -> list[dict[str, bytes]]:
        store = self._store
        state = store.manifest | manifest.progress(store.done_at, bool(self._axes))
        state |= {"digests": digests}
        version = manifest.version(state)
        arrays = {x.name: x.metadata(state["done"]) for x in store.columns}
        root = _GROUP | {
            "attributes": {
                "shardwise_format": version,
                "shardwise": state,
                "shardwise_checksum": manifest.checksum([version, state]),
            },
            "consolidated_metadata": {
                "kind": "inline",
                "must_understand": False,
                "metadata": arrays | self._axes,
            },
        }
        own = {f"{name}/{METADATA}": _encode(x) for name, x in arrays.items()}
        # The root makes a folder a store, so only private files may arrive before it.
        waves = self._first, {METADATA: _encode(root)}, self._fixed | own
        return [
            {name: x for name, x in wave.items() if self._content(name) != x}
            for wave in waves
        ]

    def _content(self, name: str) -> bytes | None:
        if name not in self._there:
            self._there[name] = self._store.place.read(name)
        return self._there[name]


def _encode(content: object) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
