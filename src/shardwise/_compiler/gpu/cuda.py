"""Launches kernels on an NVIDIA GPU, by XLA's own custom call for PTX.

XLA then does all that needs the driver. So a program with kernels is complete without
this library, and JAX's caches, CUDA graphs and profiles treat it as any other. The
alternatives are an FFI handler that keeps its own modules for each context, and
`jax.executor.ptx_kernel`, which only JAX 0.12 has.

The call is internal to XLA. Each assumption below names its source in XLA's repository,
and holds in the CUDA plugins of JAX 0.10.2, 0.11.2 and 0.12.1. `tools/xla_gpu` checks
another release without a GPU, and `known_answers` checks each process that has one.

- The kernel gets a pointer for each operand, and then for each leaf of the result
  (`CreateKernelArguments` in codegen/emitters/kernel_arguments.cc).
- Equal buffers are not merged, nor empty ones left out (`ExecuteOnStream` in
  backends/gpu/runtime/custom_kernel_thunk.cc). So two operands may be one buffer, and
  an empty one may have any address, even that of another. Constants are buffers too.
- The launch goes to the program's stream, and nothing waits for it (the same function).
  It starts once earlier work has ended: XLA lets only its own kernels start sooner.
- The text is loaded once for each device, and freed with the executable (`Initialize`,
  in that file). Its address identifies it, so names need not be unique
  (`LoadModuleFromPtx` in stream_executor/cuda/cuda_executor.cc).
- The driver compiles the text, with no option but for logs (`LoadPtx`, in that file).
  So no toolkit is needed, and only the text can forbid a contraction.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax import lax
from jax.typing import ArrayLike

from .code import Code
from .device import Grid, Launch, usual_grid

# `IsCustomCallToPtxKernel` in service/gpu/ir_emission_utils.cc
TARGET = "__gpu$xla.gpu.ptx"
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\t": r"\t"})


def _configuration(call: Launch) -> str:
    """An MLIR dictionary, as `KernelCall::Parse` in service/gpu/kernel_call.cc reads.

    All these fields are required. The `grid` counts blocks, and the `block` threads.
    """
    fields = {
        "name": f'"{call.kernel.name}"',
        "kernel_type": '"ptx"',
        "kernel_data": f'"{call.kernel.ptx.translate(_ESCAPES)}"',
        **{"grid_x": call.grid.blocks, "grid_y": 1, "grid_z": 1},
        **{"block_x": call.grid.threads, "block_y": 1, "block_z": 1},
        "shared_mem_bytes": 0,
    }
    return "{" + ", ".join(f"{name} = {x}" for name, x in fields.items()) + "}"


@dataclass(frozen=True)
class Cuda:
    """A `Device` for programs that JAX lowers for `cuda`. It needs no GPU to do so.

    A `detached` program is to run in another process, and so cannot call Python.
    """

    detached: bool = False

    def grid(self, code: Code, members: int) -> Grid:
        return usual_grid(code, members)

    def launch(
        self,
        call: Launch,
        operands: Sequence[ArrayLike],
        types: Sequence[jax.ShapeDtypeStruct],
    ) -> list[jax.Array]:
        # JAX pins every buffer to row-major order. The results depend on the operands
        # alone, so XLA may merge equal calls, or drop an unused one.
        launch = jax.ffi.ffi_call(
            TARGET,
            types,
            # XLA copies a constant before each call that overwrites it, in a loop or a
            # CUDA graph too. That is what resets the queue.
            input_output_aliases=call.aliases,
            # Not the typed FFI: a string, as in XLA's own test, `PtxKernelE2ETest`.
            custom_call_api_version=1,
            legacy_backend_config=_configuration(call),
        )
        return list(launch(*operands))


CUDA = Cuda()


def fail(message: str) -> None:
    """Ends the program with an error, which leaves the GPU fit for use.

    This is `AssertionCustomCall` in backends/gpu/runtime/runtime_intrinsics.cc.
    """
    call = jax.ffi.ffi_call(
        "__xla_gpu_assert", lax.create_token().aval, has_side_effect=True
    )
    call(False, error_msg=message)
