"""The processes that share a set of devices, and how they stay in step."""

import collections
import contextlib
import functools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.errors import JaxRuntimeError
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardwise._compat import wait_for_processes

# The types that an error keeps on other processes. Any other becomes the first.
_SHARED_ERRORS = (
    RuntimeError,
    ValueError,
    TypeError,
    OSError,
    MemoryError,
    ImportError,
)
_MESSAGE_LENGTH = 4000
_LEAST_BYTES = 2**12
_MEETING_SECONDS = 1800  # As long as XLA's later collectives wait.
_LOST = (
    "This process has lost contact with another. A store keeps what was finished: "
    "repeat the call, on any number of processes, to resume."
)


class LostProcessError(RuntimeError):
    """An exchange has failed, so the processes can no longer be kept in step."""


# One function for every gather, so that JAX's cache finds its compilation.
def _identity(x: jax.Array) -> jax.Array:
    return x


@functools.cache
def _meet(ids: tuple[int, ...], processes: tuple[int, ...]) -> None:
    """The first collective among some CPUs gives up on one that is 30 s late."""
    name = f"shardwise-{zlib.crc32(repr(ids).encode())}"
    wait_for_processes(name, processes, _MEETING_SECONDS)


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
    """The processes that own `devices`, or this one alone. The first one leads.

    Attributes:
        rank: This process's place among them.
        weights: How many of the devices each has.
    """

    def __init__(self, devices: Iterable[Any] = ()):
        # Every process must pick the same devices, even from a set.
        devices = sorted(set(devices), key=lambda d: (d.process_index, d.id))
        delegates = {d.process_index: d for d in devices}
        self._delegates = list(delegates.values())
        self._is_broken = False
        self.alone = len(delegates) <= 1
        self.rank = 0 if self.alone else list(delegates).index(jax.process_index())
        self.leads = self.rank == 0
        counts = collections.Counter(d.process_index for d in devices)
        self.weights = list(counts.values()) or [1]

    def portion(self, count: int) -> int:
        """This process's part of so many, by its devices, and rounded up."""
        return -(-count * self.weights[self.rank] // sum(self.weights))

    def exchange(self, values: Sequence[int]) -> np.ndarray:
        """Every process's values, one row each, with the leader's first."""
        # JAX may have no 64-bit integers, and a count of members can need 33 bits.
        return self._gather(np.array(values, np.int64).view(np.uint8)).view(np.int64)

    def share(self, content: bytes, lengths: Sequence[int] = ()) -> list[bytes]:
        """Every process's bytes. It saves an exchange if all know their lengths."""
        lengths = lengths or self.exchange([len(content)])[:, 0].tolist()
        if not (longest := max(lengths)):
            return [b""] * len(lengths)
        # All must send as many, and each size is compiled, so there are few sizes.
        step = max(1 << longest.bit_length() >> 4, _LEAST_BYTES)
        row = np.zeros(-(-longest // step) * step, np.uint8)
        row[: len(content)] = np.frombuffer(content, np.uint8)
        return [x[:length].tobytes() for x, length in zip(self._gather(row), lengths)]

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
        except LostProcessError:
            raise
        except Exception as error:
            self._first_error(error)
            raise
        if error := self._first_error(None):
            raise error

    def _gather(self, row: np.ndarray) -> np.ndarray:
        if self.alone:
            return row[None]
        if not self._is_broken:
            mesh = Mesh(np.array(self._delegates), ("process",))
            rows = np.broadcast_to(row, (mesh.size, len(row)))
            try:
                if self._delegates[0].platform == "cpu":
                    _meet(*zip(*((d.id, d.process_index) for d in self._delegates)))
                return gather(
                    place(rows, NamedSharding(mesh, PartitionSpec("process")))
                )
            # JAX reports a failed computation as a ValueError once its call is cached.
            except (JaxRuntimeError, ValueError) as error:
                self._is_broken = True  # Another attempt might wait for ever.
                raise LostProcessError(_LOST) from error
        raise LostProcessError(_LOST)

    def _first_error(self, error: Exception | None) -> Exception | None:
        if self.alone:
            return None
        report = b""
        if error is not None:
            kinds = (isinstance(error, kind) for kind in _SHARED_ERRORS)
            kind = next((i for i, matches in enumerate(kinds) if matches), 0)
            text = (str(error) or repr(error))[:_MESSAGE_LENGTH]
            report = bytes([kind]) + text.encode(errors="replace")
        for device, found in zip(self._delegates, self.share(report)):
            if found:
                message = f"On process {device.process_index}: {found[1:].decode()}"
                return _SHARED_ERRORS[found[0]](message)
        return None
