"""Definitions, in JAX, of the primitives that have no rule of their own.

The graph traces one in its primitive's place. LLVM's own math intrinsics would become
calls to the C library, a lane at a time, and their bits would depend on the machine.

`elementary` and `special` hold functions of real scalars, `complex` those of complex
numbers, and `linalg` and `arrays` those of whole arrays. The modules beside these are
what they are all built from.
"""

from ..registry import import_definitions

import_definitions(__name__)
