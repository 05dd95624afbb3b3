"""The lane compiler: one member's jaxpr becomes a SIMD kernel that XLA calls.

jaxpr -> graph -> lane IR (lowering, rules) -> passes -> plan -> llvm
"""

from .cpu.cache import folder as cache_folder
from .cpu.target import host, unsupported_platform
from .kernel import Faults, member_index, run_kernel
from .registry import expand
from .settings import DEFAULT_SETTINGS, Settings, current_settings, settings
from .support import Obstacle, may_fail, obstacle, too_large

__all__ = [
    "DEFAULT_SETTINGS",
    "Faults",
    "Obstacle",
    "Settings",
    "cache_folder",
    "current_settings",
    "expand",
    "host",
    "may_fail",
    "member_index",
    "obstacle",
    "run_kernel",
    "settings",
    "too_large",
    "unsupported_platform",
]
