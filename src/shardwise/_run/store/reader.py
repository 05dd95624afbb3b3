"""Reading a store, as it was at its last commit."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardwise._run import archive, names, structure
from shardwise._run.archive import DamagedError
from shardwise._run.lazy import LazyRows
from shardwise._run.leaves import Leaf
from shardwise._run.statistics import Statistics
from shardwise._run.store.columns import METADATA, Column
from shardwise._run.store.manifest import Manifest

FORMAT = 1
PRIVATE = "_shardwise"
PROGRESS = "progress.npz"


def read_manifest(path: Path) -> Manifest | None:
    """The manifest of a store, or None where one could be made."""
    if not path.exists():
        return None
    if not path.is_dir():
        raise ValueError(f"`store` must be a folder, but {path} is a file.")
    # A run that was killed before its first commit leaves only the private folder.
    if all(entry.name == PRIVATE for entry in path.iterdir()):
        return None
    try:
        attributes = json.loads((path / METADATA).read_bytes())["attributes"]
        version = int(attributes["shardwise_format"])
        if version <= FORMAT:
            return attributes["shardwise"]
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        if (path / PRIVATE).is_dir():
            raise ValueError(
                f"The store at {path} cannot be read, because its {METADATA} is "
                "missing or damaged. Restore that file, or choose another `store`."
            ) from error
        raise ValueError(
            f"{path} is not empty, and is not a shardwise store. `store` must be a "
            "new or empty folder, or one that `run` made."
        ) from None
    raise ValueError(
        f"The store at {path} has format version {version}, which is newer than this "
        f"release's ({FORMAT}). Upgrade shardwise to open it."
    )


class Store:
    """A store's manifest, its columns, and how far it has got."""

    def __init__(self, path: Path, manifest: Manifest):
        self.path = path
        self.manifest = manifest
        self.block: int = manifest["block"]
        self.structure = manifest["outputs"]["tree"]
        self.leaves = [Leaf.from_json(x) for x in manifest["outputs"]["leaves"]]
        self.columns = list(self._make_columns())
        self.reset()

    @classmethod
    def open(cls, path: Path) -> "Store":
        manifest = read_manifest(path)
        if manifest is None:
            raise FileNotFoundError(
                f"There is no store at {path}. Pass the `store` of an earlier `run`."
            )
        store = cls(path, manifest)
        store.load_progress()
        # A writer may have extended the run between the two reads.
        manifest["n"] = max(manifest["n"], store.done)
        return store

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
            _, arrays = archive.read(self.path / PRIVATE / PROGRESS)
        except (FileNotFoundError, DamagedError) as error:
            if self.manifest["done"] == 0:
                return
            raise DamagedError(
                f"The store at {self.path} is damaged: its record of progress is "
                "missing or does not match its checksum. Repeat the call to `run` "
                "that made it, which recomputes it."
            ) from error
        self.statistics = Statistics.from_arrays(self.leaves, arrays)
        self.checksums = arrays["checksums"].tolist()
        self.input_digests = arrays["inputs"]

    def spans(self) -> Iterator[tuple[int, range]]:
        """Each block's number, and its members that are done."""
        for index, start in enumerate(range(0, self.done, self.block)):
            yield index, range(start, min(start + self.block, self.done))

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
        """The indices of the failed members, a few at a time."""
        if self.statistics.count < self.done:
            for index, members in self.spans():
                yield members.start + np.flatnonzero(self.read(-1, index))

    def _make_columns(self) -> Iterator[Column]:
        variables = names.variables(structure.paths(self.structure))
        for folder, name, leaf in zip(self.manifest["arrays"], variables, self.leaves):
            if Path(folder).name != folder or folder in ("", "..", PRIVATE):
                raise ValueError(
                    f"The store at {self.path} is damaged: it lists an array at "
                    f"{folder!r}, which is not a folder of its own inside the store."
                )
            attributes: dict[str, Any] = {
                "long_name": name,
                "coordinates": names.FAILED,
            }
            if leaf.is_key:
                attributes["generator"] = leaf.generator
            yield Column(self.path / folder, leaf, self.block, attributes)
        flag = Leaf((), np.dtype(bool))
        yield Column(self.path / names.FAILED, flag, self.block, {}, sparse=True)
