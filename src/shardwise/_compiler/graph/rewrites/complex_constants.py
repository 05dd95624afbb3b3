"""Complex arithmetic with a constant, shortened as XLA shortens it.

The long way can change the sign of a zero part, or leave rounding error in its place,
and so put a later root or logarithm on the other side of its cut.
"""

from collections.abc import Callable

import numpy as np
from jax import Array

from ..nodes import Var

Shortcut = Callable[[Array, Array], Array]

_SHORTCUTS: dict[tuple[str, complex], Shortcut] = {
    **dict.fromkeys([("add", 0), ("sub", 0)], lambda z, _: z),
    **dict.fromkeys([("mul", 1), ("div", 1), ("pow", 1)], lambda z, _: z),
    ("pow", 2): lambda z, _: z * z,
    ("pow", 3): lambda z, _: z * (z * z),
    ("pow", -1): lambda z, _: 1 / z,
}


def _times_reciprocal(z: Array, w: Array) -> Array:
    return z * (1 / w)


def shortcut(name: str, ins: list[Var], out: Var) -> tuple[Shortcut, list[Var]] | None:
    """A function to apply to each element in a primitive's place, and its operands."""
    if len(ins) != 2 or any(var.kind != "c" for var in (*ins, out)):
        return None
    ins = [var.fill or var for var in ins]
    z, w = ins[::-1] if name in ("add", "mul") and ins[1].const is None else ins
    if z.const is not None or w.const is None or w.size != 1 or z.dtype != out.dtype:
        return None
    number, tiny = w.const.item(), float(np.finfo(w.dtype).tiny)
    if function := _SHORTCUTS.get((name, number)):
        return function, [z, w]
    # Outside this range the reciprocal would overflow, or be flushed to zero.
    if name == "div" and tiny <= max(abs(number.real), abs(number.imag)) <= 0.5 / tiny:
        return _times_reciprocal, [z, w]
    return None
