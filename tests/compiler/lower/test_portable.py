"""Bits on which processors differ. `make arm` runs these on Arm too."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal
from support.lanes import Case, on_lanes, under_vmap
from support.rule_cases import grid

import shardwise as sw
from shardwise._compiler.analysis.arrangement import Vectors
from shardwise._compiler.cpu.target import Cpu, host

LAYOUTS = [{"width": 1}, {"width": 8}]
# NaNs of both signs, with payloads and signalling, then 1 and infinity.
WORDS = np.uint32(
    [0x7FC00000, 0xFFC00000, 0xFFFFFFFF, 0x7F800001, 0x3F800000, 255 << 23]
)


class ShortVectors(Cpu):
    """This CPU, but given the program that is made for NEON."""

    vectors = Vectors(16, False)


def words(x):
    return x.view(f"u{x.real.dtype.itemsize}")


def settled(x):
    parts = np.ascontiguousarray(x).view(x.real.dtype)
    return words(np.where(np.isnan(parts), parts.dtype.type(np.nan), parts))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_nan_from_arithmetic_is_numpys(dtype):
    def member(a, b):
        row = a * jnp.arange(20, dtype=dtype) - b
        grow = lambda x: x * a - b
        return (
            *(a + b, -(a * b), a * b + a, a / b, jnp.maximum(a, b), jnp.sqrt(-a)),
            *(jnp.log(-a), a.astype(np.float32) - 1, lax.complex(a, b) * 2j),
            *(row[::-1], row @ row, jnp.cumsum(row), jnp.zeros(3).at[1].add(a - b)),
            *lax.scan(lambda x, _: (grow(x), grow(x)), a, length=3),
            lax.while_loop(
                lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] - b), (0, 1.0)
            )[1],
            lax.cond(a > 0, lambda: a - b, lambda: a * b),
        )

    with np.errstate(invalid="ignore"):
        values = WORDS.view(np.float32).astype(dtype)
    with jax.enable_x64(dtype is np.float64):
        case = Case(member, tuple(grid(values, values)), layouts=LAYOUTS)
        (layouts,), (expected,) = on_lanes(case), under_vmap(case)
    for found in layouts:
        for k, (x, y) in enumerate(zip(found, expected)):
            assert_array_equal(words(x), settled(x), f"result {k}")
            assert_array_equal(np.isnan(x), np.isnan(y), f"result {k}")


def test_a_nan_from_arithmetic_is_positive_to_whatever_reads_its_bits():
    def member(x):
        nan = x - x
        largest = lax.top_k(jnp.stack([1.0, nan, 2.0]), 1)[1][0]
        bits = lax.bitcast_convert_type(nan, np.uint32)
        return jnp.signbit(nan), jnp.copysign(1.0, nan), bits, largest

    case = Case(member, (np.full(3, np.inf, np.float32),), layouts=LAYOUTS)
    for found in on_lanes(case)[0]:
        assert [x[0] for x in found] == [False, 1, 0x7FC00000, 1]


def test_integers_that_travel_among_floats_keep_their_bits():
    def member(x, n, steps, table):
        packed = lax.bitcast_convert_type(n, np.float32)
        bump = lambda _, y: y.at[0].set(y[0] + 1)
        return (
            *(x[::-1], jnp.where(steps > 1, x, 2 * steps), x.at[0].add(1), bump(0, x)),
            jnp.stack([packed, x[0] + 1]),
            *(jnp.where(steps > 1, c, 2 * steps) for c in WORDS.view(np.float32)),
            lax.fori_loop(0, steps, bump, x),
            lax.fori_loop(0, 3, bump, x),
            lax.fori_loop(0, steps, bump, jnp.stack([0.0, packed])),
            lax.fori_loop(
                0, steps, lambda i, y: jnp.where(i, table[steps], y + 1), x[0]
            ),
            lax.fori_loop(0, steps, lambda _, y: jnp.float32(steps) + 1, x[1]),
        )

    x = np.zeros((len(WORDS), 20), np.uint32)
    x[:, 1:] = WORDS[:, None]
    steps = np.arange(len(x), dtype=np.int32)[::-1] % 4
    args = x.view(np.float32), WORDS, steps, np.resize(WORDS, 50).view(np.float32)
    case = Case(member, args, (True, True, True, False), layouts=LAYOUTS)
    (layouts,), (expected,) = on_lanes(case), under_vmap(case)
    for found in layouts:
        for k, (x, y) in enumerate(zip(found, expected)):
            assert_array_equal(words(x), words(y), f"result {k}")


def test_a_callbacks_result_keeps_its_bits_beside_computed_numbers():
    def member(x):
        data = WORDS.view(np.float32)
        read = jax.pure_callback(lambda _: data, data, x, vmap_method="sequential")
        return jnp.append(read, x - x)

    found = sw.ensemble(member, backend="lanes")(np.full(2, np.inf, np.float32))
    assert_array_equal(words(np.asarray(found)), [[*WORDS, 0x7FC00000]] * 2)


def test_a_state_that_starts_as_an_argument_is_settled_too():
    def member(x, steps):
        step = lambda i, y: jnp.where(i % 2, y, y - y)
        return lax.fori_loop(0, steps, step, x), x.at[0].add(-np.inf)[:1]

    x = np.full((3, 2), np.inf, np.float32)
    for found in on_lanes(Case(member, (x, np.int32([1, 2, 3])), layouts=LAYOUTS))[0]:
        assert all((words(y) == 0x7FC00000).all() for y in found)


def rounded_then_flushed(exact, dtype):
    """For numbers near the least normal one, with no bound on the exponent."""
    tiny = Fraction(float(np.finfo(dtype).tiny))
    step = Fraction(1, 2 ** (np.finfo(dtype).nmant + (abs(exact) < tiny)))
    ratio = round(exact / tiny / step) * step
    return dtype(ratio * tiny if abs(ratio) >= 1 else np.copysign(0, float(ratio)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_product_is_rounded_before_it_is_flushed(dtype):
    info, steps = np.finfo(dtype), np.arange(1, 12, dtype=dtype)
    a, b = grid((1 + steps * info.eps) * info.tiny, 1 - steps * info.eps)
    a[::2] *= -1
    wide = np.finfo(np.float32).tiny * (1 - np.arange(len(a)) * 2.0**-28)

    def member(a, b, wide):
        chain = lax.fori_loop(0, 2, lambda i, x: x * jnp.where(i, 2.0**60, b), a)
        huge = (wide - wide).astype(dtype) + info.max
        return a * b, chain, a * b != 0, wide.astype(np.float32), huge * (b - b)

    short = ShortVectors(host().triple, host().cpu, host().features)
    layouts = [*LAYOUTS, {"width": 4, "target": short}]
    with jax.enable_x64():
        (results,) = on_lanes(Case(member, (a, b, wide), layouts=layouts))
    exact = [Fraction(float(x)) * Fraction(float(y)) for x, y in zip(a, b)]
    products = np.array([rounded_then_flushed(x, dtype) for x in exact])
    narrowed = np.array([rounded_then_flushed(Fraction(x), np.float32) for x in wide])
    assert any(abs(x) < info.tiny and y for x, y in zip(exact, products))
    for product, chain, nonzero, narrow, zero in results:
        assert_array_equal(words(product), words(products))
        assert_array_equal(chain, products * dtype(2.0**60))
        assert_array_equal(nonzero, products != 0)
        assert_array_equal(narrow, narrowed)
        assert_array_equal(zero, 0)
