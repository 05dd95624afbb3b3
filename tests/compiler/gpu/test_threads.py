"""Where a GPU's threads keep their arrays, and how they get their members."""

import re
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal
from support.grid import EMULATED, SIMULATED
from support.grid.arena import OWNED, Arena
from support.grid.cases import ON_GPU, assert_same_bytes, code_of
from support.grid.emulation import emulated
from support.lanes import Case, on_lanes, under_vmap

from shardwise import _compiler
from shardwise._compiler import gpu
from shardwise._compiler.gpu import placement

ROWS = np.random.default_rng(0).integers(-99, 99, (150, 40)).astype(np.int32)
COUNTS = np.arange(150, dtype=np.int32) * 7 % 23


def _stir(x, trips=5):
    return lax.fori_loop(0, trips, lambda i, x: x[::-1] * 3 + jnp.roll(x, i), x)


def _assert_matches_vmap(case):
    case.layouts = case.layouts if case.layouts != [{}] else ON_GPU
    (layouts,), (expected,) = on_lanes(case), under_vmap(case)
    for found in layouts:
        assert_same_bytes(found, expected)


def _launch(code, arrays, grid, shifts=0, first_block=0):
    """Runs a kernel of one argument and one result, and returns its memory."""
    x, queue, out = arrays
    scratch = np.empty(32 * code.scratch, np.uint8)
    spans = [(a.ctypes.data, a.nbytes) for a in (x, queue, out, queue, scratch)]
    arena = Arena(spans[:2], spans[2:], {1: 1})
    arena.pointers -= np.array(shifts, np.uint64)
    emulated(code.members).run(grid, arena, first_block)
    arena.deliver()
    return arena


def test_any_grid_gives_the_same_results_with_arrays_of_several_types():
    def member(x, n):
        # Each array dies before the next is made, so they could share their memory.
        small = _stir(x.astype(np.int8), n).sum(dtype=np.int16)
        middle = _stir(x.astype(np.int16) + small).sum(dtype=np.int32)
        return _stir(x + middle, n), x > n

    grids = gpu.Grid(1, 1), gpu.Grid(2, 33), gpu.Grid(1, 128)
    layouts = [{"gpu": replace(SIMULATED, shape=grid)} for grid in grids]
    _assert_matches_vmap(Case(member, (ROWS, COUNTS), layouts=[*layouts, *ON_GPU]))


def test_a_warps_copies_of_an_element_lie_side_by_side():
    code = code_of(Case(_stir, (ROWS,)))
    arrays = ROWS, np.uint32([32, 0]), np.empty_like(ROWS)
    arena = _launch(code, arrays, gpu.Grid(1, 32))
    owners = arena.users[arena.spans[-1]].reshape(-1, 32 * 4)
    used = owners[(owners >= OWNED).any(axis=1)]
    assert len(used) >= 40
    assert (used == OWNED + np.arange(32).repeat(4)).all()


def test_offsets_have_64_bits():
    code, last = code_of(Case(_stir, (ROWS,))), 2**31 - 1
    first, block, out = last - 9, 2**30, np.empty_like(ROWS[:9])
    # The pointers lead to where the whole arrays would begin.
    rows = first * ROWS[0].nbytes
    shifts = rows, 0, rows, 0, block * 8 * code.scratch
    _launch(
        code, (ROWS[:9], np.uint32([last, first]), out), gpu.Grid(1, 8), shifts, block
    )
    assert_array_equal(out, jax.vmap(_stir)(ROWS[:9]))


def test_small_arrays_and_rows_that_are_used_once_need_no_memory():
    def member(x):
        step = lambda state, row: (jnp.cumsum(state) + row, state)
        return lax.scan(step, x[0], x)

    case = Case(member, (ROWS.reshape(-1, 8, 5),))
    code = code_of(case)
    assert (code.scratch, code.prologue) == (0, None)
    assert ".local" not in code.assembly
    _assert_matches_vmap(case)


