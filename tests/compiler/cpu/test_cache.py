"""The disk cache saves compiling, and whatever goes wrong costs only a recompile."""

import errno
import os
import pwd
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from support.lanes import Case, on_lanes

from shardwise._compiler.cpu import cache
from shardwise._compiler.cpu.target import host

_unique = count(7_654_321)
KEY = "e" * cache.KEY_DIGITS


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
        from shardwise import _compiler
        from shardwise._compiler.llvm import jit

        made, make = [], jit.object_code
        jit.object_code = lambda *args: made.append(args) or make(*args)
        jaxpr = jax.make_jaxpr(lambda x: x * 3)(1)
        (y,), _ = _compiler.run_kernel(jaxpr, [np.arange(5, dtype="i")], [True], 5)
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
    cache.save(KEY, b"some object code")
    (entry,) = home.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.load(KEY) is None
    cache.save(KEY, b"some object code")
    assert cache.load(KEY) == b"some object code"


def test_an_entry_under_another_name_is_a_miss(home):
    cache.save("one", b"code")
    (entry,) = home.iterdir()
    entry.rename(entry.with_stem("other"))
    assert cache.load("other") is None


def test_the_key_covers_the_cpu_and_the_compiler(monkeypatch):
    keys = {cache.digest(host(), "text"), cache.digest(host(), "other text")}
    keys.add(cache.digest(replace(host(), cpu="another"), "text"))
    keys.add(cache.digest(replace(host(), features="+another"), "text"))
    monkeypatch.setattr(cache.llvmlite, "__version__", "0.0")
    assert len(keys | {cache.digest(host(), "text")}) == 5


