"""Which function defines which primitive. A function has its primitive's name."""

import functools
from collections.abc import Callable
from typing import Any

from . import (
    bits,
    error_function,
    exponential,
    gamma,
    inverse_trigonometric,
    logarithm,
    lu,
    power,
    sorting,
    triangular,
    trigonometric,
)

Definitions = dict[str, Callable[..., Any]]


def _named(module: Any, names: str) -> Definitions:
    return {name: getattr(module, name) for name in names.split()}


def _at_one_accuracy(definitions: Definitions) -> Definitions:
    """Accept and ignore the `accuracy` parameter, as XLA does on a CPU."""

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def definition(*operands: Any, accuracy: Any = None, **params: Any) -> Any:
            return function(*operands, **params)

        return definition

    return {name: wrap(function) for name, function in definitions.items()}


ELEMENTWISE = _at_one_accuracy(
    _named(exponential, "exp exp2 expm1 exp2m1 logistic sinh cosh tanh")
    | _named(logarithm, "log log2 log1p log2p1 asinh acosh atanh")
    | _named(power, "pow rsqrt cbrt one_minus_square")
    | _named(trigonometric, "sin cos tan sinpi cospi tanpi")
    | _named(inverse_trigonometric, "asin acos atan atan2 asinpi acospi atanpi atan2pi")
    | _named(error_function, "erf erfc erf_inv")
    | _named(gamma, "lgamma digamma")
    | _named(bits, "nextafter reduce_precision mulhi")
)

COMPLEX: Definitions = {}

COMPOUND = (
    _named(lu, "lu lu_pivots_to_permutation")
    | _named(triangular, "triangular_solve cholesky")
    | _named(sorting, "sort top_k")
)

COMPLEX_COMPOUND: Definitions = {}
