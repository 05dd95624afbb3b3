"""The lane compiler: one member's jaxpr becomes a SIMD kernel that XLA calls.

A front end asks `support` what can run, and calls `kernel.run_kernel`. From there
`pipeline` takes the jaxpr through `graph`, `lower` and `passes` to an `ir` program.
The back end, `cpu`, has `analysis` arrange it on lanes and `llvm` write it. Under the
settings that `platforms` gives for a GPU, `gpu` takes its place.
"""

from .cpu import describe_machine, unsupported_platform
from .kernel import MAX_MEMBERS, Faults, member_index, run_kernel
from .math.linalg.signs import mark_free_signs
from .platforms import kernel_platform, raise_on_host, settings_for
from .registry import expand
from .settings import DEFAULT_SETTINGS, Settings, current_settings, settings
from .support import Obstacle, may_fail, obstacle, too_large

__all__ = [
    "DEFAULT_SETTINGS",
    "MAX_MEMBERS",
    "Faults",
    "Obstacle",
    "Settings",
    "current_settings",
    "describe_machine",
    "expand",
    "kernel_platform",
    "mark_free_signs",
    "may_fail",
    "member_index",
    "obstacle",
    "raise_on_host",
    "run_kernel",
    "settings",
    "settings_for",
    "too_large",
    "unsupported_platform",
]
