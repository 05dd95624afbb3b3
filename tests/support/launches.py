"""Reads the launches of GPU kernels out of a program that is lowered for `cuda`."""

from typing import NamedTuple

import jax
from jax.extend.mlir import ir

TARGET = "__gpu$xla.gpu.ptx"


class Launch(NamedTuple):
    """Types are as MLIR writes them, and a layout lists axes from minor to major."""

    operands: list[str]
    results: list[str]
    layouts: list[list[int]]
    aliases: list[str]
    fields: dict[str, str | int]


def _operations(op):
    yield op
    for block in (block for region in op.regions for block in region):
        for inner in block:
            yield from _operations(inner.operation)


def _launch(op):
    attributes = op.attributes
    # XLA reads the configuration with this very parser.
    fields = ir.Attribute.parse(attributes["backend_config"].value, op.context)
    layouts = [*attributes["operand_layouts"], *attributes["result_layouts"]]
    has_aliases = "output_operand_aliases" in attributes
    return Launch(
        [str(x.type)[7:-1] for x in op.operands],
        [str(x.type)[7:-1] for x in op.results],
        [list(layout) for layout in layouts],
        list(map(str, attributes["output_operand_aliases"])) if has_aliases else [],
        {field.name: field.attr.value for field in fields},
    )


def lowered_for_cuda(f, *args):
    jitted = f if hasattr(f, "trace") else jax.jit(f)
    return jitted.trace(*args).lower(lowering_platforms=("cuda",))


def launches(f, *args):
    """Each launch in the program. No other kernel of ours may be in it."""
    lowered = lowered_for_cuda(f, *args)
    assert "@shardwise" not in lowered.as_text()
    return [
        _launch(op)
        for op in _operations(lowered.compiler_ir().operation)
        if op.name == "stablehlo.custom_call"
        and op.attributes["call_target_name"].value == TARGET
    ]
