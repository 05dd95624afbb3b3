"""The declared structures are those of the header that jaxlib ships."""

import ctypes
import shutil
import subprocess

import jax
import pytest

from shardwise._compiler.cpu import abi
from shardwise._compiler.cpu.loader import loader


def claims():
    yield f"XLA_FFI_API_MAJOR == {abi.API_MAJOR}"
    yield f"XLA_FFI_API_MINOR >= {abi.API_MINOR}"
    for name, number in abi.ENUMS.items():
        yield f"XLA_FFI_{name} == {number}"
    for name, structure in abi.XLA.items():
        for field, offset in abi.offsets(structure).items():
            if not field.startswith("_"):
                yield f"offsetof(XLA_FFI_{name}, {field}) == {offset}"
        for field, kind in structure._fields_:
            if not field.startswith("_"):
                size = ctypes.sizeof(kind)
                yield f"sizeof(((XLA_FFI_{name} *)0)->{field}) == {size}"
        # XLA checks the size of what it is given, and writes to all of it.
        if name.endswith("_Args") or name == "TypeInfo":
            yield f"sizeof(XLA_FFI_{name}) == {ctypes.sizeof(structure)}"


@pytest.mark.skipif(not shutil.which("cc"), reason="It takes a C compiler.")
def test_a_c_compiler_lays_the_header_out_as_declared():
    lines = [f'_Static_assert({claim}, "{claim}");' for claim in claims()]
    source = "\n".join(['#include "xla/ffi/api/c_api.h"', *lines])
    command = ["cc", "-fsyntax-only", "-I", jax.ffi.include_dir(), "-x", "c", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("stage", ["instantiate", "execute"])
def test_the_handler_states_the_version_that_it_was_written_for(stage):
    metadata = abi.XLA["Metadata"]()
    question = abi.XLA["Metadata_Extension"](metadata=ctypes.addressof(metadata))
    question.extension_base.type = abi.ENUMS["Extension_Metadata"]
    frame = abi.CallFrame(extension_start=ctypes.addressof(question))
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    assert handler(loader()._handler[stage])(ctypes.byref(frame)) is None
    version = metadata.api_version
    assert (version.major_version, version.minor_version) == (0, 3)
