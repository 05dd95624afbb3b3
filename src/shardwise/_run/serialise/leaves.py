"""Arrays and typed keys as plain NumPy data, and the description that undoes it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from shardwise import _generators
from shardwise._jaxpr.types import is_key

from ..team import gather

_Data = TypeVar("_Data", np.ndarray, jax.Array)


class Shaped(Protocol):
    """An array of any library, or the description of one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


def is_numeric(dtype: object) -> bool:
    """Whether JAX has arrays of this type."""
    # NumPy counts a timedelta as a number.
    return isinstance(dtype, np.dtype) and (
        dtype.kind == "b" or (dtype.kind != "m" and jnp.issubdtype(dtype, jnp.number))
    )


def refuse_masked(name: str, x: object) -> None:
    """Converting such an array would pass off what lies under its mask as data."""
    if np.ma.isMaskedArray(x) and np.ma.is_masked(x):
        raise ValueError(
            f"`{name}` has masked values, which JAX's arrays cannot have. Fill them "
            "first, as in `x.filled(numpy.nan)`."
        )


def widened(dtype: np.dtype) -> np.dtype:
    """A type of NumPy's own that holds every value of, say, bfloat16 or int4."""
    if dtype.type.__module__ == "numpy":
        return dtype
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int8)


def to_data(x: jax.Array) -> jax.Array:
    """The words of typed keys. Any other array is returned as it is."""
    return jax.random.key_data(x) if is_key(x) else x


def to_host(x: object) -> np.ndarray:
    """The data of an array or of typed keys, from whichever devices hold it."""
    return gather(to_data(x)) if isinstance(x, jax.Array) else np.asarray(x)


def as_bytes(data: np.ndarray) -> np.ndarray:
    """The bytes of an array in C order, without a copy if it is stored that way."""
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)


def blank(dtype: np.dtype) -> float:
    """What stands in for a value that was never computed."""
    return math.nan if jnp.issubdtype(dtype, jnp.inexact) else 0


@dataclasses.dataclass(frozen=True)
class LeafType:
    """The type of one array. For keys, `dtype` and `words` describe the hidden data."""

    shape: tuple[int, ...]
    dtype: np.dtype
    generator: str | None = None
    words: tuple[int, ...] = ()
    # Known unless read from a file. With it, a generator needs no registered name.
    key_dtype: Any = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, x: Shaped, *, skip: int = 0) -> "LeafType":
        """Describe an array, without its first `skip` axes."""
        shape = tuple(map(int, x.shape[skip:]))
        if not is_key(x):
            return cls(shape, np.dtype(x.dtype).newbyteorder("="))
        one = jax.ShapeDtypeStruct((), x.dtype)
        words = jax.eval_shape(jax.random.key_data, one).shape
        return cls(shape, np.dtype(np.uint32), _generators.name_of(one), words, x.dtype)

    @property
    def is_key(self) -> bool:
        return self.generator is not None

    @property
    def data_shape(self) -> tuple[int, ...]:
        return self.shape + self.words

    @property
    def nbytes(self) -> int:
        return math.prod(self.data_shape) * self.dtype.itemsize

    def abstract(self) -> jax.ShapeDtypeStruct:
        """The shape and type that JAX gives such an array."""
        data = jax.ShapeDtypeStruct(self.data_shape, self.dtype)
        return jax.eval_shape(self.wrap, data) if self.is_key else data

    def wrap(self, data: _Data) -> _Data | jax.Array:
        """The inverse of `to_data`, with any number of leading axes."""
        if self.generator is None:
            return data
        words = cast(jax.Array, data)  # JAX takes NumPy's arrays too.
        if self.key_dtype is not None:
            return jax.random.wrap_key_data(words, dtype=self.key_dtype)
        return jax.random.wrap_key_data(words, impl=_generators.resolve(self.generator))

    def to_json(self) -> dict[str, object]:
        entry: dict[str, object] = {"shape": list(self.shape), "dtype": self.dtype.name}
        if self.is_key:
            entry |= {"generator": self.generator, "words": list(self.words)}
        return entry

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "LeafType":
        shape, words = tuple(entry["shape"]), tuple(entry.get("words", ()))
        return cls(shape, jnp.dtype(entry["dtype"]), entry.get("generator"), words)

    def __str__(self) -> str:
        kind = f"key<{self.generator}>" if self.is_key else self.dtype.name
        return f"{kind}[{','.join(map(str, self.shape))}]"
