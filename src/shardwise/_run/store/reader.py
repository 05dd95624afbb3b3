"""Reading a store, as it was at its last commit."""

import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..results.lazy import LazyRows
from ..results.statistics import Statistics
from ..serialise import archive, files, names
from ..serialise.archive import DamagedError
from ..serialise.leaves import LeafType
from .columns import METADATA, Column
from .manifest import Manifest, checksum, is_well_formed

FORMAT = 2
PRIVATE = "_shardwise"
PROGRESS = "progress.npz"
# What using JSON of the wrong form raises.
_MALFORMED = (AttributeError, LookupError, StopIteration, TypeError, ValueError)


def find(path: Path) -> "Store | None":
    """A store with its manifest checked, or None where one could be made."""
    try:
        entries = set(os.listdir(path))
    except FileNotFoundError:
        return None
    except NotADirectoryError:
        raise ValueError(f"`store` must be a folder, but {path} is a file.") from None
    # A run that was killed before its first commit leaves only the private folder.
    if entries <= {PRIVATE} and not files.status(path / PRIVATE / PROGRESS):
        return None
    content = files.contents(path / METADATA)
    try:
        root = json.loads(content or b"{}")
        version = root["attributes"]["shardwise_format"]
        if version <= FORMAT:
            return _checked(path, root, version)
    except _MALFORMED as error:
        if PRIVATE in entries or b"shardwise_format" in (content or b""):
            detail = f": {error}" if type(error) is ValueError else ""
            raise ValueError(
                f"The store at {path} cannot be read, because its {METADATA} is "
                f"missing or damaged{detail}. Restore that file, or choose another "
                "`store`."
            ) from error
        raise ValueError(
            f"{path} is not empty, and is not a shardwise store. `store` must be a "
            "new or empty folder, or one that `run` made."
        ) from None
    raise ValueError(
        f"The store at {path} has format version {version}, which is newer than this "
        f"release's ({FORMAT}), or its {METADATA} is damaged. Upgrade shardwise to "
        "open it."
    )


def _checked(path: Path, root: dict[str, Any], version: int) -> "Store":
    attributes = root["attributes"]
    manifest = attributes["shardwise"]
    if not is_well_formed(manifest):
        raise ValueError("the manifest contradicts itself")
    store = Store(path, manifest, version)
    # A damaged version number must not turn the checksum off.
    if version != 1 or "digests" in manifest:
        if attributes["shardwise_checksum"] != checksum([version, manifest]):
            raise ValueError("the manifest does not match its checksum")
        return store
    # Format 1 has no checksum, but each array's metadata repeats most of the manifest.
    copies = (root.get("consolidated_metadata") or {}).get("metadata", {})
    for column in store.columns:
        if not column.matches(copies.get(column.folder.name), manifest["done"]):
            own = json.loads(files.contents(column.folder / METADATA) or b"null")
            if not column.matches(own, manifest["done"]):
                raise ValueError(f"the manifest contradicts {column.folder.name!r}")
    return store


class Store:
    """A store's manifest, its columns, and how far it has got."""

    def __init__(self, path: Path, manifest: Manifest, version: int = FORMAT):
        self.path = path
        self.manifest = manifest
        self.version = version
        self.block: int = manifest["block"]
        self.structure = manifest["outputs"]["tree"]
        self.leaves = [LeafType.from_json(x) for x in manifest["outputs"]["leaves"]]
        self.columns = list(self._make_columns())
        self.reset()

    @classmethod
    def open(cls, path: Path) -> "Store":
        store = find(path)
        if store is None:
            raise FileNotFoundError(
                f"There is no store at {path}. Pass the `store` of an earlier `run`."
            )
        store.load_progress()
        # A writer may have extended the run between the two reads.
        store.manifest["n"] = max(store.manifest["n"], store.done)
        return store

    @property
    def name(self) -> str:
        """What ties a record of progress to this run."""
        origin = self.manifest.get("origin", self.manifest["function"])
        return checksum([self.manifest["key"], origin])

    @property
    def done(self) -> int:
        return self.statistics.done

    @property
    def reproducible(self) -> bool:
        return all(entry["reproducible"] for entry in self.manifest["history"])

    def reset(self) -> None:
        """Forget all progress, in memory only."""
        self.statistics = Statistics(self.leaves)
        self.checksums: list[list[int]] = [[] for _ in self.columns]
        self.input_digests = np.empty((0, 0), np.uint8)

    def load_progress(self) -> None:
        try:
            header, arrays = archive.read(self.path / PRIVATE / PROGRESS)
            statistics = Statistics.from_arrays(self.leaves, arrays)
            checksums, digests = arrays["checksums"], arrays["inputs"]
            blocks = -(-statistics.done // self.block)
            is_ours = "run" not in header or header["run"] == self.name
            if not (is_ours and checksums.shape == (len(self.columns), blocks)):
                raise ValueError("It belongs to another run.")
        except (FileNotFoundError, DamagedError, KeyError, ValueError) as error:
            if self.manifest["done"] == 0:  # Killed during its first commit.
                return
            raise DamagedError(
                f"The store at {self.path} is damaged: its record of progress is "
                "missing, or does not match its checksum or the manifest. Repeat the "
                "call to `run` that made it, which recomputes it."
            ) from error
        self.statistics, self.input_digests = statistics, digests
        self.checksums = checksums.tolist()

    def spans(self, length: int | None = None) -> Iterator[tuple[int, range]]:
        """Each block's number, and its members: by default, those that are done."""
        length = self.done if length is None else length
        for index, start in enumerate(range(0, length, self.block)):
            yield index, range(start, min(start + self.block, length))

    def read(self, column: int, index: int) -> np.ndarray:
        """The finished rows of one block, checked against their checksum."""
        rows = min(self.block, self.done - index * self.block)
        return self.columns[column].read(index, rows, self.checksums[column][index])

    def outputs(self) -> list[LazyRows] | None:
        if not self.manifest["keep"]:
            return None
        return [
            LazyRows(leaf, self.done, self.block, functools.partial(self.read, i))
            for i, leaf in enumerate(self.leaves)
        ]

    def failures(self) -> Iterator[np.ndarray]:
        if self.statistics.count < self.done:
            for index, members in self.spans():
                yield members.start + np.flatnonzero(self.read(-1, index))

    def _make_columns(self) -> Iterator[Column]:
        variables = names.variables(self.structure)
        for folder, name, leaf in zip(self.manifest["arrays"], variables, self.leaves):
            if Path(folder).name != folder or folder in ("", "..", PRIVATE):
                raise ValueError(
                    f"{folder!r} is not a folder of its own inside the store"
                )
            attributes = {"long_name": name, "coordinates": names.FAILED}
            if leaf.generator is not None:
                attributes["generator"] = leaf.generator
            yield Column(self.path / folder, leaf, self.block, attributes)
        flag = LeafType((), np.dtype(bool))
        yield Column(self.path / names.FAILED, flag, self.block, {}, sparse=True)
