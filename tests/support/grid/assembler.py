"""Assembles PTX with NVIDIA's `ptxas`, from its wheel. That needs no GPU."""

import re
import subprocess
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

# Ampere, Hopper and Blackwell.
ARCHITECTURES = "sm_80", "sm_90", "sm_120"


class Usage(NamedTuple):
    """What one thread needs. All but the registers are bytes."""

    registers: int
    stack: int
    spilled: int
    code: int  # of the whole module


@cache
def ptxas():
    """Its path, or None where NVIDIA has no wheel, as on macOS."""
    try:
        files = metadata.files("nvidia-cuda-nvcc-cu12")
    except metadata.PackageNotFoundError:
        return None
    return next(file.locate() for file in files if file.name == "ptxas")


def assemble(kernel, architecture):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(kernel.ptx, encoding="ascii")
        options = "--verbose", "--warning-as-error", f"--gpu-name={architecture}"
        done = subprocess.run(
            [ptxas(), *options, "--output-file=kernel.cubin", "kernel.ptx"],
            cwd=folder,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        size = Path(folder, "kernel.cubin").stat().st_size

    def most(pattern):
        return max(map(int, re.findall(pattern, done.stderr)))

    return Usage(
        most(r"Used (\d+) registers"),
        most(r"(\d+) bytes stack frame"),
        most(r"(\d+) bytes spill stores"),
        size,
    )
