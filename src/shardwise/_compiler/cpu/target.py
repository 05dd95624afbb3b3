"""The CPU that kernels are built for."""

import platform
import sys
from dataclasses import dataclass
from functools import cache, cached_property

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    @cached_property
    def _enabled(self) -> frozenset[str]:
        return frozenset(f[1:] for f in self.features.split(",") if f.startswith("+"))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_masks(self) -> bool:
        """Whether it has mask registers. Otherwise a mask is a vector of integers."""
        return {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= self._enabled

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_masks else 32 if self.is_x86 else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has_masks else 32

    @property
    def name(self) -> str:
        return "AVX-512" if self.has_masks else "AVX2" if self.is_x86 else "NEON"

    def lacks(self) -> str | None:
        if self.is_x86:
            complete = {"avx2", "fma"} <= self._enabled
            return None if complete else "this CPU lacks AVX2 or FMA"
        if self.triple.startswith(("aarch64", "arm64")):
            return None
        return f"lanes need an x86-64 or ARM64 CPU, and this is {platform.machine()}"


@cache
def host() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot ask every operating system.
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def unsupported_platform() -> str | None:
    """Why this machine cannot run lanes, if it cannot."""
    if sys.platform not in ("linux", "darwin"):
        return f"lanes need Linux or macOS, and this is {sys.platform}"
    return host().lacks()
