"""How much memory and how many cores this process can have."""

import contextlib
import os
import re
import sys
from pathlib import Path

_CONTAINER_LIMITS = (
    "/sys/fs/cgroup/memory.max",
    "/sys/fs/cgroup/memory/memory.limit_in_bytes",
)


def available_cores() -> int:
    """A batch job may be confined to a few of the machine's cores."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def available_memory() -> int:
    """The least of the limits that this system reports, in bytes."""
    limits = [sys.maxsize]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError):
        free = re.findall(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
        limits.extend(int(kilobytes) * 1024 for kilobytes in free)
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
