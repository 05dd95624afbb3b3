"""JAX's private names and version differences. No other module may touch either."""

import importlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

if not (0, 10, 2) <= jax.__version_info__ < (0, 13):
    _problem = (
        f"shardwise supports JAX 0.10.2 to 0.12, but JAX {jax.__version__} is installed"
        '.\nInstall a supported one with: pip install "jax>=0.10.2,<0.13"'
    )
    if jax.__version_info__ < (0, 10, 2):
        raise ImportError(_problem)
    warnings.warn(_problem, stacklevel=2)  # A later release may still work.

from jax._src import source_info_util
from jax._src.interpreters import mlir
from jax.extend import core

# Jaxprs


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, list[Any]]:
    """A jaxpr, closed or not, as an open jaxpr and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carries."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def user_frames(eqn: core.JaxprEqn) -> list[Any]:
    """The frames outside JAX that made an equation, innermost first."""
    return list(source_info_util.user_frames(eqn.source_info.traceback))


def _unsharded_gamma(key: Any, a: Any, *, log_space: bool, **_: Any) -> Any:
    samplers: Any = importlib.import_module("jax._src.random.core")
    return samplers._gamma_impl_local(key, a, log_space=log_space, use_vmap=True)


def _unsharded_poisson(key: Any, rate: Any, *, dtype: Any, **_: Any) -> Any:
    samplers: Any = importlib.import_module("jax._src.random.core")
    return samplers._poisson_impl_local(key, rate, dtype=dtype)


# JAX 0.12 wraps these functions in lowerings that first deal with sharding.
_UNSHARDED = {
    "_random_gamma_lowering": _unsharded_gamma,
    "_random_poisson_lowering": _unsharded_poisson,
    "_gamma_grad_lowering": jax.lax.random_gamma_grad,
}


def lowering_function(primitive: core.Primitive) -> Callable[..., Any] | None:
    """The JAX function by which a primitive is lowered for the CPU, if there is one."""
    if primitive.name == "call_hi_primitive":  # JAX 0.12 expands these before lowering.
        return primitive.to_lojax
    on_cpu = mlir._platform_specific_lowerings["cpu"].get(primitive)
    entry = on_cpu or mlir._lowerings.get(primitive)
    rule: Any = getattr(entry, "rule", entry)
    if not getattr(rule, "__qualname__", "").startswith("lower_fun."):
        return _UNSHARDED.get(getattr(getattr(rule, "func", rule), "__name__", ""))
    cells = dict(zip(rule.__code__.co_freevars, rule.__closure__))
    return cells["fun"].cell_contents


def callback_function(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
    """The user's function behind a `pure_callback` equation."""
    return getattr(eqn.params["callback"], "callback_func", None)


# Keys


def is_key_dtype(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def key_generator(dtype: Any) -> Any:
    """A key dtype's generator: `name`, `key_shape`, `split` and so on."""
    return dtype._impl


def generator_bits(
    generator: Any, words: Any, width: int, shape: tuple[int, ...], streams: int
) -> Any:
    """What `random_bits` returns for one key. Only JAX 0.12 has several streams."""
    if streams == 1:
        return generator.random_bits(words, width, shape)
    prng: Any = importlib.import_module("jax._src.random.prng")
    return prng.random_bits_impl_base(
        generator, words, 0, bit_width=width, shape=shape, num_streams=streams
    )


def gamma_draws(key: Any, a: Any, *, log_space: bool, **_: Any) -> Any:
    """What `random_gamma` returns, by a loop over the elements."""
    module: Any = importlib.import_module("jax._src.random.core")
    draw = getattr(module, "_gamma_impl_local", None) or module._gamma_impl
    return draw(key, a, log_space=log_space, use_vmap=False)


def poisson_draws(key: Any, rate: Any, *, dtype: Any, **_: Any) -> Any:
    """What `random_poisson` returns. Only JAX 0.12 has it as a primitive."""
    module: Any = importlib.import_module("jax._src.random.core")
    return module._poisson_impl_local(key, rate, dtype=dtype)


def key_words(keys: Any) -> np.ndarray:
    """The words of concrete keys, even while a trace is in progress."""
    return np.asarray(keys._base_array)
