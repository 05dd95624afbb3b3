"""The limits of containers and batch jobs, read from a made-up /proc and /sys."""

import os

import pytest

from shardwise import _machine


@pytest.fixture
def system(tmp_path, monkeypatch):
    def make(own, files, mounts=""):
        files = {f"groups/{name}": text for name, text in files.items()}
        files["self/cgroup"] = f"5:pids:/other\n{own}"
        files["self/mountinfo"] = mounts.format(tmp_path / "groups")
        files["meminfo"] = "MemFree:  1 kB\nMemAvailable:   100 kB"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(_machine, "_PROC", tmp_path)
    monkeypatch.setattr(_machine, "_GROUPS", tmp_path / "groups")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    return make


def quota(folder, microseconds):
    return {
        f"{folder}/cpu.cfs_quota_us": microseconds,
        f"{folder}/cpu.cfs_period_us": 100000,
    }


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("", {}, 64),
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "125000 50000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/a/b", {"a/cpu.max": "3000 1000", "a/b/cpu.max": "8000 1000"}, 3),
        ("0::/a:b", {"a:b/cpu.max": "3000 1000", "c/cpu.max": "1000 1000"}, 3),
        ("0::/../elsewhere", {"cpu.max": "3000 1000"}, 64),
        ("2:cpu,cpuacct:/a/b", quota("cpu/a", 400000) | quota("cpu/a/b", -1), 4),
        ("2:cpu,cpuacct:/docker/a", quota("cpu,cpuacct", 400000), 4),
        ("2:cpu:/\n3:cpuset:/a", quota("cpu", -1) | quota("cpu/a", 400000), 64),
    ],
)
def test_cores_are_the_whole_ones_in_the_least_quota(system, own, files, cores):
    system(own, files)
    assert _machine.available_cores() == cores


@pytest.mark.parametrize(
    ("own", "mount", "files"),
    [
        (
            "2:cpu:/docker/a/job",
            "/docker/a {}/cpu rw - cgroup cgroup rw,cpuacct,cpu",
            quota("cpu/job", 500000) | quota("cpu/docker", 100000),
        ),
        (
            "0::/job",
            r"/ {}/odd\040place rw shared:4 - cgroup2 none rw",
            {"odd place/job/cpu.max": "5000 1000"},
        ),
    ],
)
def test_a_group_is_found_wherever_it_is_mounted(system, own, mount, files):
    system(own, files, f"37 36 0:33 {mount}")
    assert _machine.available_cores() == 5


V2_STAT = "file 900\nshmem 600\nactive_file 100\ninactive_file 200\nslab_reclaimable 5"
V1_STAT = "inactive_file 7\ntotal_active_file 100\ntotal_inactive_file 200"


@pytest.mark.parametrize(
    ("own", "files", "left"),
    [
        ("0::/", {"memory.max": "max", "memory.current": 9}, 102400),
        ("0::/", {"memory.max": 4096}, 4096),
        ("0::/", {"memory.max": 4096, "memory.high": 3000}, 3000),
        ("0::/", {"memory.max": 4096, "memory.current": 5000}, 0),
        (
            "0::/",
            {"memory.max": 4000, "memory.current": 3000, "memory.stat": V2_STAT},
            1305,
        ),
        (
            "0::/job/step",
            {"job/memory.max": 9000, "job/memory.current": 8000}
            | {"job/step/memory.max": 4000, "job/step/memory.current": 10},
            1000,
        ),
        (
            "4:memory:/job/step",
            {"memory/job/memory.limit_in_bytes": 4000}
            | {"memory/job/memory.usage_in_bytes": 3000}
            | {"memory/job/memory.stat": V1_STAT},
            1300,
        ),
        (
            "4:memory:/",
            {"memory/memory.limit_in_bytes": 2**63 - 4096}
            | {"memory/memory.stat": "hierarchical_memory_limit 4096"},
            4096,
        ),
    ],
)
def test_memory_is_what_is_left_once_cached_files_are_dropped(system, own, files, left):
    system(own, files)
    assert _machine.available_memory() == left
