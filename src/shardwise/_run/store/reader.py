"""Reading a store, as it was at its last commit."""

import collections
import functools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np

from ..grid import Grid
from ..places import PRIVATE, Place
from ..places.folder import Folder
from ..results.goal import Goal
from ..results.gridded import GridRows
from ..results.lazy import LazyRows
from ..results.statistics import Statistics
from ..serialise import archive, names
from ..serialise.archive import DamagedError
from ..serialise.leaves import LeafType
from . import coordinates
from .columns import METADATA, Column
from .layout import Block, Layout
from .manifest import FORMAT, Manifest, checksum, is_well_formed

_T = TypeVar("_T")
_B = TypeVar("_B", Block, int)
PROGRESS = "progress.npz"
# What using JSON of the wrong form raises.
_MALFORMED = (AttributeError, LookupError, StopIteration, TypeError, ValueError)


def find(place: Place) -> "Store | None":
    """A store with its manifest checked, or None where one could be made."""
    entries = place.entries()
    # A run that was killed before its first commit leaves only the private folder.
    if entries <= {PRIVATE} and not (entries and PROGRESS in place.entries(PRIVATE)):
        return None
    content = place.read(METADATA)
    try:
        root = json.loads(content or b"{}")
        version = root["attributes"]["shardwise_format"]
        if version <= FORMAT:
            return _checked(place, root, version)
    except _MALFORMED as error:
        if PRIVATE in entries or b"shardwise_format" in (content or b""):
            detail = f": {error}" if type(error) is ValueError else ""
            raise ValueError(
                f"The store at {place} cannot be read, because its {METADATA} is "
                f"missing or damaged{detail}. Restore that file, or choose another "
                "`store`."
            ) from error
        raise ValueError(
            f"{place} is not empty, and is not a shardwise store. `store` must be a "
            "new or empty folder, or one that `run` or `sweep` made."
        ) from None
    raise ValueError(
        f"The store at {place} has format version {version}, which is newer than this "
        f"release's ({FORMAT}), or its {METADATA} is damaged. Upgrade shardwise to "
        "open it."
    )


def _checked(place: Place, root: dict[str, Any], version: int) -> "Store":
    attributes = root["attributes"]
    manifest = attributes["shardwise"]
    if not is_well_formed(manifest):
        raise ValueError("the manifest contradicts itself")
    store = Store(place, manifest, version)
    # A damaged version number must not turn the checksum off.
    if version != 1 or "digests" in manifest:
        if attributes["shardwise_checksum"] != checksum([version, manifest]):
            raise ValueError("the manifest does not match its checksum")
        return store
    # Format 1 has no checksum, but each array's metadata repeats most of the manifest.
    copies = (root.get("consolidated_metadata") or {}).get("metadata", {})
    for column in store.columns:
        if not column.matches(copies.get(column.name), manifest["done"]):
            own = json.loads(place.read(f"{column.name}/{METADATA}") or b"null")
            if not column.matches(own, manifest["done"]):
                raise ValueError(f"the manifest contradicts {column.name!r}")
    return store


