import pytest

from shardwise._run.drive.sizing import MOST_BYTES, Sizer


def simulate(
    n, seconds_each, row_bytes=4, unit=1, compile_seconds=0.1, least=64, fixed=1e-3
):
    """The sizes chosen for members whose cost is a function of their index."""
    sizer, sizes, done = Sizer(unit, 64, least, row_bytes, n), [], 0
    while done < n:
        sizes.append(sizer.size)
        seconds = fixed + sizer.size * seconds_each(done)
        done += sizer.size
        sizer.update(seconds, max(n - done, 0), set(sizes), compile_seconds)
    return sizes


@pytest.mark.parametrize("cost", [2e-6, 1e-5, 1e-4, 5e-3])
def test_chunks_settle_near_a_second_after_few_compilations(cost):
    n = int(100 / cost)
    sizes = simulate(n, lambda _: cost)
    assert 0.25 <= sizes[len(sizes) // 2] * cost <= 1.5
    assert len(set(sizes)) <= 4
    assert sum(sizes) <= 1.01 * n


@pytest.mark.parametrize("fixed", [1e-3, 0.3])
def test_chunks_shrink_when_members_slow_down(fixed):
    sizes = simulate(10**7, lambda i: 1e-6 if i < 8 * 10**6 else 1e-3, fixed=fixed)
    assert sizes[-20] * 1e-3 <= 3


@pytest.mark.parametrize(("least", "settled"), [(64, 64), (1, 8)])
def test_slow_members_get_small_chunks_unless_lanes_would_idle(least, settled):
    assert simulate(1000, lambda _: 0.1, least=least)[5] == settled


@pytest.mark.parametrize("least", [1, 64])
@pytest.mark.parametrize("fixed", [0.3, 2, 10])
def test_chunks_outgrow_a_large_fixed_cost(fixed, least):
    sizes = simulate(10**7, lambda _: 1e-4, least=least, fixed=fixed)
    assert len(sizes) * fixed < 3 * 10**7 * 1e-4
    assert max(sizes) * 1e-4 < 8 * fixed


@pytest.mark.parametrize("cost", [0.01, 0.1])
def test_a_trial_that_gains_nothing_is_not_repeated(cost):
    sizes = simulate(10**5, lambda _: cost)
    assert max(sizes) == 256 and sizes[-5] * cost < 7


def test_large_rows_limit_a_chunk():
    assert max(simulate(10**4, lambda _: 0, row_bytes=2**22)) * 2**22 <= MOST_BYTES


def test_sizes_divide_among_the_devices():
    assert all(size % 3 == 0 for size in simulate(10**6 + 1, lambda _: 1e-5, unit=3))


def test_a_short_run_does_not_pay_for_a_second_compilation():
    assert set(simulate(5000, lambda _: 1e-5, compile_seconds=2)) == {64}


def test_a_compiled_size_near_the_ideal_is_preferred():
    sizer = Sizer(1, 64, 64, 4, 10**6)
    sizer.update(0.03, 10**6, {64, 4096}, 0.1)
    assert sizer.size == 4096


def test_a_size_that_did_not_fit_is_not_tried_again():
    sizer = Sizer(8, 64, 64, 4, 10**6)
    assert [sizer.shrink() for _ in range(4)] == [True, True, True, False]
    sizer.update(1e-3, 10**6, {8, 16, 32, 64}, 0.0)
    assert sizer.size == 8


def test_many_small_lots_pay_for_a_larger_size_together():
    sizer, sizes = Sizer(1, 64, 64, 4, 64), []
    for lot in range(100):
        left = 4100
        if lot:
            sizer.resume(left, set(sizes), 1.0)
        while left > 0:
            sizes.append(sizer.size)
            left -= sizer.size
            sizer.update(1e-3 + sizer.size * 1e-5, max(left, 0), set(sizes), 1.0)
    assert len(set(sizes)) == 2 and len(sizes) < 1500
    assert sum(sizes) < 1.05 * 100 * 4100
