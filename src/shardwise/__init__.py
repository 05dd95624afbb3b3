"""Run one plain JAX function on every SIMD lane, core, device and host."""

import importlib
from typing import Any

_HOMES = {
    "ensemble": "_ensemble",
    "shard_map": "_spmd",
    "run": "_run",
    "open_run": "_run",
    "Result": "_run",
    "save": "_run",
    "load": "_run",
}


def __getattr__(name: str) -> Any:
    if name == "random":
        return importlib.import_module("shardwise.random")
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"shardwise.{_HOMES[name]}"), name)
