"""Write an algorithm on array elements once; trace it unrolled or as loops.

    work = Workspace(unrolled=n <= 4)
    x = work.array(vector)

    @work.loop(1, n, x)
    def _(i):
        x[i] += x[i - 1]

Unrolled, `x` is a list of scalars and the loop runs while tracing. Otherwise `x` is
one array updated in place, and the program's size does not depend on `n`. Either way
indices are the same for all members, so no access needs a gather.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .floats import where
from .scalars import multiply_add
from .unsupported import Unsupported

Index = Any  # A Python int when unrolled, else possibly an int32 scalar.
Body = Callable[[Index], None]


class Variable:
    """A value that loops may change."""

    def __init__(self, value: Any):
        self.value = value


class Buffer(Variable):
    """An array, read and written an element at a time."""

    def __init__(self, array: Array):
        super().__init__(array)
        self.shape, self.dtype = array.shape, array.dtype

    def _start(self, index: Index) -> list[Any]:
        parts = index if isinstance(index, tuple) else (index,)
        return [np.int32(i) if isinstance(i, int) else i for i in parts]

    def __getitem__(self, index: Index) -> Array:
        ones = (1,) * len(self.shape)
        element = lax.dynamic_slice(
            self.value, self._start(index), ones, allow_negative_indices=False
        )
        return lax.reshape(element, ())

    def __setitem__(self, index: Index, element: Any) -> None:
        update = lax.broadcast(self._typed(element), (1,) * len(self.shape))
        self.value = lax.dynamic_update_slice(
            self.value, update, self._start(index), allow_negative_indices=False
        )

    def _typed(self, element: Any) -> Any:
        return element if hasattr(element, "dtype") else np.asarray(element, self.dtype)

    def result(self) -> Array:
        """The current contents."""
        return self.value


class Scalars(Buffer):
    """A buffer held as separate scalars, for constant indices only."""

    def __init__(self, array: Array):
        super().__init__(array)
        flat = lax.reshape(array, (array.size,))
        self.value = [
            lax.index_in_dim(flat, i, keepdims=False) for i in range(array.size)
        ]

    def _position(self, index: Index) -> int:
        return int(np.ravel_multi_index(self._start(index), self.shape))

    def __getitem__(self, index: Index) -> Array:
        return self.value[self._position(index)]

    def __setitem__(self, index: Index, element: Any) -> None:
        self.value = list(self.value)
        self.value[self._position(index)] = self._typed(element)

    def result(self) -> Array:
        if not self.value:
            return jnp.zeros(self.shape, self.dtype)
        elements = [lax.broadcast(element, (1,)) for element in self.value]
        return lax.reshape(lax.concatenate(elements, 0), self.shape)


class View(Variable):
    """Some of a buffer's elements, under other indices."""

    def __init__(self, base: "Elements", locate: Callable[[Any], Index]):
        self.base, self.locate, self.dtype = base, locate, base.dtype

    @property
    def value(self) -> Any:
        return self.base.value

    @value.setter
    def value(self, value: Any) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        self.base.value = value

    def __getitem__(self, index: Index) -> Array:
        return self.base[self.locate(index)]

    def __setitem__(self, index: Index, element: Any) -> None:
        self.base[self.locate(index)] = element


Elements = Buffer | View


def column(matrix: Elements, j: Index) -> View:
    return View(matrix, lambda i: (i, j))


def transposed(matrix: Elements) -> View:
    return View(matrix, lambda index: index[::-1])


def _carrying(step: Callable[[], None], changed: tuple[Variable, ...], values: Any):
    """Run `step` with `changed` set to `values`, and return their new values."""
    _assign(changed, values)
    step()
    return [variable.value for variable in changed]


def _assign(changed: tuple[Variable, ...], values: Any) -> None:
    for variable, value in zip(changed, values):
        variable.value = value


