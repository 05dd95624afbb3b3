"""How much memory this process can have."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# By a control group's controllers, of which version 2 names none.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def available_memory() -> int:
    """The least of the limits that this system reports, in bytes."""
    limits = [sys.maxsize]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError):
        free = re.findall(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
        limits.extend(int(kilobytes) * 1024 for kilobytes in free)
    for path in _limit_files():
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return min(limits)


def _limit_files() -> Iterator[Path]:
    """A container limits the root group, and a batch job one above the process."""
    with contextlib.suppress(OSError):
        own = re.findall(r"^\d+:(memory|):/(.*)", _OWN_GROUPS.read_text(), re.M)
        for controller, group in own:
            for folder in Path(group), *Path(group).parents:
                yield _GROUPS / controller / folder / _LIMIT_FILES[controller]
