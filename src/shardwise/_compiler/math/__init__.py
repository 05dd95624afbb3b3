"""Definitions, in JAX, of the primitives that the lane compiler does not emit itself.

Each table maps a primitive's name to a function of its operands and parameters, which
the compiler traces in the primitive's place. `parameters.py` says how it names them.

- `ELEMENTWISE`: functions of real or integer scalars. Their multiplies and adds are
  never fused, except by an explicit `fma`.
- `COMPLEX`: the same, for when an operand is complex.
- `COMPOUND`: functions of whole arrays.
- `COMPLEX_COMPOUND`: the same, preferred when an operand is complex.

A definition raises `Unsupported` to leave its equation to XLA. `ADVICE` holds functions
of the operands' shapes, which give a reason when lanes would only be slower.
"""

from .advice import ADVICE
from .floats import fma
from .tables import COMPLEX, COMPLEX_COMPOUND, COMPOUND, ELEMENTWISE

__all__ = [
    "ADVICE",
    "COMPLEX",
    "COMPLEX_COMPOUND",
    "COMPOUND",
    "ELEMENTWISE",
    "fma",
]