class Store:
    """A store's manifest, its columns, and how far it has got.

    Attributes:
        done_at: How many replicates each point has. A run has one point.
        checksums: Of the finished rows, for each column and each block.
        grid: The values of a sweep's grid, which only `open` reads.
    """

    def __init__(self, place: Place, manifest: Manifest, version: int = FORMAT):
        self.place = place
        self.manifest = manifest
        self.version = version
        self.grid = Grid()
        self.structure = manifest["outputs"]["tree"]
        self.leaves = [LeafType.from_json(x) for x in manifest["outputs"]["leaves"]]
        grid = manifest.get("grid", {"axes": [], "replicated": True})
        shape = [axis["size"] for axis in grid["axes"]]
        self.layout = Layout(shape, grid["replicated"], manifest["block"])
        self.columns = list(self._make_columns())
        self.reset()

    @classmethod
    def open(cls, place: Place) -> "Store":
        store = find(place)
        if store is None:
            raise FileNotFoundError(
                f"There is no store at {place}. Pass the `store` of an earlier `run` "
                "or `sweep`."
            )
        if store.layout.shape:
            store.grid = coordinates.load(place, store.manifest["grid"])
        store.load_progress()
        # A writer may have extended the run between the two reads.
        store.manifest["n"] = max(store.manifest["n"], int(store.done_at.max()))
        return store

    @property
    def name(self) -> str:
        """What ties a record of progress to this run."""
        manifest = self.manifest
        origin = manifest.get("origin", manifest["function"])
        grid = [coordinates.identity(manifest["grid"])] if "grid" in manifest else []
        return checksum([manifest["key"], origin, *grid])

    @property
    def state(self) -> str:
        """What differs from one commit to another."""
        rows = zlib.crc32(self.checksums.astype("<u4").tobytes())
        statistics = self.statistics
        return checksum([self.manifest, statistics.done, statistics.quantiles, rows])

    @property
    def goal(self) -> Goal:
        """What the latest call asked for."""
        return Goal.from_json(self.manifest["n"], self.manifest.get("until_stderr"))

    @property
    def reproducible(self) -> bool:
        return all(entry["reproducible"] for entry in self.manifest["history"])

    def reset(self) -> None:
        """Forget all progress, in memory only."""
        self.statistics = self.no_statistics()
        self.done_at = np.zeros(self.layout.points, np.int64)
        self.checksums = np.empty((len(self.columns), 0), np.uint32)
        self.input_digests = np.empty((0, 0), np.uint8)

    def no_statistics(self) -> Statistics:
        quantiles = self.manifest.get("quantiles", False)
        return Statistics(self.leaves, self.layout.shape, quantiles)

    def load_progress(self) -> None:
        try:
            with self.place.open(f"{PRIVATE}/{PROGRESS}") as file:
                header, arrays = archive.read(file)
            if header.get("run", self.name) != self.name:
                raise ValueError("It belongs to another run.")
            statistics = Statistics.from_arrays(self.leaves, arrays)
            checksums, digests = arrays["checksums"], arrays["inputs"]
            done_at = statistics.done_each().ravel().copy()
            shapes = self.layout.shape, (len(self.columns), self.layout.count(done_at))
            if (statistics.grid, checksums.shape) != shapes:
                raise ValueError("It belongs to another run.")
        except (FileNotFoundError, DamagedError, KeyError, ValueError) as error:
            if self.manifest["done"] == 0:  # Killed during its first commit.
                return
            raise DamagedError(
                f"The store at {self.place} is damaged: its record of progress is "
                "missing, or does not match its checksum or the manifest. Repeat the "
                "call that made it, which recomputes it."
            ) from error
        self.statistics, self.done_at = statistics, done_at
        self.checksums, self.input_digests = checksums, digests

    def each(self, f: Callable[[_B], _T], blocks: Iterable[_B]) -> Iterator[_T]:
        """`map`, a few blocks ahead where a read mostly waits."""
        if self.place.reads_at_once == 1:
            yield from map(f, blocks)
            return
        with ThreadPoolExecutor(self.place.reads_at_once, "shardwise-read") as pool:
            ahead: collections.deque[Future[_T]] = collections.deque()
            for block in blocks:
                ahead.append(pool.submit(f, block))
                if len(ahead) == self.place.reads_at_once:
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)

    def rows(self, column: int, block: Block) -> np.ndarray:
        """All the rows of a block. Those that are finished have been checked."""
        array = self.columns[column]
        rows, finished = array.find(self.place, block), block.finished(self.done_at)
        known = self.checksums[column, block.number]
        if rows is None or array.checksum(rows[finished]) != known:
            file, members = array.file(block), np.asarray(block.members)[finished]
            exists = self.place.read(file) is not None
            problem = "does not match its checksum" if exists else "is missing"
            which = f" (members {members[0]} to {members[-1]})"
            raise DamagedError(
                f"The store is damaged: {self.place}/{file}"
                f"{'' if self.layout.shape else which} {problem}. Repeat the call that "
                "made it, which recomputes damaged chunks."
            )
        return rows

    def read(self, column: int, index: int) -> np.ndarray:
        """The finished rows of one block."""
        block = self.layout.block(index)
        rows = self.rows(column, block)[block.finished(self.done_at)]
        return rows.astype(self.columns[column].leaf.dtype, copy=False)

    def take(self, column: int, numbers: np.ndarray) -> np.ndarray:
        """The rows of finished members, whose numbers rise."""
        leaf, blocks, stops = self.columns[column].leaf, [], [0]
        while stops[-1] < len(numbers):
            blocks.append(self.layout.block_of(int(numbers[stops[-1]])))
            stops.append(int(numbers.searchsorted(blocks[-1].members.stop)))
        taken = np.empty((len(numbers), *leaf.data_shape), leaf.dtype)
        found = self.each(functools.partial(self.rows, column), blocks)
        for rows, block, start, stop in zip(found, blocks, stops, stops[1:]):
            taken[start:stop] = rows[numbers[start:stop] - block.members.start]
        return taken

    def outputs(self) -> list[LazyRows] | None:
        if not self.manifest["keep"]:
            return None
        if self.layout.shape:
            return [
                GridRows(leaf, self.grid, self.done_at, functools.partial(self.take, i))
                for i, leaf in enumerate(self.leaves)
            ]
        done, block = self.statistics.done, self.layout.rows
        return [
            LazyRows(leaf, done, block, functools.partial(self.read, i), self.each)
            for i, leaf in enumerate(self.leaves)
        ]

    def failures(self) -> Iterator[np.ndarray]:
        def of(block: Block) -> np.ndarray:
            finished = np.arange(self.layout.rows)[block.finished(self.done_at)]
            return block.members.start + finished[self.rows(-1, block)[finished]]

        if self.statistics.count < self.statistics.done:
            yield from self.each(of, self.layout.begun(self.done_at))

    @property
    def block_rows(self) -> int:
        return self.layout.rows

    def have_failed(self, numbers: np.ndarray) -> np.ndarray:
        """Whether each of some finished members did, from their blocks alone."""
        return self.take(-1, numbers)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "path" in state:  # A pickle from before there were places, or grids.
            Store.__init__(self, Folder(state["path"]), state["manifest"])
            self.statistics = state["statistics"]
            self.done_at[:] = self.statistics.done
            self.checksums = np.array(state["checksums"], np.uint32)
        else:
            vars(self).update(state)

    def _make_columns(self) -> Iterator[Column]:
        manifest, layout = self.manifest, self.layout
        dimensions = manifest.get("dimensions", [names.MEMBER])
        has_ran = bool(layout.shape) and manifest["keep"]
        for folder in *manifest["arrays"], *dimensions:
            if PurePath(folder).name != folder or folder in ("", "..", PRIVATE):
                raise ValueError(
                    f"{folder!r} is not a folder of its own inside the store"
                )
        variables = names.variables(self.structure)
        flags = " ".join([names.FAILED, *[names.RAN] * has_ran])
        for folder, name, leaf in zip(manifest["arrays"], variables, self.leaves):
            attributes = {"long_name": name, "coordinates": flags}
            if leaf.generator is not None:
                attributes["generator"] = leaf.generator
            yield Column(folder, leaf, layout, dimensions, attributes)
        flag = LeafType((), np.dtype(bool))
        if has_ran:
            yield Column(names.RAN, flag, layout, dimensions, {})
        yield Column(names.FAILED, flag, layout, dimensions, {}, sparse=True)
