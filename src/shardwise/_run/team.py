"""The processes that share a set of devices, and how they stay in step."""

import contextlib
import functools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

# The types that an error keeps on other processes. Any other becomes the first.
_SHARED_ERRORS = (RuntimeError, ValueError, TypeError, OSError, MemoryError)
_MESSAGE_BYTES = 1023


# One function for every gather, so that JAX's cache finds its compilation.
def _identity(x: jax.Array) -> jax.Array:
    return x


def place(array: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """Put an array that every process holds on a sharding, with no communication."""
    return jax.make_array_from_callback(array.shape, sharding, lambda at: array[at])


def gather(array: jax.Array) -> np.ndarray:
    """The whole of an array, which all the processes that hold it must ask for."""
    if not (array.is_fully_addressable or array.is_fully_replicated):
        mesh = cast(NamedSharding, array.sharding).mesh
        whole = NamedSharding(mesh, PartitionSpec())
        with jax.set_mesh(None):
            array = jax.jit(_identity, out_shardings=whole)(array)
    return np.asarray(array)


class Team:
    """The processes that own `devices`, or this one alone. The first one leads."""

    def __init__(self, devices: Iterable[Any] = ()):
        # Every process must pick the same devices, even from a set.
        delegates = {d.process_index: d for d in sorted(devices, key=lambda d: d.id)}
        self._delegates = [delegates[index] for index in sorted(delegates)]
        self.alone = len(delegates) <= 1
        self.leads = self.alone or jax.process_index() == min(delegates)

    def exchange(self, values: Sequence[int]) -> np.ndarray:
        """Every process's values, one row each, with the leader's first."""
        row = np.array([values], np.uint32)
        if self.alone:
            return row
        mesh = Mesh(np.array(self._delegates), ("process",))
        sharding = NamedSharding(mesh, PartitionSpec("process"))
        return gather(place(row.repeat(mesh.size, axis=0), sharding))

    def broadcast(self, values: Sequence[int]) -> list[int]:
        """The leader's values, however many they are."""
        if self.alone:
            return list(values)
        count = int(self.exchange([len(values)])[0, 0])
        mine = np.array(values if self.leads else [0] * count, np.int64)
        # JAX may have no 64-bit integers, and a count of members can need 33 bits.
        words = self.exchange(mine.view(np.uint32).tolist())[0] if count else mine
        return np.ascontiguousarray(words).view(np.int64).tolist()

    def require_same(
        self, arguments: Mapping[str, Iterable[bytes | memoryview]]
    ) -> None:
        """Raise on all processes unless each argument has the same buffers on all."""
        if self.alone:
            return
        checksums = [
            functools.reduce(lambda crc, part: zlib.crc32(part, crc), parts, 0)
            for parts in arguments.values()
        ]
        for name, column in zip(arguments, self.exchange(checksums).T):
            if (differs := column != column[0]).any():
                first, other = (self._delegates[i] for i in (0, differs.argmax()))
                raise ValueError(
                    f"`{name}` must be the same on every process of the mesh, but it "
                    f"differs between processes {first.process_index} and "
                    f"{other.process_index}. Make the same call on all: `run` splits "
                    "the members among them."
                )

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all at the end of the block, and raise on all if it raised on one.

        Otherwise the others would wait for ever in their next collective.
        """
        try:
            yield
        except Exception as error:
            self._share(error)
            raise
        if error := self._share(None):
            raise error

    def _share(self, error: Exception | None) -> Exception | None:
        if self.alone:
            return None
        kinds = (isinstance(error, kind) for kind in _SHARED_ERRORS)
        kind = next((i for i, matches in enumerate(kinds) if matches), 0)
        text = b"" if error is None else (str(error) or repr(error)).encode()
        # A collective needs the same size from every process.
        text = text[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
        for device, row in zip(self._delegates, self.exchange([kind, *text])):
            if message := bytes(row[1:].tolist()).rstrip(b"\0"):
                where = f"On process {device.process_index}: "
                return _SHARED_ERRORS[row[0]](where + message.decode(errors="ignore"))
        return None
