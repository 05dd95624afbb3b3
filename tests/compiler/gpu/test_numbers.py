"""The PTX itself, run by the ISA's rules, gives the CPU's bits at every edge."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import rule_cases
from support.grid.cases import ON_GPU, assert_gpu_has_the_cpus_bits, assert_same_bytes
from support.grid.instructions import UnreviewedInstruction, definition
from support.lanes import Case, on_lanes
from support.rule_cases import grid, special

FLOATS = [np.dtype(np.float32), np.dtype(np.float64)]


@pytest.fixture(autouse=True)
def _wide_types():
    with jax.enable_x64(True):
        yield


def _word(dtype):
    return np.dtype(f"u{dtype.itemsize}")


def _edges(dtype):
    values = special(dtype)
    marked = (values[-1:].view(_word(dtype)) + 5).view(dtype)
    return np.concatenate([values, marked, -marked])


def _assert_gives(member, args, expected):
    for found in on_lanes(Case(member, args, layouts=ON_GPU))[0]:
        assert_same_bytes(found, expected)


@pytest.mark.parametrize("rule", ["arithmetic", "conversions"])
def test_scalar_rules_have_the_cpus_bits(rule):
    dtypes = "bool", "int8", "uint32", "int64", "float32", "float64"
    cases = (rule_cases.build(f"{rule}-{dtype}", []) for dtype in dtypes)
    assert_gpu_has_the_cpus_bits(*cases)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_change_of_sign_keeps_subnormals_and_nans(dtype):
    x, word = _edges(dtype), _word(dtype)
    sign = word.type(1 << 8 * dtype.itemsize - 1)

    def member(x):
        # LLVM would see `abs` and `neg` in these too.
        bits = lax.bitcast_convert_type(x, word)
        by_hand = (bits << 1 >> 1, bits + sign, bits | sign)
        signs = abs(x), -x, -abs(x), jnp.copysign(x, 1), jnp.copysign(x, -1)
        return *signs, *(lax.bitcast_convert_type(b, dtype) for b in by_hand)

    bits = x.view(word)
    cleared, flipped, raised = (
        b.view(dtype) for b in (bits & ~sign, bits ^ sign, bits | sign)
    )
    expected = cleared, flipped, raised, cleared, raised, cleared, flipped, raised
    _assert_gives(member, (x,), expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_subnormals_are_flushed_where_the_cpu_flushes_them(dtype):
    tiny = np.finfo(dtype).tiny
    numbers = 0, -0.0, 1, -1, 2, 0.5, 1e30, tiny, tiny / 4, np.inf, -np.inf
    numbers = list(map(dtype.type, numbers))
    operations = lax.add, lax.sub, lax.mul, lax.div, lax.max, lax.min, lax.lt, lax.eq

    def with_constants(x):
        pairs = [(x, x), *((x, c) for c in numbers), *((c, x) for c in numbers)]
        return [operation(*pair) for operation in operations for pair in pairs]

    def functions(x, y):
        of_one = lax.log, lax.exp, lax.sin, lax.tanh, lax.cbrt, lax.rsqrt, lax.log1p
        of_two = lax.pow, lax.atan2, lax.nextafter, jnp.hypot, lambda x, y: x * y - x
        return [f(x) for f in of_one] + [f(x, y) for f in of_two]

    edge = np.log(tiny)  # Here `exp` underflows.
    x = np.concatenate([_edges(dtype), np.array([edge, edge - 1, 1.5 * tiny], dtype)])
    assert_gpu_has_the_cpus_bits(
        Case(with_constants, (x,)), Case(functions, tuple(grid(x, x)))
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_results_at_the_edge_of_underflow_are_rounded_and_then_flushed(dtype):
    info, steps = np.finfo(dtype), np.arange(6, dtype=dtype)
    tiny = Fraction(float(info.tiny))

    def rounded_then_flushed(exact):
        step = Fraction(1, 2 ** (info.nmant + (exact < tiny)))
        ratio = round(exact / tiny / step) * step
        return float(ratio * tiny) if ratio >= 1 else 0

    x, y = grid((1 + steps * info.eps) * info.tiny, 1 - steps * info.epsneg)
    z, over = 2 * info.tiny * y, 1 + (1 - y) * 2
    exact = [
        (a * b, a / c, d / 2)
        for a, b, c, d in (map(Fraction, map(float, r)) for r in zip(x, y, over, z))
    ]
    expected = np.array([list(map(rounded_then_flushed, row)) for row in exact], dtype)
    member = lambda x, y, over, z: (x * y, x / over, z / 2)
    _assert_gives(member, (x, y, over, z), expected.T)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_remainder_is_exact_for_any_quotient(dtype):
    word = _word(dtype)
    drawn = np.random.default_rng(0).integers(
        np.iinfo(word).max, size=(2, 600), dtype=word
    )
    pairs = drawn.view(dtype)
    x, y = pairs[:, (np.isfinite(pairs) & (abs(pairs) > np.finfo(dtype).tiny)).all(0)]
    _assert_gives(lax.rem, (x, y), [np.fmod(x, y)])


@pytest.mark.parametrize(
    "opcode",
    [
        *("add.f64", "mul.ftz.f32", "add.rn.f32", "fma.rz.f64", "setp.lt.f32"),
        *("div.full.ftz.f32", "sqrt.approx.ftz.f32", "ex2.approx.f32", "min.f32"),
        *("cvt.f64.f32", "cvt.rmi.f32.f32", "mad.rn.f64", "rem.s32"),
    ],
)
def test_an_inexact_or_unflushed_instruction_is_refused(opcode):
    with pytest.raises(UnreviewedInstruction):
        definition(opcode)
