"""JAX's private names, and its version differences, that ensembles need."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import checkify as _checkify
from jax._src import config as _config
from jax._src import mesh as _mesh
from jax._src import sharding_impls as _sharding_impls
from jax._src import source_info_util as _source_info_util
from jax._src import traceback_util as _traceback_util
from jax._src.array import ArrayImpl as ArrayImpl
from jax._src.core import NamedAxisEffect as NamedAxisEffect
from jax._src.core import auto_insert_reshard as auto_insert_reshard
from jax._src.core import custom_typechecks as custom_typechecks
from jax._src.core import extend_axis_env_nd as extend_axis_env_nd
from jax._src.core import trace_state_clean as trace_state_clean
from jax._src.dispatch import apply_primitive as apply_primitive
from jax._src.interpreters.ad import backward_pass as backward_pass
from jax._src.interpreters.ad import jvp_jaxpr as jvp_jaxpr
from jax._src.interpreters.partial_eval import (
    partial_eval_jaxpr_nounits as partial_eval_jaxpr_nounits,
)
from jax._src.traceback_util import api_boundary as api_boundary
from jax._src.util import weakref_lru_cache as weakref_lru_cache


def scan_counts(eqn: Any) -> tuple[int, int]:
    """How many operands of a `scan` equation are constants, and how many carried."""
    if "ft_in" not in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].update(eqn.invars).unpack()
    return len(list(consts)), len(list(carry))


@contextlib.contextmanager
def no_mesh() -> Iterator[None]:
    """Trace as though no mesh had ever been set."""
    with (
        jax.sharding.use_abstract_mesh(_mesh.empty_abstract_mesh),
        _sharding_impls._internal_use_concrete_mesh(_mesh.empty_concrete_mesh),
        _config._check_vma(False),
    ):
        yield


def hide_frames(folder: str) -> None:
    """Leave a folder's frames out of tracebacks and source lines, as JAX's own are."""
    _traceback_util.register_exclusion(folder)
    _source_info_util.register_exclusion(folder)


def checkify_through(primitive: Any, expansion: Callable[..., Any]) -> None:
    """Have `checkify` check `expansion(*operands, **params)`, a closed jaxpr."""
    contexts = int(hasattr(_checkify, "CheckifyContext"))

    def rule(*args: Any, **params: Any) -> Any:
        context, (error, enabled, *operands) = args[:contexts], args[contexts:]
        jaxpr = expansion(*operands, **params)
        check: Any = _checkify.checkify_jaxpr
        return check(*context, jaxpr, enabled, error, *operands)

    _checkify.error_checks[primitive] = rule


def array_types() -> frozenset[type]:
    """The classes of concrete arrays of numbers and of keys."""
    try:
        from jax._src.random.prng import PRNGKeyArray  # pyright: ignore
    except ImportError:
        from jax._src.prng import PRNGKeyArray  # pyright: ignore
    return frozenset({ArrayImpl, PRNGKeyArray})
