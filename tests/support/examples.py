"""Run the scripts in `examples/`, which are not a package."""

import runpy
from pathlib import Path
from types import SimpleNamespace

EXAMPLES = Path(__file__).parents[2] / "examples"


def load(name):
    """The names that an example defines. Its `main` is not called."""
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def is_png(path):
    return path.read_bytes().startswith(b"\x89PNG")
