"""Which of a primitive's parameters an entry understands.

An entry reads the keyword-only parameters of its function, and `accepts` those
that it need not read. An equation with any other is left to XLA, so a parameter that a
later JAX adds is never dropped.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import get_args

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from shardwise._jaxpr.types import Params

from .unsupported import Unsupported

Function = Callable[..., object]
Test = Callable[[object, JaxprEqn], bool]
Accepted = Mapping[str, Test]


def harmless(*names: str, **tests: Test) -> Accepted:
    """Parameters that change no result: `names` always, the others if a test holds.

    A test may also limit the values of a parameter that is read.
    """
    return dict.fromkeys(names, lambda value, eqn: True) | tests


@cache
def _keywords(function: Function) -> dict[str, bool]:
    """The parameters that a function reads, and whether it needs each."""
    found: dict[str, bool] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            found[name] = parameter.default is parameter.empty
        elif parameter.kind is parameter.VAR_KEYWORD:  # Only `Unpack[...]` names any.
            for names in get_args(parameter.annotation):
                found |= dict.fromkeys(names.__annotations__, False)
    return found


def read_by(function: Function, params: Params) -> Params:
    """The parameters to call a function with."""
    keywords = _keywords(function)
    return {name: value for name, value in params.items() if name in keywords}


def check(eqn: JaxprEqn, function: Function, tests: Accepted) -> None:
    """Raises `Unsupported` unless each parameter is read, or passes its test."""
    keywords = _keywords(function)
    for name, value in eqn.params.items():
        if name not in tests and name not in keywords:
            raise Unsupported(f"lanes do not know its parameter `{name}`")
        if name in tests and not tests[name](value, eqn):
            has_text = type(value).__repr__ is not object.__repr__
            shown = value if has_text else f"{type(value).__name__}(...)"
            raise Unsupported(f"lanes do not have it with `{name}={shown}`")
    for name, needed in keywords.items():
        if needed and name not in eqn.params:
            raise Unsupported(f"it lacks the parameter `{name}`")


# Tests


def among(*values: object) -> Test:
    """One of `values`. Enums and primitives go by name, as not every JAX has each."""
    return lambda value, eqn: getattr(value, "name", value) in values


# HIGHEST asks for the best function that there is, and lanes have one. They cannot
# vouch for a `lax.Tolerance`.
ANY_ACCURACY_MODE = among(None, "DEFAULT", "HIGHEST")
ANY_ORDER = among(None, "unordered")

_PLAIN_ALGORITHMS: dict[object, np.dtype] = {
    lax.DotAlgorithmPreset.F32_F32_F32: np.dtype(np.float32),
    lax.DotAlgorithmPreset.F64_F64_F64: np.dtype(np.float64),
}


def in_own_precision(precision: object, eqn: JaxprEqn) -> bool:
    """Whether a product is to be taken in its operands' type, as a CPU usually does."""
    if isinstance(precision, tuple) and not isinstance(precision, lax.DotAlgorithm):
        return all(isinstance(side, lax.Precision) for side in precision)
    if precision in _PLAIN_ALGORITHMS:
        dtypes = {getattr(v.aval, "dtype", None) for v in (*eqn.invars, *eqn.outvars)}
        return dtypes == {_PLAIN_ALGORITHMS[precision]}
    return precision in (None, lax.DotAlgorithmPreset.DEFAULT, *lax.Precision)
