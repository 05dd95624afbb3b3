"""Scopes whose inputs and constants are edge values, and the steps that suit each."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from support.rule_cases import special

from . import steps
from .scope import BOOL, INT, Scope


def _edge_values(dtype):
    if dtype.kind != "f":
        return special(dtype)
    tiny, unsigned = np.finfo(dtype).tiny, f"u{dtype.itemsize}"
    values = np.array([0, 0, 1, 1, 3, tiny, tiny / 4, tiny / 64, np.inf, np.nan], dtype)
    marked_nan = (values[-1:].view(unsigned) + 5).view(dtype)
    return np.concatenate([values, -values, marked_nan])


class _Edges(Scope):
    def numbers(self, shape, dtype):
        rng = np.random.default_rng(self.rng.getrandbits(32))
        values = _edge_values(dtype)
        # Among many kinds of value, a NaN would swallow all the others.
        return rng.choice(rng.choice(values, self.rng.choice([2, 3, 5, 20])), shape)

    def exact(self, x):
        return x


def sort(s, x=None):
    x = s.array() if x is None else x
    operands = [x, *[s.like(x)] * s.chance(0.3)]
    keys = s.rng.randint(1, len(operands))
    return list(lax.sort(operands, s.rng.randrange(x.ndim), num_keys=keys))


def top_k(s):
    x = s.array(lambda x: x.dtype != BOOL)
    return list(lax.top_k(x, s.rng.randint(1, min(x.shape[-1], 10))))


def choose(s, x=None):
    """A select by a comparison of its own cases, which looks like a maximum.

    XLA may make it one, and flush a subnormal, so it is no reference for this step.
    """
    x = s.pick() if x is None else x
    y = s.like(x)
    return [lax.select(s.rng.choice([lax.lt, lax.ge])(x, y), y, x)]


def overwrite(s, x=None):
    x = s.array() if x is None else x
    return [x.at[s.index(len(x))].set(s.get(x.shape[1:], x.dtype))]


_REARRANGEMENTS = dict.fromkeys(
    [
        *(steps.transpose, steps.reshape, steps.reverse, steps.broadcast, steps.cut),
        *(steps.roll, steps.concatenate, steps.pad, steps.dynamic_slice, steps.select),
        steps.dynamic_update,
    ],
    1,
)


class Moves(_Edges):
    """Data is only moved, so every bit must survive."""

    STEPS = _REARRANGEMENTS | {
        sort: 5,
        top_k: 2,
        overwrite: 1,
        steps.gather: 1,
    }
    UPDATES = (sort, overwrite, steps.dynamic_update, steps.reverse)
    mix = staticmethod(steps.select)


def constant(s):
    """An array of which the compiler can work out some elements, in some modes."""
    shape, dtype = s.shape() or (13,), s.dtypes[0]
    index = lax.broadcasted_iota(INT, shape, s.rng.randrange(len(shape)))
    one, other = (lax.full(shape, s.numbers((), dtype)) for _ in range(2))
    other = s.get(shape, dtype) if s.chance(0.3) else other
    return [lax.select(index < s.rng.randint(1, 3), one, other)]


def arithmetic(s, x=None):
    x = s.pick(lambda x: x.dtype.kind == "f") if x is None else x
    if x is None or x.dtype.kind != "f":
        return steps.binary(s, x)
    if s.chance(0.2):
        return [s.rng.choice([lax.sqrt, lax.floor, lax.sign, lax.exp, lax.square])(x)]
    operands = [x, s.numbers((), x.dtype) if s.chance(0.3) else s.like(x)]
    s.rng.shuffle(operands)
    how = [lax.add, lax.add, lax.sub, lax.mul, lax.mul, lax.div, lax.max, lax.min]
    return [s.rng.choice(how)(*operands)]


def excerpt(s):
    """Arithmetic on a few elements of a constant, which is also reduced as a whole."""
    (table,) = constant(s)
    if not table.size:
        return []
    few = lax.slice(table, (0,) * table.ndim, [min(n, 2) for n in table.shape])
    whole = s.rng.choice([jnp.sum, jnp.max, jnp.cumsum])(table, -1)
    return [*arithmetic(s, few), whole]


class Constants(_Edges):
    """Arithmetic on edge values, of which many are known to the compiler."""

    STEPS = _REARRANGEMENTS | {arithmetic: 12, constant: 4, excerpt: 6, choose: 2}
    STEPS |= {steps.reduce: 4, steps.cumulative: 1, steps.dot: 1, steps.scatter: 1}
    UPDATES = (arithmetic, steps.dynamic_update, steps.scatter)
    mix = staticmethod(arithmetic)


def counter(s):
    """A loop whose counter starts near an end of its type, unevenly across lanes."""
    dtype = s.rng.choice([INT, *(d for d in s.dtypes if d.kind in "iu")])
    info, number = np.iinfo(dtype), dtype.type
    first = number(s.rng.choice([info.max - s.rng.randint(0, 5), info.min, 0]))
    spread = lax.min(s.get((), INT) & 3, np.int32(s.rng.randint(0, 3)))
    start, stride = first + spread.astype(dtype), s.rng.choice([1, 1, 1, 1, 2, -1])
    table, trips = s.get((s.rng.choice([5, 13]),), INT), s.get((), INT) & 7

    def step(state):
        i, left, total = state
        row = lax.dynamic_index_in_dim(table, i - first, keepdims=False)
        following = i + number(stride) if stride > 0 else i - number(1)
        return following, left - 1, total * 3 + row + (i < first)

    state = start, trips, np.int32(0)
    if s.chance(0.3):
        return list(lax.scan(lambda x, _: (step(x), None), state, length=7)[0])
    return list(lax.while_loop(lambda state: state[1] > 0, step, state))


class Counters(_Edges):
    """Integers at the ends of their types, where they wrap round."""

    STEPS = steps.STEPS | {counter: 30}
    UPDATES = steps.UPDATES
    mix = staticmethod(steps.binary)


# On the axes these are exact, so that rounding never chooses the side of a cut.
_EXACT = [
    *(lax.neg, lax.conj, lambda z: z * z, lambda z: z**2, lambda z: z**2.0),
    *(lambda z: 1j * z, lambda z: z / 2, lambda z: z / -2j, lambda z: z * -1),
    *(lambda z: 1 - z, lambda z: z + 0j, lambda z: z.real.astype(z.dtype)),
]
_FUNCTIONS = [
    *(lax.sqrt, lax.rsqrt, lax.log, lax.log1p, lax.exp, lax.expm1, lax.sign),
    *(lax.sin, lax.cos, lax.tan, lax.asin, lax.acos, lax.atan),
    *(lax.sinh, lax.cosh, lax.tanh, lax.asinh, lax.acosh, lax.atanh),
]


def complex_member(rng, dtype):
    """A member that takes functions on their cuts, and its argument."""
    sizes = (0.0, -0.0, 0.25, -0.25, 1.5, -1.5)
    points = [complex(a, b) for a in sizes for b in sizes if (a == 0) != (b == 0)]
    chains = [
        [*rng.choices(_EXACT, k=rng.randint(0, 2)), rng.choice(_FUNCTIONS)]
        for _ in range(4)
    ]

    def member(z):
        results = []
        for chain in chains:
            w = z
            for step in chain:
                # XLA would merge the steps' constants, and change the signs of zeros.
                w = lax.optimization_barrier(step(w))
            results.append(w)
        return results

    return member, np.array(points, dtype)
