"""The cores and the memory that this process may use.

A container or a batch job sees the whole host, and is held to less by Linux's control
groups. A limit may be set on the process's own group or on any group above it.
"""

import os
import re
import sys
from functools import lru_cache
from pathlib import Path

_PROC = Path("/proc")
_GROUPS = Path("/sys/fs/cgroup")


def available_cores() -> int:
    """How many threads can run all the time. A fraction of a core does not count."""
    if hasattr(os, "sched_getaffinity"):
        limits = [len(os.sched_getaffinity(0))]
    else:
        limits = [os.cpu_count() or 1]
    for group in _groups("cpu"):
        # Where there is no quota, version 2 says "max" and version 1 says -1.
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if period:
                limits.append(max(quota // period, 1))
    return min(limits)


def available_memory() -> int:
    """How many more bytes this process can have."""
    limits = [sys.maxsize]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    limits += [kB * 1024 for kB in _entries(_read(_PROC / "meminfo"), "MemAvailable:")]
    for group in _groups("memory"):
        stat = _read(group / "memory.stat")
        used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
        # Linux drops cached files to make room. These lists leave out shared memory,
        # which it cannot drop. In version 1 only the totals include the groups below.
        cached = _entries(stat, "total_(?:in)?active_file")
        cached = cached or _entries(stat, "(?:in)?active_file|slab_reclaimable")
        # Above `memory.high`, a process is not killed but slowed almost to a halt.
        caps = _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")
        caps += _entries(stat, "hierarchical_memory_limit")
        limits += [cap - max(used - sum(cached), 0) for cap in caps]
    return max(min(limits), 0)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _numbers(group: Path, *files: str) -> list[int]:
    words = (word for name in files for word in _read(group / name).split())
    return [int(word) for word in words if word.isdecimal()]


def _entries(table: str, names: str) -> list[int]:
    return [int(number) for number in re.findall(rf"^(?:{names}) +(\d+)", table, re.M)]


def _groups(controller: str) -> list[Path]:
    """The folders of this process's group, and of those above it that it can see."""
    own, mounts = _read(_PROC / "self/cgroup"), _read(_PROC / "self/mountinfo")
    return _folders(controller, own, mounts, _GROUPS)


@lru_cache(maxsize=4)  # Planning asks for each kernel, and this takes a millisecond.
def _folders(controller: str, own: str, mounts: str, usual: Path) -> list[Path]:
    folders = []
    for names, path in re.findall(r"^\d+:(.*?):(.*)", own, re.M):
        if not names:  # Version 2 has one tree for all controllers, and names none.
            kind, places = "cgroup2 ", [usual]
        elif controller in names.split(","):
            kind = rf"cgroup \S+ (?:\S+,)?{controller}(?:,|$)"
            places = [usual / controller, usual / names]
        else:
            continue
        # A mount may show only a part of the tree, from its `top` down.
        tops = {os.path.realpath(place): "/" for place in places}
        found = re.findall(rf"^\S+ \S+ \S+ (\S+) (\S+) .* - {kind}", mounts, re.M)
        tops |= {_unescaped(place): _unescaped(top) for top, place in found}
        for place, top in tops.items():
            group = Path(path)
            group = group.relative_to(top if group.is_relative_to(top) else "/")
            if ".." not in group.parts:  # Or else it lies outside the namespace.
                folders += [place / folder for folder in (group, *group.parents)]
    return folders


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)
