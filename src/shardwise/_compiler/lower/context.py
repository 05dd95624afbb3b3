"""The interpreter that applies rules to a graph."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from shardwise import _compat

from ..graph.nodes import Graph, Node, Var, part_dtypes
from ..ir import Builder, Element, Mode, Value, parts_of
from ..registry import read_by
from .arrays import HEAVY, SMALL, Array, Lazy, Scalars, Stored, element_of
from .cores import CORES
from .indices import Index
from .invariants import Invariants
from .loops import in_memory, in_registers
from .orders import by_columns, by_rows, has_short_rows
from .rule import RULES, Access

# A lazy chain is evaluated by recursion, so its length is bounded.
_MAX_DEPTH = 48
_NEUTRAL = (0, 1, np.inf)  # In a sum, a product, and a maximum or minimum.
# From each size on, so many operations are quicker than a store and a load.
_RECOMPUTED = {64: 4, 512: 10}
_SERIAL_WORK = 3  # So many operations hide behind the latency of a serial loop.


def _is_cheap(x: Array) -> bool:
    """Whether `x` is a short formula of smaller arrays, and at most one as large."""
    most = max(
        (work for size, work in _RECOMPUTED.items() if x.size >= size), default=0
    )
    light = x.traffic != x.size and x.traffic <= 1.25 * x.size
    return x.work <= most and light and (len(x.shape) > 1 or x.traffic == 0)


class Context:
    def __init__(self, mode: Mode, vector_bytes: int = 32) -> None:
        self.mode = mode
        self.vector_bytes = vector_bytes  # Like the mode, it must decide no rounding.
        self.core = CORES[vector_bytes]
        self.exposed: set[Node] = set()  # products to correct where they underflow
        self.b = Builder()
        self.member: Value | None = None
        self.errors: list[Callable[..., object]] = []
        self.line: Array | None = None  # to the host, if the member may call it
        self.copies: dict[Hashable, Stored] = {}  # rearranged arrays that rules share
        self.invariants = Invariants(set(), set(), set(), set())
        self.often: set[Var] = set()  # Their elements are read more than a few times.
        self._arrays: dict[Var, Array] = {}

    def run(self, graph: Graph, args: Sequence[Array]) -> list[Array]:
        for var, array in zip(graph.ins, args, strict=True):
            self._bind(var, array)
        for node in graph.nodes:
            # So no rule need think of empty results. A guard may fail all the same.
            acts = node.calls or node.name == "guard"
            if not (acts or any(var.size for var in node.outs)):
                results = [self.zeros(var) for var in node.outs]
            else:
                rule = RULES[node.name]
                params = read_by(rule.function, node.params)
                results = rule.lower(self, node, *self._operands(node), **params)
            if isinstance(results, Array):
                results = [results]
            for var, array in zip(node.outs, results, strict=True):
                self._bind(var, array)
        return [self._read(var) for var in graph.outs]

    def site_of(self, error: Callable[..., object]) -> int:
        """The number of the place at which a member fails with the text of `error`."""
        if error not in self.errors:
            self.errors.append(error)
        return self.errors.index(error)

    def apply(self, function: Graph, operands: Sequence[Element]) -> list[Element]:
        """Applies a function of scalars. It takes a key whole, or word by word."""
        if len(operands) != len(function.ins):
            operands = [part for operand in operands for part in parts_of(operand)]
        args = [
            Scalars(self.b, (), v.dtype, [x]) for v, x in zip(function.ins, operands)
        ]
        return [result.get(()) for result in self.run(function, args)]

    def computed(
        self,
        var: Var,
        compute: Callable[[Index], Element],
        *operands: Array,
        work: int = HEAVY,
    ) -> Array:
        """`work` counts an element's operations, without those of `operands`."""
        depth = 1 + max((operand.depth for operand in operands), default=0)
        result = Lazy(self.b, var.shape, var.dtype, compute, True, depth)
        result.work = min(work + sum(x.work for x in set(operands)), HEAVY)
        result.traffic = min(sum(x.traffic for x in set(operands)), HEAVY * var.size)
        return result

    def for_serial_loop(self, x: Array) -> Array:
        """`x`, stored if it pays to compute it by vectors, in a loop of its own."""
        return in_memory(x) if self.mode == "within" and x.work > _SERIAL_WORK else x

    def free(self, var: Var, compute: Callable[[Index], Element]) -> Array:
        """An array whose elements cost no more to compute than to load."""
        return Lazy(self.b, var.shape, var.dtype, compute, False, 1)

    def zeros(self, var: Var) -> Array:
        zero = element_of([self.b.const(0, part) for part in part_dtypes(var.dtype)])
        return self.free(var, lambda index: zero)

    def constant(self, value: object, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        dtypes = part_dtypes(dtype)
        value = np.ascontiguousarray(value).reshape(-1)
        # The parts of a complex number or a key lie side by side, and get a table each.
        rows = value.view(dtypes[0]).reshape(-1, len(dtypes))
        if len(rows) > SMALL:
            return Stored(self.b, shape, dtype, [self.b.table(c) for c in rows.T])
        items = [element_of(list(map(self._number, row))) for row in rows]
        return Scalars(self.b, shape, dtype, items)

    def _number(self, x: np.number | np.bool_) -> Value:
        # As a constant, a NaN would be made quiet, and be taken for any other NaN.
        if x != x and x.tobytes() != np.array(np.nan, x.dtype).tobytes():
            bits = x.view(f"i{x.itemsize}")
            return self.b.bitcast(self.b.const(bits, bits.dtype), x.dtype)
        return self.b.const(x, x.dtype)

    def scalar(self, value: object, dtype: np.dtype) -> Element:
        if _compat.is_key_dtype(dtype):
            return self.constant(_compat.key_words(value), (), dtype).get(())
        return self.constant(np.asarray(value).astype(dtype), (), dtype).get(())

    def _operands(self, node: Node) -> list[Array]:
        arrays = list(map(self._read, node.ins))
        if RULES[node.name].access is Access.MAP:
            arrays = [self.for_vectors(x, node.outs[0]) for x in arrays]
        for position in node.hidden:
            # Any constant divisor would become a product by its reciprocal.
            arrays[position] = self._veiled(arrays[position], node.name == "div")
        return arrays

    def for_vectors(self, x: Array, out: Var) -> Array:
        """`x`, to be read in the order of `out`, copied if that saves shuffles."""
        if self.mode != "within" or x.size <= SMALL:
            return x
        repeated = out.size >= 4 * x.size and x.traffic == x.size
        if repeated and has_short_rows(x):
            return by_columns(x, self.copies)
        return by_rows(x)

    def _veiled(self, x: Array, wholly: bool) -> Array:
        """`x`, with its constants hidden: all, or those that shorten arithmetic."""

        def veil(part: Value) -> Value:
            shows = part.const is not None and (wholly or abs(part.const) in _NEUTRAL)
            return self.b.opaque(part) if shows else part

        def get(index: Index) -> Element:
            return element_of(list(map(veil, parts_of(x.get(index)))))

        veiled = x.view(x.shape, get)
        veiled.depth, veiled.linear = x.depth, x.linear
        if x.only is not None and x.size > 1:
            veiled.only = get((0,) * len(x.shape))
        return veiled

    def _read(self, var: Var) -> Array:
        if var not in self._arrays:
            self._arrays[var] = self.constant(var.const, var.shape, var.dtype)
        return self._arrays[var]

    def _bind(self, var: Var, array: Array) -> None:
        assert array.shape == var.shape, (array.shape, var.shape)
        if var.size <= SMALL:
            array = in_registers(array)
        elif var.pinned or array.depth > _MAX_DEPTH:
            array = in_memory(array)
        elif (
            var.reread and array.costly and (var in self.often or not _is_cheap(array))
        ):
            array = self._stored(array)
        self._arrays[var] = array

    def _stored(self, x: Array) -> Array:
        pairs = len(x.shape) > 2 and has_short_rows(x) and not x.linear
        if pairs and self.mode == "within":
            return by_columns(x, self.copies)
        return in_memory(x)
