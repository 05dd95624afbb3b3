"""The primitives by which a kernel calls the host. XLA can run none of them.

A front end that can answer puts `host_call` in the place of a callback, and starts the
member with `attend`. Without that, the calls are dead code, and their results are zero.
"""

from collections.abc import Sequence, Set

from jax.core import AbstractValue
from jax.extend.core import Effect, Primitive

# Its operands are a line, and whether the member is there. One that is not has failed.
attend_p = Primitive("attend")
attend_p.multiple_results = True

# The identity, for a result of the kernel that only a callback of XLA's will read.
observe_p = Primitive("observe")
observe_p.def_abstract_eval(lambda x: x)

# `site` stands for it among the program's errors, and `caller` is an `ir.Caller`.
host_call_p = Primitive("host_call")
host_call_p.multiple_results = True


@host_call_p.def_effectful_abstract_eval
def _types(
    *_: AbstractValue,
    results: Sequence[AbstractValue],
    effects: Set[Effect],
    **__: object,
) -> tuple[list[AbstractValue], set[Effect]]:
    return list(results), set(effects)