def test_kernels_work_where_the_folder_cannot_be_made(home):
    home.write_text("a file is in the way")
    assert_a_new_kernel_works()


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC, errno.EACCES])
def test_kernels_work_where_nothing_can_be_written(monkeypatch, code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(cache.tempfile, "mkstemp", refuse)
    assert_a_new_kernel_works()


def test_an_empty_setting_turns_the_cache_off(monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDWISE_CACHE_DIR", "")
    monkeypatch.chdir(tmp_path)
    cache.save(KEY, b"code")
    assert cache.load(KEY) is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("umask", [0, 0o002, 0o777])
def test_what_the_cache_creates_is_private_under_any_umask(
    monkeypatch, tmp_path, umask
):
    monkeypatch.setenv("SHARDWISE_CACHE_DIR", str(tmp_path / "a" / "b"))
    before = os.umask(umask)
    try:
        cache.save(KEY, b"code")
    finally:
        os.umask(before)
    modes = [path.stat().st_mode & 0o777 for path in sorted(tmp_path.rglob("*"))]
    assert modes == [0o700, 0o700, 0o600]


def test_a_full_disk_is_left_with_no_partial_entry(home, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(cache.os, "replace", full)
    cache.save(KEY, b"code")
    assert not list(home.iterdir())


def test_a_tilde_means_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHARDWISE_CACHE_DIR", "~/k")
    assert cache.folder() == tmp_path / "k"


def test_a_change_of_directory_does_not_move_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDWISE_CACHE_DIR", "relative")
    monkeypatch.chdir(tmp_path)
    monkeypatch.chdir(cache.folder())
    assert cache.folder() == tmp_path / "relative"


@pytest.mark.parametrize("setting", [None, "~/k", "~nobody_at_all/k", "s3://bucket/k"])
def test_a_cache_without_a_place_is_off(monkeypatch, tmp_path, setting):
    for name in "HOME", "XDG_CACHE_HOME", "SHARDWISE_CACHE_DIR":
        monkeypatch.delenv(name, raising=False)
    if setting:
        monkeypatch.setenv("SHARDWISE_CACHE_DIR", setting)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    cache.save(KEY, b"code")
    assert cache.load(KEY) is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("level", "mode", "is_used"),
    [
        (0, 0o644, True),
        (0, 0o620, False),
        (0, 0o602, False),
        (1, 0o555, True),
        (1, 0o770, False),
        (1, 0o1777, False),
        (2, 0o770, False),
        (2, 0o707, False),
        (2, 0o1777, True),
    ],
)
def test_code_is_loaded_only_if_others_cannot_write_it(home, level, mode, is_used):
    cache.save(KEY, b"code")
    (entry,) = home.iterdir()
    [entry, *entry.parents][level].chmod(mode)
    assert cache.load(KEY) == (b"code" if is_used else None)


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give a file away.")
@pytest.mark.parametrize("level", range(3))
def test_another_users_entry_or_folder_is_not_used(home, level):
    cache.save(KEY, b"code")
    (entry,) = home.iterdir()
    os.chown([entry, *entry.parents][level], 12345, -1)
    assert cache.load(KEY) is None


def test_a_shared_folder_gets_no_entry_and_is_named_once(home, caplog):
    home.mkdir()
    home.chmod(0o777)
    assert_a_new_kernel_works()
    assert not list(home.iterdir())
    assert caplog.text.count(f"another user can write to {home}") == 1


def test_a_linked_folder_is_judged_by_where_it_really_is(home, tmp_path):
    real = tmp_path / "disk" / "real"
    real.parent.mkdir(0o700)
    home.symlink_to(real)
    cache.save(KEY, b"code")
    assert cache.load(KEY) == b"code"
    real.parent.chmod(0o777)
    assert cache.load(KEY) is None


@pytest.mark.parametrize("put", [Path.symlink_to, lambda entry, _: os.mkfifo(entry)])
def test_a_link_or_a_pipe_is_no_entry(home, tmp_path, put):
    cache.save(KEY, b"code")
    (entry,) = home.iterdir()
    put(entry, elsewhere := entry.rename(tmp_path / "elsewhere"))
    before = elsewhere.read_bytes()
    assert cache.load(KEY) is None
    cache.save(KEY, b"newer")
    assert (cache.load(KEY), elsewhere.read_bytes()) == (b"newer", before)


def test_a_reader_among_writers_always_gets_a_whole_entry():
    versions = [bytes([k]) * 200_000 for k in range(4)]

    def work(code):
        for _ in range(25):
            cache.save(KEY, code)
            assert cache.load(KEY) in versions

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, versions))


def test_the_least_recently_used_entries_make_room(home, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    a, b, c, d = (digit * cache.KEY_DIGITS for digit in "abcd")
    for age, key in enumerate([a, b, c]):
        cache.save(key, bytes(1000))
        os.utime(next(home.glob(f"{key}.*")), (age, age))
    assert cache.load(a)
    cache.save(d, bytes(1000))
    assert sorted(path.stem for path in home.iterdir()) == [a, c, d]


def test_making_room_removes_only_the_caches_own_files(home, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 0)
    home.mkdir(0o700)
    others = {home / name for name in ("notes.txt", "linux.kernel", "face.kernel")}
    for path in *others, home / "partial-a1b2c3d4.kernel":
        path.write_text("text")
    link = home / f"{'f' * cache.KEY_DIGITS}.kernel"
    link.symlink_to("notes.txt")
    cache.save(KEY, b"code")
    assert set(home.iterdir()) == {*others, link}


def test_few_saves_list_the_folder_and_yet_room_is_made(monkeypatch):
    old = cache.folder() / f"{KEY}.kernel"
    old.touch()
    os.truncate(old, cache.MAX_BYTES)  # It is sparse, so it takes no space.
    os.utime(old, (0, 0))
    listings, evict = [], cache._evict
    monkeypatch.setattr(cache, "_evict", lambda at: listings.append(evict(at)))
    for k in range(200):
        cache.save(f"{k:0{cache.KEY_DIGITS}x}", bytes(20_000))
    assert len(listings) < 20
    assert not old.exists()
