"""A JSON header and named arrays in one checksummed file that `numpy.load` can read."""

import errno
import io
import json
import lzma
import zipfile
import zlib
from collections.abc import Callable, Mapping
from tokenize import TokenError
from typing import IO, Any, TypeAlias, TypeVar

import numpy as np

Contents: TypeAlias = tuple[dict[str, Any], dict[str, np.ndarray]]
_T = TypeVar("_T")
_HEADER = "header.json"
# What zipfile, json and NumPy's header parser raise on bytes that are not theirs.
_UNREADABLE = (
    zipfile.BadZipFile,
    lzma.LZMAError,
    zlib.error,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    SyntaxError,
    TokenError,
    ValueError,
)


class DamagedError(OSError):
    """A file is missing or does not match its checksum."""


def write(
    file: IO[bytes], header: Mapping[str, object], arrays: Mapping[str, np.ndarray]
) -> None:
    """Write an archive. The same contents always give the same bytes."""
    with zipfile.ZipFile(file, "w") as archive:
        # A bare `ZipInfo` has a fixed date, where a name would get the time.
        names = {"arrays": list(arrays)}
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps({**header, **names}))
        for name, array in arrays.items():
            info = zipfile.ZipInfo(f"{name}.npy")
            with archive.open(info, "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


def pack(header: Mapping[str, object], arrays: Mapping[str, np.ndarray]) -> bytes:
    write(file := io.BytesIO(), header, arrays)
    return file.getvalue()


def read(file: IO[bytes]) -> Contents:
    """The header and the arrays of an archive. A failed read is no `DamagedError`."""
    source = _Source(file)
    try:
        with zipfile.ZipFile(source) as archive:
            header = json.loads(archive.read(_HEADER))
            names = header.pop("arrays")
            return header, {name: _read_array(archive, name) for name in names}
    except _UNREADABLE as error:
        if source.failure:
            raise source.failure from None
        raise DamagedError(f"The archive cannot be read: {error}") from error


def unpack(content: bytes) -> Contents:
    return read(io.BytesIO(content))


class _Source(io.RawIOBase):
    """A file that keeps the system's errors, which zipfile takes for bad contents."""

    def __init__(self, file: IO[bytes]):
        self._file = file
        self.failure: OSError | None = None

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self._watch(self._file.read, size)

    def seek(self, offset: int, whence: int = 0) -> int:
        # A damaged offset can lie before the start.
        return self._watch(self._file.seek, offset, whence, damage=errno.EINVAL)

    def _watch(self, step: Callable[..., _T], *args: int, damage: int = 0) -> _T:
        try:
            return step(*args)
        except OSError as error:
            if error.errno != damage:
                self.failure = error
            raise


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as entry:
        array = np.lib.format.read_array(entry, allow_pickle=False)
        entry.read()  # The checksum is compared only at the end of an entry.
    return array