def test_scratch_is_bounded_by_the_threads_in_flight():
    code = code_of(Case(_stir, (ROWS,)))
    for scratch, group in (0, 32), (code.scratch, 32), (10**6, 32), (2**27, 8):
        sized = replace(code, scratch=scratch, group=group)
        for members in 1, 31, 33, 1000, 10**5, 2**31 - 1:
            blocks, threads = gpu.usual_grid(sized, members)
            in_flight = blocks * threads
            assert 1 <= threads <= 128
            assert min(members, group) <= in_flight < min(members + threads, 2**18 + 1)
            assert -(-in_flight // group) * group * scratch <= 2**30


def test_fewer_threads_are_interleaved_where_a_warp_would_pass_the_budget(monkeypatch):
    monkeypatch.setattr(placement, "SCRATCH_BUDGET", 2000)
    case = Case(lambda x: _stir(x, 4), (ROWS,))
    assert code_of(case).group == 4
    _assert_matches_vmap(case)


def test_shared_work_is_done_once_and_not_kept_by_each_thread():
    def member(x, table):
        stirred = _stir(table)
        return stirred[x] + stirred.sum(), (stirred > 0)[x], stirred.max() > x[0]

    case = Case(member, (abs(ROWS), ROWS.ravel()), (True, False))
    code = code_of(case)
    assert code.prologue
    assert code.scratch < ROWS.nbytes <= code.shared
    _assert_matches_vmap(case)


def test_a_thread_takes_a_new_member_in_the_middle_of_a_warps_loop():
    def member(x, n):
        def step(state):
            left, x = state
            return left - 1, _stir(eqx.error_if(x, (left == 2) & (n == 9), "nine"), 1)

        return lax.while_loop(lambda state: state[0] > 0, step, (n, x))[1], x + n

    case = Case(member, (ROWS, COUNTS))
    assert code_of(case).refills
    expected, fine = ROWS.copy(), COUNTS != 9
    for left in range(1, COUNTS.max() + 1):
        expected = np.where(
            (left <= COUNTS)[:, None], expected[:, ::-1] * 3 + expected, expected
        )
    for layout in ON_GPU:
        with _compiler.settings(**layout):
            run = lambda *args: _compiler.run_kernel(case.jaxpr, args, case.mapped, 150)
            (stirred, added), faults = run(*case.args)
        assert_array_equal(faults.codes[:, 0] == 0, fine)
        assert "nine" in faults.message(np.asarray(faults.codes)[~fine][0])
        assert_array_equal(stirred[fine], expected[fine])
        assert_array_equal(added[fine], (ROWS + COUNTS[:, None])[fine])


def test_each_launch_in_a_loop_starts_with_a_full_queue():
    case = Case(lambda n: n * 2, (COUNTS,), layouts=[{"gpu": SIMULATED}])
    thrice = lambda n: lax.fori_loop(0, 3, lambda _, n: case.on_lanes(n)[0][0], n)
    compiled = jax.jit(thrice)
    for _ in range(2):
        assert_array_equal(compiled(COUNTS), COUNTS * 8)


def test_the_ptx_is_the_oldest_that_takes_the_members_arrays():
    def code(arrays):
        return code_of(Case(lambda *xs: xs[0] + xs[-1], (COUNTS,) * arrays))

    head = r"\.version (\S+)\s+\.target sm_70"
    assert re.search(head, code(500).assembly)[1] == "7.0"
    assert re.search(head, code(520).assembly)[1] == "8.1"
    with pytest.raises(ValueError, match="at most 4,090 arrays"):
        code(4090)


@pytest.mark.parametrize(
    ("device", "old", "new", "complaint"),
    [
        (EMULATED, "[32 x i32]", "[31 x i32]", "another thread's"),
        (SIMULATED, "[40 x i32]", "[41 x i32]", "guard zone"),
    ],
)
def test_the_grids_notice_a_kernel_that_strays(device, old, new, complaint):
    code = code_of(Case(_stir, (ROWS,)))
    assert old in code.members.llvm
    broken = replace(code.members, llvm=code.members.llvm.replace(old, new))
    types = [jax.ShapeDtypeStruct(ROWS.shape, ROWS.dtype)]
    run = lambda x: gpu.run(replace(code, members=broken), device, [x], types, 150)
    with pytest.raises(jax.errors.JaxRuntimeError, match=complaint):
        jax.block_until_ready(jax.jit(run)(ROWS))
