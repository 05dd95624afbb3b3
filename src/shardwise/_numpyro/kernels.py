"""NumPyro's kernels keep what `init` finds. Under a trace, that must be a copy's."""

import copy
import functools

from jax.core import Tracer
from numpyro.infer.mcmc import MCMCKernel
from numpyro.primitives import Messenger

from shardwise._jaxpr.closures import parts_of

# What a kernel's own methods answer from, such as `postprocess_fn`, once it has run.
_FINDINGS = (
    "_postprocess_fn",
    "_potential_fn_gen",
    "_inv_transforms",
    "_dynamic_support",
)
_CONTAINERS = tuple, list


def _kernels_in(value: object) -> list[MCMCKernel]:
    if isinstance(value, MCMCKernel):
        return [value, *_kernels_in(list(vars(value).values()))]
    inner = value if isinstance(value, _CONTAINERS) else ()
    return [kernel for item in inner for kernel in _kernels_in(item)]


def model_of(kernel: MCMCKernel) -> object:
    return getattr(kernel, "model", None)


def fresh(kernel: MCMCKernel) -> MCMCKernel:
    """A copy, with copies of its inner kernels, that shares the model and the data."""
    # HMCECS keeps its findings in a handler, which its inner kernel's partial holds.
    copied = MCMCKernel, Messenger, functools.partial, dict, *_CONTAINERS
    held = (x for inner in _kernels_in(kernel) for x in vars(inner).values())
    shared = [model_of(kernel), *(x for x in held if not isinstance(x, copied))]
    shared.append(getattr(kernel, "_potential_fn", None))
    result = copy.deepcopy(kernel, {id(x): x for x in shared})
    for inner in _kernels_in(result):
        if hasattr(inner, "_postprocess_fn") and model_of(inner) is not None:
            vars(inner)["_postprocess_fn"] = None  # SA would keep that of other data.
    return result


def findings(kernel: MCMCKernel) -> dict[str, object]:
    """What a copy has found out about the model, unless that holds a tracer."""
    found = {name: x for name, x in vars(kernel).items() if name in _FINDINGS}
    pending, model = list(found.values()), model_of(kernel)
    seen = {id(model): model}
    while pending:
        value = pending.pop()
        if isinstance(value, Tracer):
            return {}
        if id(value) not in seen:
            seen[id(value)] = value
            pending += (part.value for part in parts_of(value))
    return found