class Workspace:
    """Makes the buffers and loops of one algorithm."""

    def __init__(self, unrolled: bool):
        self.unrolled = unrolled

    def array(self, array: Array) -> Buffer:
        """A buffer that starts as a copy of `array`."""
        return Scalars(array) if self.unrolled else Buffer(array)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Buffer:
        return self.array(jnp.zeros(shape, dtype))

    def loop(
        self, start: Index, stop: Index, *changed: Variable, reverse: bool = False
    ) -> Callable[[Body], None]:
        """Run the decorated body over a range. It may write only to `changed`."""

        def run(body: Body) -> None:
            visit = (lambda i: body(start + stop - 1 - i)) if reverse else body
            if self.unrolled:
                for i in range(start, stop):
                    visit(i)
                return
            if isinstance(start, int) and isinstance(stop, int) and start >= stop:
                return
            counter = Variable(int32(start))

            @repeat(lambda: counter.value < stop, counter, *changed)
            def _() -> None:
                visit(counter.value)
                counter.value = counter.value + 1

        return run

    def sum(
        self,
        start: Index,
        stop: Index,
        factors: Callable[[Index], tuple[Array, Array]],
        initial: Array,
    ) -> Array:
        """`initial` plus the products of `factors(i)` over a range, in order."""
        total = Variable(initial)

        @self.loop(start, stop, total)
        def _(i: Index) -> None:
            total.value = multiply_add(*factors(i), total.value)

        return total.value

    def first_largest(
        self, start: Index, stop: Index, size: Callable[[Index], Array]
    ) -> Array:
        """Where in a range `size` is largest. Members may differ in the answer."""
        position, largest = Variable(int32(start)), Variable(size(start))

        @self.loop(start + 1, stop, position, largest)
        def _(i: Index) -> None:
            candidate = size(i)
            better = candidate > largest.value
            position.value = where(better, int32(i), position.value)
            largest.value = where(better, candidate, largest.value)

        return position.value

    def exchange(self, x: Elements, k: Index, other: Array, stop: Index) -> None:
        """Exchange x[k] with x[other], where each member has its own k <= other < stop.

        At small sizes a select for each candidate beats a gather and a scatter.
        """
        old = x[k]
        new = Variable(old)

        @self.loop(k + 1, stop, x, new)
        def _(i: Index) -> None:
            chosen, element = other == i, x[i]
            new.value = where(chosen, element, new.value)
            x[i] = where(chosen, old, element)

        x[k] = new.value

    def exchange_rows(
        self, a: Elements, k: Index, other: Array, shape: tuple[int, ...]
    ) -> None:
        """`exchange` in every column of a matrix."""
        rows, columns = shape
        self.loop(0, columns, a)(lambda j: self.exchange(column(a, j), k, other, rows))


def repeat(
    condition: Callable[[], Array], *changed: Variable
) -> Callable[[Callable[[], None]], None]:
    """Run the decorated body while `condition` holds. It is never unrolled."""

    def test(values: Any) -> Array:
        _assign(changed, values)
        return condition()

    def run(body: Callable[[], None]) -> None:
        step = functools.partial(_carrying, body, changed)
        _assign(changed, lax.while_loop(test, step, [v.value for v in changed]))

    return run


def int32(index: Index) -> Any:
    """An index as an int32 scalar, whether or not it is known while tracing."""
    return np.int32(index) if isinstance(index, int) else index


def over_batch(function: Callable[..., Any], *arrays: Array, rank: int) -> Any:
    """Map `function` over the axes that precede the first array's last `rank`."""
    batch = arrays[0].shape[: arrays[0].ndim - rank]
    if not batch:
        return function(*arrays)
    count = math.prod(batch)
    flat = [x.reshape(count, *x.shape[len(batch) :]) for x in arrays]
    if count == 1:
        results = jax.tree.map(lambda y: y[None], function(*(x[0] for x in flat)))
    else:
        results = lax.map(lambda xs: function(*xs), flat)
    return jax.tree.map(lambda y: y.reshape(*batch, *y.shape[1:]), results)


def along_axis(function: Callable[..., Any], *arrays: Array, axis: int) -> Any:
    """Apply a function of vectors along one axis."""
    results = over_batch(function, *(jnp.moveaxis(x, axis, -1) for x in arrays), rank=1)
    return jax.tree.map(lambda y: jnp.moveaxis(y, -1, axis), results)


def require_small(matrix: Array, limit: int) -> None:
    """Leave a large factorisation to LAPACK, whose blocking suits the caches."""
    rows, columns = matrix.shape[-2:]
    if rows * columns * min(rows, columns) > limit**3:
        raise Unsupported(
            f"a {rows} x {columns} matrix is too large for lanes, where the limit "
            f"is the work of {limit} x {limit}"
        )
