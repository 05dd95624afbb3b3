"""Sorting and selection by comparator networks.

A network compares the same positions whatever the data, so all lanes stay in step.
This one is Batcher's merge exchange (Knuth, TAOCP 5.2.2, Algorithm M).
"""

from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...registry import Unsupported, among, compound, harmless
from ..batches import along_axis
from ..floats import INF, NAN, bits_of, from_bits, tiny, to_bits, where, width
from ..scalars import is_complex
from ..workspace import Index, Variable, Workspace, int32

UNROLLED = 8
Row = Sequence[Array]
Comparator = Callable[[Row, Row], tuple[Row, Row]]


def _stages(n: int) -> Iterator[tuple[int, int, int, int]]:
    """Each stage's (p, r, d) and size. It pairs i with i + d wherever i & p == r."""
    top = p = 1 << (n - 1).bit_length() >> 1
    while p:
        q, r, d = top, 0, p
        while d:
            blocks, rest = divmod(n - d, 2 * p)
            yield p, r, d, blocks * p + min(max(rest - r, 0), p)
            q, r, d = q // 2, p, q - p
        p //= 2


def _network(vectors: Row, comparator: Comparator) -> list[Array]:
    """Sort the rows that `vectors` make side by side."""
    n = len(vectors[0])
    work = Workspace(unrolled=n <= UNROLLED)
    buffers = [work.array(vector) for vector in vectors]
    stages = list(_stages(n))
    table = np.array(stages, np.int32)

    @work.loop(0, len(stages), *buffers)
    def _(stage: Index) -> None:
        p, r, d, size = (
            stages[stage]
            if work.unrolled
            else lax.dynamic_index_in_dim(table, stage, keepdims=False)
        )

        @work.loop(0, size, *buffers)
        def _(pair: Index) -> None:
            i = pair + (pair & -p) + r
            j = i + d
            rows = comparator([x[i] for x in buffers], [x[j] for x in buffers])
            for x, first, second in zip(buffers, *rows):
                x[i], x[j] = first, second

    return [x.result() for x in buffers]


def _min_and_max(a: Row, b: Row) -> tuple[Row, Row]:
    return [lax.min(a[0], b[0])], [lax.max(a[0], b[0])]


def _exchanged(swap: Array, a: Row, b: Row) -> tuple[Row, Row]:
    return (
        [where(swap, y, x) for x, y in zip(a, b)],
        [where(swap, x, y) for x, y in zip(a, b)],
    )


def _follows(a: Array, b: Array) -> Array:
    """Whether `a` sorts strictly after `b`. NaNs are equal, and come last."""
    if a.dtype == np.bool_:
        return a & ~b
    return ~(a <= b) & (b == b) if np.issubdtype(a.dtype, np.floating) else a > b


def _stable_sort(vectors: Row, keys: int) -> list[Array]:
    def comparator(a: Row, b: Row) -> tuple[Row, Row]:
        swap = a[-1] > b[-1]
        for x, y in reversed(list(zip(a[:keys], b[:keys]))):
            for part in (lax.imag, lax.real) if is_complex(x) else (lambda z: z,):
                swap = _follows(part(x), part(y)) | swap & ~_follows(part(y), part(x))
        return _exchanged(swap, a, b)

    # A network is not stable by itself, so each row's position breaks ties.
    positions = jnp.arange(len(vectors[0]), dtype=np.int32)
    return _network([*vectors, positions], comparator)[:-1]


def _total_order(bits: Array) -> Array:
    """Map a float's bits to an integer that sorts like the float, and back."""
    return bits ^ ((bits >> (width(bits) - 1)) & np.iinfo(bits.dtype).max)


def _sort_floats(x: Array) -> Array:
    """Sort as integers, at two instructions a comparator.

    Zeros and subnormals are all equal and must keep their order, and so must NaNs. Each
    takes an integer of its own class that is made of its position and its sign.
    """
    bits, last_bit, infinity = to_bits(x), width(x) - 1, bits_of(x, INF)
    positions, small = jnp.arange(len(x), dtype=bits.dtype), lax.abs(x) < tiny(x)
    keys = where(small, 2 * positions - (bits >> last_bit), _total_order(bits))
    (keys,) = _network([where(x != x, infinity + 1 + positions, keys)], _min_and_max)
    unsigned = np.dtype(f"uint{width(x)}").type

    def is_small() -> Array:
        return keys.astype(unsigned) < unsigned(bits_of(x, tiny(x)))

    def decoded() -> Array:
        return where(is_small(), keys << last_bit, _total_order(keys))

    def fetched() -> Array:
        place = where(is_small(), keys >> 1, keys - (infinity + 1))
        own = bits.at[place].get(mode="clip", wrap_negative_indices=False)
        return where(is_small() | (keys > infinity), own, _total_order(keys))

    # A key says all about a zero. A subnormal or a NaN is rare, and takes a gather.
    subnormal = lax.reduce_or(where(small, bits, 0), (0,)) << 1 != 0
    return from_bits(lax.cond(subnormal | (keys[-1] > infinity), fetched, decoded))


