"""The first-order steps of random programs. Each returns new values for a scope."""

import equinox as eqx
import jax
import numpy as np
from jax import lax
from support.lanes import is_key

from .scope import BOOL, INT, convert

_Mode = lax.GatherScatterMode
_MODES = [_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS]
_LOGIC = [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor]
_ARITHMETIC = [lax.add, lax.add, lax.sub, lax.mul, lax.max, lax.min]
_SHIFTS = [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
_INTEGER = [*_ARITHMETIC * 2, *_LOGIC, *_SHIFTS, lax.div, lax.rem]
_BINARY = {"b": _LOGIC, "f": _ARITHMETIC, "i": _INTEGER, "u": _INTEGER}
_UNARY = {
    "b": [lax.bitwise_not],
    "f": [lax.neg, lax.abs, lax.sign],
    "i": [lax.neg, lax.abs, lax.sign, lax.bitwise_not, lax.clz],
    "u": [lax.bitwise_not, lax.population_count],
}
_ORDERS = [lax.reduce_max, lax.reduce_min]
_SUMS = [lax.reduce_sum] * 4 + _ORDERS
_REDUCTIONS = {"b": [lax.reduce_and, lax.reduce_or, lax.reduce_xor], "f": _SUMS}


def _numeric(x):
    return x.dtype != BOOL


def _operand(s, x):
    if s.chance(0.25):
        return s.numbers((), x.dtype)
    return s.get(() if s.chance(0.2) else x.shape, x.dtype)


def binary(s, x=None):
    x = s.pick() if x is None else x
    operands = [x, _operand(s, x)]
    s.rng.shuffle(operands)
    how = s.rng.choice(_BINARY[x.dtype.kind])
    # XLA's optimiser is no reference for a zero divisor: it may make 0 / 0 one, or
    # crash. The table of rules covers that case.
    if how is lax.div:
        operands[1] = lax.bitwise_or(operands[1], x.dtype.type(1))
    return [s.exact(how(*operands))]


def unary(s):
    x = s.pick()
    if s.chance(0.4):
        return [convert(x, s.dtype())]
    return [s.rng.choice(_UNARY[x.dtype.kind])(x)]


def compare(s):
    x = s.pick()
    how = s.rng.choice([lax.lt, lax.le, lax.gt, lax.ge, lax.eq, lax.ne])
    return [how(x, _operand(s, x))]


def select(s, x=None):
    x = s.pick(keys=True) if x is None else x
    return [lax.select(s.get(x.shape if s.chance(0.5) else (), BOOL), x, s.like(x))]


def iota(s):
    shape = s.shape() or (s.sizes[0],)
    return [lax.broadcasted_iota(INT, shape, s.rng.randrange(len(shape)))]


def transpose(s):
    x = s.array(lambda x: x.ndim > 1, keys=True)
    return [lax.transpose(x, s.rng.sample(range(x.ndim), x.ndim))]


def reshape(s):
    x = s.array(keys=True)
    rows = s.rng.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
    return [lax.reshape(x, s.rng.choice([(x.size,), (rows, -(-x.size // rows))]))]


def reverse(s, x=None):
    x = s.array() if x is None else x
    return [lax.rev(x, s.axes(x))]


def broadcast(s):
    x = s.pick(keys=True)
    axis = s.rng.randint(0, x.ndim)
    shape = (*x.shape[:axis], s.rng.choice(s.sizes), *x.shape[axis:])
    return [lax.broadcast_in_dim(x, shape, [a + (a >= axis) for a in range(x.ndim)])]


def cut(s):
    x = s.array(keys=True)
    starts = [s.rng.choice([0, 0, 1, n // 2]) for n in x.shape]
    stops = [s.rng.choice([n, n, s.rng.randint(a, n)]) for a, n in zip(starts, x.shape)]
    return [lax.slice(x, starts, stops, s.rng.choices([1, 1, 1, 2, 3], k=x.ndim))]


def roll(s, x=None):
    x = s.array() if x is None else x
    axis = s.rng.randrange(x.ndim)
    first = s.rng.randint(0, x.shape[axis])
    if s.chance(0.5):
        pieces = lax.split(x, [first, x.shape[axis] - first], axis)
    else:
        ends = [(0, first), (first, None)]
        pieces = [lax.slice_in_dim(x, *pair, axis=axis) for pair in ends]
    return [lax.concatenate(pieces[::-1], axis)]


def concatenate(s):
    x = s.array(keys=True)
    axis, shape = s.rng.randrange(x.ndim), list(x.shape)
    shape[axis] = s.rng.choice([1, shape[axis], *s.sizes])
    return [lax.concatenate([x, s.get(shape, x.dtype)], axis)]


def pad(s):
    x = s.pick(lambda x: x.ndim)
    x = s.array() if x is None else x
    config = [
        (*(s.rng.randint(-(n // 2), 3) for _ in "lh"), s.rng.choice([0, 0, 0, 1, 2]))
        for n in x.shape
    ]
    return [lax.pad(x, s.get((), x.dtype), config)]


def _window(s, x):
    return [s.rng.choice([1, 1, n, n, s.rng.randint(1, n)]) for n in x.shape]


def _starts(s, x, sizes):
    return [np.int32(0) if n == k else s.index(n) for n, k in zip(x.shape, sizes)]


def dynamic_slice(s):
    x = s.array(keys=True)
    sizes, wraps = _window(s, x), s.chance(0.2)
    starts = _starts(s, x, sizes)
    return [lax.dynamic_slice(x, starts, sizes, allow_negative_indices=wraps)]


def dynamic_update(s, x=None):
    x = s.array(keys=True) if x is None else x
    sizes = _window(s, x)
    update, starts = s.get(sizes, x.dtype), _starts(s, x, sizes)
    return [lax.dynamic_update_slice(x, update, starts, allow_negative_indices=False)]


def _windows(s, x):
    """Random windows of `x`: their starts and sizes, and the axes describing them."""
    sizes, indexed = _window(s, x), list(s.axes(x))
    s.rng.shuffle(indexed)
    count = s.rng.choice([(), (1,), (3,), (5,), (14,), (2, 3)])
    paired = [a for a in range(x.ndim) if a not in indexed and s.chance(0.4)][:1]
    for axis in paired:
        sizes[axis], count = 1, (x.shape[axis], *count[:1])
    dropped = [a for a, n in enumerate(sizes) if n == 1 and a not in paired]
    dropped = dropped if s.chance(0.8) else []
    window = [n for a, n in enumerate(sizes) if a not in dropped + paired]
    places = sorted(s.rng.sample(range(len(window) + len(count)), len(window)))
    sources = iter(count), iter(window)
    shape = [next(sources[a in places]) for a in range(len(window) + len(count))]
    dtype = s.rng.choice(
        [INT, *(d for d in s.dtypes if d.kind != "f" and d.itemsize > 1)]
    )
    starts = s.index(x.shape[indexed[0]], (*count, len(indexed)), dtype)
    numbers = map(tuple, (places, dropped, indexed, paired, [0] * len(paired)))
    return starts, sizes, shape, list(numbers)


def gather(s):
    x = s.array()
    starts, sizes, _, numbers = _windows(s, x)
    numbers, fill = lax.GatherDimensionNumbers(*numbers), s.numbers((), x.dtype).item()
    mode = s.rng.choice(_MODES)
    return [lax.gather(x, starts, numbers, sizes, mode=mode, fill_value=fill)]


def scatter(s, x=None):
    x = s.array() if x is None else x
    starts, _, shape, numbers = _windows(s, x)
    kinds = [lax.scatter_min, lax.scatter_max]
    kinds += [lax.scatter_add, lax.scatter_add, lax.scatter_sub] * _numeric(x)
    kinds += [lax.scatter_mul] * (x.dtype.kind in "iu")
    # Where windows overlap, which of them a plain scatter keeps is not defined.
    if starts.size == starts.shape[-1] or (starts.ndim == 2 and numbers[-1]):
        kinds += [lax.scatter] * 4
    numbers, updates = lax.ScatterDimensionNumbers(*numbers), s.get(shape, x.dtype)
    mode = s.rng.choice(_MODES)
    return [s.exact(s.rng.choice(kinds)(x, starts, updates, numbers, mode=mode))]


def update_if(s, x=None):
    x = s.array() if x is None else x
    cases = [x, *s.rng.choice([dynamic_update, scatter])(s, x)]
    s.rng.shuffle(cases)
    return [lax.select(s.get((), BOOL), *cases)]


def reduce(s):
    x = s.pick(lambda x: x.ndim and (x.size or x.dtype.kind != "f"))
    x = s.array() if x is None else x
    kinds = _REDUCTIONS.get(x.dtype.kind, [*_SUMS, lax.reduce_prod, lax.reduce_xor])
    return [s.exact(s.rng.choice(kinds)(x, s.axes(x)))]


def extreme_position(s):
    x = s.array()
    return [s.rng.choice([lax.argmax, lax.argmin])(x, s.rng.randrange(x.ndim), INT)]


def cumulative(s):
    x = s.array(_numeric)
    how = s.rng.choice([lax.cumsum, lax.cumsum, lax.cummax, lax.cummin])
    return [s.exact(how(x, s.rng.randrange(x.ndim), reverse=s.chance(0.3)))]


def dot(s):
    x = s.array(_numeric)
    order = s.rng.sample(range(x.ndim), x.ndim)
    summed = s.rng.choice([0, 1, 1, 1, 2])
    inner, batch = order[:summed], order[summed:][: s.chance(0.3)]
    free = [s.rng.choice([2, 5, *s.sizes])] * (s.chance(0.6) and x.size < 300)
    y = s.get([x.shape[a] for a in batch + inner] + free, x.dtype)
    theirs = list(range(y.ndim))
    numbers = (inner, theirs[len(batch) :][: len(inner)]), (batch, theirs[: len(batch)])
    return [s.exact(lax.dot_general(x, y, numbers))]


def draw(s):
    key = s.pick(lambda x: is_key(x) and not x.ndim, keys=True)
    if key is None:
        return [jax.random.key(s.get((), INT))]
    if s.chance(0.5):
        return [jax.random.bits(key, s.shape(), s.rng.choice([np.uint8, np.uint32]))]
    if s.chance(0.5):
        return [jax.random.fold_in(key, s.get((), np.dtype(np.uint32)))]
    return [jax.random.split(key, s.rng.choice(s.sizes))]


def check(s):
    """An `error_if` that never fires, as no square leaves 2 when divided by 4."""
    i = s.get((), INT)
    failing = lax.eq(lax.bitwise_and(lax.mul(i, i), np.int32(3)), np.int32(2))
    return [eqx.error_if(s.array(), failing, "no such square")]


# Each step, and how often it is taken.
STEPS = {
    binary: 10,
    unary: 2,
    compare: 2,
    select: 3,
    iota: 1,
    transpose: 2,
    reshape: 2,
    reverse: 1,
    broadcast: 2,
    cut: 2,
    roll: 1,
    concatenate: 1.5,
    pad: 1.5,
    dynamic_slice: 4,
    dynamic_update: 5,
    gather: 3,
    scatter: 3,
    update_if: 1.5,
    reduce: 4,
    extreme_position: 0.7,
    cumulative: 0.7,
    dot: 2.5,
    draw: 0.4,
    check: 1,
}
# The steps that can give the next value of a carried array.
UPDATES = [
    binary,
    binary,
    select,
    reverse,
    roll,
    scatter,
    update_if,
    *[dynamic_update] * 3,
]
