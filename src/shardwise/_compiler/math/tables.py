"""Which function defines which primitive. A function has its primitive's name."""

from collections.abc import Callable
from typing import Any

from . import (
    bessel,
    bits,
    complex_arithmetic,
    complex_arrays,
    complex_functions,
    eigh,
    error_function,
    exponential,
    fourier,
    gamma,
    householder,
    incomplete,
    inverse_trigonometric,
    logarithm,
    lu,
    power,
    reductions,
    sorting,
    svd,
    triangular,
    tridiagonal,
    trigonometric,
    windows,
    zeta,
)

Definitions = dict[str, Callable[..., Any]]


def _named(module: Any, names: str) -> Definitions:
    return {name: getattr(module, name) for name in names.split()}


ELEMENTWISE = (
    _named(exponential, "exp exp2 expm1 exp2m1 logistic sinh cosh tanh")
    | _named(logarithm, "log log2 log1p log2p1 asinh acosh atanh")
    | _named(power, "pow rsqrt cbrt one_minus_square")
    | _named(trigonometric, "sin cos tan sinpi cospi tanpi")
    | _named(inverse_trigonometric, "asin acos atan atan2 asinpi acospi atanpi atan2pi")
    | _named(error_function, "erf erfc erf_inv")
    | _named(gamma, "lgamma digamma")
    | _named(zeta, "zeta polygamma")
    | _named(incomplete, "igamma igammac igamma_grad_a regularized_incomplete_beta")
    | _named(bessel, "bessel_i0e bessel_i1e")
    | _named(bits, "nextafter reduce_precision")
    | {"polynomial": power.power_series}
)

COMPLEX = (
    _named(complex_arithmetic, "add sub neg conj mul div sign")
    | _named(complex_arithmetic, "square integer_pow sqrt rsqrt")
    | _named(complex_functions, "exp exp2 expm1 logistic log log2 log1p pow")
    | _named(complex_functions, "sin cos tan asin acos atan atan2")
    | _named(complex_functions, "sinh cosh tanh asinh acosh atanh")
    | {
        "abs": complex_arithmetic.magnitude,
        "add_any": complex_arithmetic.add,
        "max": complex_arithmetic.maximum,
        "min": complex_arithmetic.minimum,
        "polynomial": power.power_series,
    }
)

COMPOUND = (
    _named(lu, "lu lu_pivots_to_permutation")
    | _named(triangular, "triangular_solve cholesky cholesky_update symmetric_product")
    | _named(tridiagonal, "tridiagonal_solve")
    | _named(householder, "qr geqrf householder_product ormqr")
    | _named(eigh, "eigh")
    | _named(svd, "svd")
    | _named(sorting, "sort top_k approx_top_k")
    | _named(reductions, "reduce cumlogsumexp")
    | _named(windows, "reduce_window reduce_window_sum reduce_window_max")
    | _named(windows, "reduce_window_min select_and_gather_add select_and_scatter_add")
    | _named(windows, "conv_general_dilated")
    | _named(fourier, "fft")
)

COMPLEX_COMPOUND = _named(
    complex_arrays, "dot_general reduce_sum reduce_prod reduce_max reduce_min"
) | _named(complex_arrays, "cumsum cumprod cummax cummin")
