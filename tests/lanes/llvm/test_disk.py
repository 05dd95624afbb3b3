"""The disk cache saves compiling, and whatever goes wrong costs only a recompile."""

import errno
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from support.lanes import Case, on_lanes

from shardwise._lanes.llvm import disk, jit
from shardwise._lanes.llvm.target import host

_unique = count(7_654_321)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def assert_a_new_kernel_works():
    x, number = np.arange(5, dtype=np.int32), next(_unique)
    (found,) = on_lanes(Case(lambda x: x + number, (x,)))[0][0]
    np.testing.assert_array_equal(found, x + number)


def test_another_process_compiles_only_what_is_missing_or_damaged(home):
    script = """
        import jax, numpy as np
        from shardwise import _lanes
        from shardwise._lanes.llvm import jit

        made, make = [], jit.object_code
        jit.object_code = lambda *args: made.append(args) or make(*args)
        jaxpr = jax.make_jaxpr(lambda x: x * 3)(1)
        (y,), _ = _lanes.run_kernel(jaxpr, [np.arange(5, dtype="i")], [True], 5)
        print(len(made), y.sum())
    """

    def run():
        command = [sys.executable, "-c", textwrap.dedent(script)]
        return list(map(int, subprocess.check_output(command, timeout=300).split()))

    compiled, total = run()
    entries = list(home.iterdir())
    assert (compiled, total) == (len(entries), 30)
    assert compiled > 1
    entries[0].write_bytes(entries[0].read_bytes()[:-9])
    assert run() == [1, 30]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[:40] + b"?" + data[41:],
    ],
)
def test_a_damaged_entry_is_a_miss_and_can_be_replaced(home, damage):
    disk.save("key", b"some object code")
    (entry,) = home.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk.load("key") is None
    disk.save("key", b"some object code")
    assert disk.load("key") == b"some object code"


def test_an_entry_under_another_name_is_a_miss(home):
    disk.save("one", b"code")
    (entry,) = home.iterdir()
    entry.rename(entry.with_stem("other"))
    assert disk.load("other") is None


def test_the_key_covers_the_cpu_and_the_compiler(monkeypatch):
    keys = {jit._digest(host(), "text"), jit._digest(host(), "other text")}
    keys.add(jit._digest(replace(host(), cpu="another"), "text"))
    keys.add(jit._digest(replace(host(), features="+another"), "text"))
    monkeypatch.setattr(jit.llvmlite, "__version__", "0.0")
    assert len(keys | {jit._digest(host(), "text")}) == 5


def test_kernels_work_where_the_folder_cannot_be_made(home):
    home.write_text("a file is in the way")
    assert_a_new_kernel_works()


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC, errno.EACCES])
def test_kernels_work_where_nothing_can_be_written(monkeypatch, code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(disk.tempfile, "mkstemp", refuse)
    assert_a_new_kernel_works()


def test_an_empty_setting_turns_the_cache_off(monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDWISE_CACHE_DIR", "")
    monkeypatch.chdir(tmp_path)
    disk.save("key", b"code")
    assert disk.load("key") is None
    assert not list(tmp_path.iterdir())


def test_only_its_owner_may_write_to_the_cache(home):
    disk.save("key", b"code")
    assert all(path.stat().st_mode & 0o022 == 0 for path in [home, *home.iterdir()])


def test_a_reader_among_writers_always_gets_a_whole_entry():
    versions = [bytes([k]) * 200_000 for k in range(4)]

    def work(code):
        for _ in range(25):
            disk.save("key", code)
            assert disk.load("key") in versions

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, versions))


def test_the_least_recently_used_entries_make_room(home, monkeypatch):
    monkeypatch.setattr(disk, "MAX_BYTES", 3500)
    for age, key in enumerate("abc"):
        disk.save(key, bytes(1000))
        os.utime(next(home.glob(f"{key}.*")), (age, age))
    (home / "notes.txt").write_text("not the cache's to remove")
    assert disk.load("a")
    disk.save("d", bytes(1000))
    assert sorted(path.stem for path in home.iterdir()) == ["a", "c", "d", "notes"]
