import contextlib

import equinox as eqx
import jax
import numpy as np
import pytest
from jax.experimental import io_callback
from numpy.testing import assert_array_equal

import shardwise as sw

pytestmark = pytest.mark.filterwarnings(
    "ignore:(`member` runs partly|.*members failed)"
)
IDS = np.arange(37, dtype=np.int32)


@pytest.mark.parametrize(("chunk", "devices"), [(None, 1), (16, 1), (16, 4)])
def test_each_member_has_its_effect_once(chunk, devices):
    def member(i):
        io_callback(lambda i: calls.append(int(i)), None, i)
        return 2 * i

    calls, mesh = [], jax.sharding.Mesh(jax.devices()[:devices], ("i",))
    result = sw.run(member, 37, inputs=IDS, chunk=chunk, mesh=mesh)
    assert sorted(calls) == IDS.tolist()
    assert_array_equal(result.outputs, 2 * IDS)
    result.replay(3)
    assert calls[37:] == [3]


def refuse_20(i):
    if i == 20:
        raise LookupError("no such member")
    return i


FAILURES = {
    "io_callback": lambda i: io_callback(refuse_20, i, i),
    "pure_callback": lambda i: jax.pure_callback(
        refuse_20, i, i, vmap_method="sequential"
    ),
    "error_if": lambda i: eqx.error_if(i, i == 20, "no such member"),
}


@pytest.mark.parametrize("on_error", ["raise", "record"])
@pytest.mark.parametrize("fail", FAILURES.values(), ids=FAILURES)
def test_looking_for_a_failed_member_repeats_no_effect(capsys, fail, on_error):
    def ticket(i):
        calls.append(int(i))
        return np.int32(len(calls) - 1)

    def member(i):
        jax.debug.print("{}", i)
        number = io_callback(ticket, i, i)
        return fail(i + jax.numpy.minimum(number, 0)), number

    calls = []
    raises = pytest.raises(RuntimeError, match=r"member 20 raised: .*no such member")
    with raises if on_error == "raise" else contextlib.nullcontext():
        result = sw.run(member, 32, inputs=IDS[:32], chunk=16, on_error=on_error)
    printed = capsys.readouterr().out.split()
    assert sorted(calls) == list(range(32)) and len(set(printed)) == len(printed) > 20
    if on_error == "record":
        assert result.failed.tolist() == [20]
        assert all(calls[result.outputs[1][i]] == i for i in range(32) if i != 20)


def test_a_callback_may_raise_in_a_chunk_that_does_not_divide_among_the_devices():
    def member(i):
        return FAILURES["pure_callback"](io_callback(note, i, i))

    def note(i):
        calls.append(int(i))
        return i

    calls, mesh = [], jax.sharding.Mesh(jax.devices()[:3], ("i",))
    result = sw.run(member, 7, inputs=IDS[20:27], mesh=mesh, on_error="record")
    assert sorted(calls) == IDS[20:27].tolist()
    assert result.outputs.tolist() == [0, *IDS[21:27]]


def test_a_recorded_error_is_not_raised_again_at_a_barrier():
    result = sw.run(FAILURES["io_callback"], 2, inputs=IDS[19:21], on_error="record")
    assert result.failed.tolist() == [1]
    jax.effects_barrier()


def test_an_error_is_told_by_its_type_and_not_by_its_text():
    def complain(i):
        raise LookupError("see: KeyboardInterrupt")

    member = lambda i: jax.pure_callback(complain, i, i, vmap_method="sequential")
    with pytest.raises(RuntimeError, match="member 0 raised") as caught:
        sw.run(member, 1, inputs=IDS[:1])
    assert isinstance(caught.value.__cause__, LookupError)


def test_an_inner_ensembles_error_fails_only_its_member():
    inner = sw.ensemble(FAILURES["error_if"])
    member = lambda i: inner(i[None])
    with pytest.raises(RuntimeError, match=r"(?s)member 1 raised.*no such member"):
        sw.run(member, 2, inputs=IDS[19:21])
