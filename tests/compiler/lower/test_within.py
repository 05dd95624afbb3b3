"""Work that is vectorised within one member, at sizes around each change of plan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.lanes import (
    Case,
    assert_matches_vmap,
    assert_same_bits,
    avx2,
    on_lanes,
    program_of,
)

from shardwise._compiler.ir import Opcode, walk

LAYOUTS = [{"width": 1, "target": avx2()}, {"width": 1}, {"width": 8, "target": avx2()}]
TWO = LAYOUTS[::2]


def normals(*shape):
    return np.random.default_rng(sum(shape)).normal(size=(3, *shape)).astype("f4")


def agreed(case):
    """The results, which every layout must give bit for bit."""
    first, *others = on_lanes(case)[0]
    for other in others:
        assert_same_bits(other, first)
    return first


def energy(x):
    return jnp.sum(lax.rsqrt(1 + jnp.sum((x[:, None] - x) ** 2, -1)))


@pytest.mark.parametrize("n", [15, 17, 43, 131])
def test_forces_between_all_pairs_match_their_closed_form(n):
    x = normals(n, 3)
    total, forces = agreed(Case(jax.value_and_grad(energy), (x,), layouts=TWO))
    apart = x[:, :, None].astype(float) - x[:, None]
    near = (1 + (apart**2).sum(-1, keepdims=True)) ** -0.5
    np.testing.assert_allclose(total, near.sum((1, 2, 3)), rtol=1e-5)
    np.testing.assert_allclose(forces, -2 * (near**3 * apart).sum(2), atol=1e-4)


def test_forces_between_all_pairs_store_no_pair():
    program = program_of(Case(jax.grad(energy), (normals(50, 3),)))
    assert max(x.size or 0 for op in walk(program.body) for x in op.args) < 50 * 50


@pytest.mark.parametrize("n", [31, 33, 46, 127])
def test_sums_of_rows_and_of_columns_match_numpy(n):
    x = normals(14, n)
    member = lambda x: (x.sum(1), jnp.sum(x[0] ** 2), (x.T * 2).sum(0), x[:, :7].sum(0))
    y = x.astype(float)
    sums = y.sum(2), (y[:, 0] ** 2).sum(1), 2 * y.sum(2), y[:, :, :7].sum(1)
    for found, expected in zip(agreed(Case(member, (x,), layouts=TWO)), sums):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("n", [17, 45])
def test_extremes_keep_nans_signed_zeros_and_the_first_of_equals(n):
    pools = [[-0.0, -1], [0.0, -0.0], [0.0, 1], [-np.inf], [np.inf, -np.inf, 2]]
    pools += [[1.0] * 9 + [np.nan, -np.nan]] * 2
    rng = np.random.default_rng(n)
    x = np.float32([[rng.choice(pool, n) for pool in pools * 2] for _ in range(3)])
    member = lambda x, y: (
        x.max(1),
        x.min(1),
        y.max(0),
        y.min(0),
        x.argmax(1),
        x.argmin(1),
    )
    # Unlike NumPy and XLA, kernels always put -0.0 below 0.0.
    most = np.copysign(x.max(2), np.where(np.signbit(x).all(2), -1, 1), dtype="f4")
    least = np.copysign(x.min(2), np.where(np.signbit(x).any(2), -1, 1), dtype="f4")
    places = x.argmax(2).astype("i4"), x.argmin(2).astype("i4")
    found = agreed(Case(member, (x, x.transpose(0, 2, 1)), layouts=LAYOUTS))
    assert_same_bits(found, [most, least, most, least, *places])


@pytest.mark.parametrize("mode", ["clip", "fill"])
@pytest.mark.parametrize("shape", [(7,), (29,), (70,), (20, 3), (9, 6)], ids=str)
def test_steady_indices_out_of_range_match_vmap(shape, mode):
    n, rng = shape[0], np.random.default_rng(1)
    sources, targets = rng.integers(-2 * n, 2 * n, (2, 83), np.int32)

    def member(x, sources, targets):
        def step(_, x):
            read = x.at[sources].get(mode=mode, fill_value=5)
            return x.at[targets].add(read, mode=mode).at[sources].set(3, mode=mode)

        return lax.fori_loop(0, 2, step, x)

    args = rng.integers(0, 99, (3, *shape), np.int32), sources, targets
    assert_matches_vmap(Case(member, args, (True, False, False), layouts=TWO))


def test_steady_indices_are_clamped_ahead_of_the_members():
    def member(x, index):
        return lax.fori_loop(0, 9, lambda _, x: x.at[index].add(x[index]), x)

    case = Case(member, (normals(40), np.arange(90, dtype="i4") % 40), (True, False))
    clamps = Opcode.MIN, Opcode.MAX, Opcode.SELECT
    found = [op for op in walk(program_of(case).member) if op.code in clamps]
    # One makes the result's NaNs canonical.
    assert [(op.code, op.results[0].dtype) for op in found] == [(Opcode.SELECT, "f4")]


@pytest.mark.parametrize("n", [17, 22, 45])
def test_the_last_vector_of_an_update_in_place_adds_each_element_once(n):
    def step(_, x):
        x = x.at[::2].add(1)
        return x + jnp.pad(x[1:, 2:], ((1, 0), (1, 1)), constant_values=7)[::-1, ::-1]

    member = lambda x: lax.fori_loop(0, 3, step, x)
    x = np.random.default_rng(n).integers(0, 99, (3, 5, n), np.int32)
    assert_matches_vmap(Case(member, (x,), layouts=TWO))


def test_a_long_running_sum_matches_numpy():
    x = normals(1100)
    member = lambda x: (jnp.cumsum(x), lax.cumsum(x, reverse=True))
    forwards, backwards = agreed(Case(member, (x,), layouts=TWO))
    y = x.astype(float)
    np.testing.assert_allclose(forwards, y.cumsum(1), atol=1e-4)
    np.testing.assert_allclose(backwards, y[:, ::-1].cumsum(1)[:, ::-1], atol=1e-4)


@pytest.mark.parametrize(("size", "crowded"), [(8, 0), (37, 0), (37, 200), (90, 140)])
def test_a_scatter_in_a_long_loop_keeps_the_order_of_its_terms(size, crowded):
    rng = np.random.default_rng(size)
    count = 3 * size + 200
    sources, targets = rng.integers(0, size + 2, (2, count), np.int32)
    targets[:crowded], weights = 3, rng.normal(size=count).astype("f4") / 16

    def step(x, library=jnp):
        terms = x[library.minimum(sources, size - 1)] * weights
        if library is jnp:
            return (x / 2).at[targets].add(terms)
        total = np.append(x / 2, np.zeros(2, "f4"))
        np.add.at(total, targets, terms)
        return total[:size]

    x = normals(size)
    member = lambda x: lax.fori_loop(0, 16, lambda _, x: step(x), x)
    (found,) = agreed(Case(member, (x,), layouts=LAYOUTS))
    for _ in range(16):
        x = np.stack([step(row, np) for row in x])
    np.testing.assert_array_equal(found, x)


def test_equal_keys_draw_equal_rows():
    def member(key):
        draw = lambda key: jax.random.bits(key, (4,))
        return jax.vmap(draw)(jnp.broadcast_to(key, (16,)))

    keys = jax.random.split(jax.random.key(0), 3)
    assert_matches_vmap(Case(member, (keys,), layouts=TWO))