def _require_numbers(*arrays: Array) -> None:
    if any(jnp.issubdtype(x.dtype, jax.dtypes.extended) for x in arrays):
        raise Unsupported("random keys cannot be sorted on lanes")


@compound("sort", accepts=harmless("is_stable"))
def sort(*arrays: Array, dimension: int, num_keys: int) -> list[Array]:
    """Sort by the first `num_keys` arrays. The order is always the stable one."""
    _require_numbers(*arrays)
    n = arrays[0].shape[dimension]
    if n < 2 or not arrays[0].size:
        return list(arrays)

    def sort_vectors(*vectors: Array) -> list[Array]:
        kind = vectors[0].dtype.kind if len(vectors) == 1 else None
        # Equal integers cannot be told apart, so they need no positions.
        if kind in ("i", "u"):
            return _network(vectors, _min_and_max)
        # Each position must fit in a float32's fraction, beside the sign.
        if kind == "f" and n <= 2**22:
            return [_sort_floats(vectors[0])]
        return _stable_sort(vectors, num_keys)

    return along_axis(sort_vectors, *arrays, axis=dimension)


def _largest_by_insertion(keys: Array, k: int) -> list[Array]:
    """Keep the best `k` so far in registers, and let each key sink through them."""

    def insert(best: list[Row], row: Row) -> list[Row]:
        kept, placed = [], np.False_
        for other in best:
            # Once a row is displaced, all below it move down, equal keys included.
            placed = (row[0] > other[0]) | placed
            upper, row = _exchanged(placed, other, row)
            kept.append(upper)
        return [*kept, row][:k]

    best = Variable([])
    for i in range(k):
        best.value = insert(best.value, [keys[i], int32(i)])
    work = Workspace(unrolled=False)
    source = work.array(keys)

    @work.loop(k, len(keys), best)
    def _(i: Index) -> None:
        best.value = insert(best.value, [source[i], int32(i)])

    return [jnp.stack(column) for column in zip(*best.value)]


@compound("top_k", accepts=harmless("is_stable"))
def top_k(x: Array, *, k: int, axis: int) -> list[Array]:
    """The `k` largest and their positions, earliest first among equals.

    Unlike `sort`, this follows the total order of floats: -NaN < -0 < 0 < NaN.
    """
    if k == 0 or not x.size:
        empty = lax.slice_in_dim(x, 0, k, axis=axis)
        return [empty, jnp.zeros(empty.shape, np.int32)]
    floating = np.issubdtype(x.dtype, np.floating)

    def select(vector: Array) -> list[Array]:
        keys = _total_order(to_bits(vector)) if floating else vector
        if k <= UNROLLED and x.dtype != np.bool_:
            keys, positions = _largest_by_insertion(keys, k)
        else:

            def comparator(a: Row, b: Row) -> tuple[Row, Row]:
                tie = (a[0] == b[0]) & (a[1] > b[1])
                return _exchanged(_follows(b[0], a[0]) | tie, a, b)

            rows = [keys, jnp.arange(len(keys), dtype=np.int32)]
            keys, positions = (column[:k] for column in _network(rows, comparator))
        return [from_bits(_total_order(keys)) if floating else keys, positions]

    return along_axis(select, x, axis=axis)


@compound(
    "approx_top_k",
    accepts=harmless(
        "recall_target", "reduction_input_size_override", aggregate_to_topk=among(True)
    ),
)
def approx_top_k(
    x: Array, *, k: int, reduction_dimension: int, is_max_k: bool
) -> list[Array]:
    """The exact answer, as XLA gives on a CPU."""
    axis = reduction_dimension % x.ndim
    if is_max_k:
        return top_k(x, k=k, axis=axis)
    # The least come in the order of `sort`: zeros tie, and a NaN of any sign is last.
    keys = where(x != x, -NAN, where(x == 0, 0, -x))
    _, positions = top_k(keys, k=k, axis=axis)
    return [jnp.take_along_axis(x, positions, axis, mode="clip"), positions]
