"""Give a sampler JAX's signature, checks and sharding rules, and compile it once."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Set
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np

from shardwise import _compiler
from shardwise._compat import ShardingTypeError, no_mesh

from ._draw import like
from ._floats import is_narrow
from ._keys import typed_key

# Unless a sampler says otherwise, its other parameters, but for its key, are arrays.
OPTIONS = frozenset(
    ("shape", "dtype", "axis", "replace", "mode", "method", "order", "out_sharding")
) | {"num_streams", "unroll"}

_P = ParamSpec("_P")


@dataclasses.dataclass(frozen=True)
class Call:
    """A call of a sampler that JAX has accepted, with narrow floats made `float32`.

    JAX computes in the narrow type, from a uniform with as few as 128 values.

    Attributes:
        reference: JAX's sampler.
        arrays: The distribution's parameters, by name.
        options: The other arguments that were given, without `out_sharding`.
        result: The shape and dtype that JAX would return.
        final: The dtype that the result will be rounded to.
    """

    reference: Callable[..., Any]
    key: jax.Array
    arrays: dict[str, Any]
    options: dict[str, Any]
    result: Any
    final: np.dtype

    @property
    def dtype(self) -> np.dtype:
        """The `dtype` of a sampler of floats. Its parameters may promote the result."""
        return jax.dtypes.canonicalize_dtype(self.options.get("dtype", float))

    def floats(self, *names: str) -> list[jax.Array]:
        """Some parameters, in the sampler's `dtype`."""
        return [self.arrays[name].astype(self.dtype) for name in names]

    def jax_sampler(self, **changes: Any) -> Callable[..., Any]:
        """JAX's sampler as a function of `operands`, with some options changed."""

        def sampler(key: Any, *values: Any) -> Any:
            arrays = dict(zip(self.arrays, values))
            return self.reference(key, **arrays, **(self.options | changes))

        return sampler

    @property
    def operands(self) -> list[Any]:
        return [self.key, *self.arrays.values()]

    def by_jax(self) -> Any:
        """JAX's own draw."""
        return self.jax_sampler()(*self.operands)


Method = Callable[[Call], Any]


def sampler(
    reference: Callable[_P, jax.Array],
    method: Method,
    note: str,
    static: Callable[[dict[str, Any]], Set[str]] = lambda arguments: OPTIONS,
    check: Callable[[dict[str, Any]], None] = lambda arguments: None,
) -> Callable[_P, jax.Array]:
    """A function with the signature of `reference`, which draws by `method`.

    Of the arguments by name, `static` picks those that are not arrays, and `check`
    refuses bad values where they are known.
    """
    name, signature = reference.__name__, inspect.signature(reference)
    positional = [n for n, p in signature.parameters.items() if p.kind < p.KEYWORD_ONLY]
    optional = {n for n, p in signature.parameters.items() if p.default is None}

    def traced(key: Any, arrays: Any, options: Any, settings: Any) -> Any:
        return _sample(reference, method, key, arrays, dict(options))

    traced.__name__ = traced.__qualname__ = name
    # With the checks inside one `jit`, a repeated call costs less than JAX's.
    compiled = jax.jit(traced, static_argnums=(2, 3))

    @functools.wraps(reference, assigned=("__name__", "__qualname__"))
    def sample(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(positional, args), **kwargs)
        if len(given) != len(args) + len(kwargs) or "key" not in given:
            signature.bind(*args, **kwargs)  # Raises the usual TypeError.
        key = typed_key(name, given.pop("key"))
        given = {n: x for n, x in given.items() if x is not None or n not in optional}
        names = static(given)
        options = tuple((n, _hashable(x)) for n, x in given.items() if n in names)
        arrays = {n: x for n, x in given.items() if n not in names}
        result = compiled(key, arrays, options, _compiler.current_settings())
        check(given)
        return result

    sample.__doc__ = f"`jax.random.{name}`. {note}"
    return sample


def _hashable(value: Any) -> Any:
    if isinstance(value, (tuple, list)) and not isinstance(value, jax.P):
        return tuple(x if type(x) is int else _hashable(x) for x in value)
    if isinstance(value, (np.ndarray, jax.Array)):
        return _hashable(value.tolist())
    return value


def _sample(
    reference: Any, method: Method, key: Any, arrays: Any, options: dict[str, Any]
) -> Any:
    out_sharding = options.pop("out_sharding", None)

    # JAX checks the call. The key is a stand-in, as JAX refuses some generators here.
    def checked(arrays: Any, **extra: Any) -> Any:
        stand_in = jax.random.key(0, impl="threefry2x32")
        return reference(stand_in, **arrays, **(options | extra))

    with no_mesh():
        result = jax.eval_shape(checked, jax.tree.map(like, arrays))

    def run(key: Any, arrays: Any) -> Any:
        arrays = {name: jnp.asarray(x) for name, x in arrays.items()}
        if not hasattr(result, "dtype"):  # Several streams of bits.
            return reference(key, **arrays, **options)
        wide = {
            n: x.astype(np.float32) for n, x in arrays.items() if is_narrow(x.dtype)
        }
        dtype = {"dtype": np.float32} if is_narrow(options.get("dtype", float)) else {}
        arrays, computed = arrays | wide, result
        if wide or dtype:
            with no_mesh(), jax.numpy_dtype_promotion("standard"):
                check = functools.partial(checked, **dtype)
                computed = jax.eval_shape(check, jax.tree.map(like, arrays))
        call = Call(reference, key, arrays, options | dtype, computed, result.dtype)
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            drawn = method(call)
        return drawn if drawn.dtype == result.dtype else drawn.astype(result.dtype)

    target = _result_sharding(checked, result, key, arrays, out_sharding)
    if not target.mesh.explicit_axes:
        return run(key, arrays)
    # With Explicit axes made Auto, only the result's type needs a sharding rule.
    with jax.sharding.use_abstract_mesh(target.mesh):
        axes = target.mesh.explicit_axes
        on_auto: Any = jax.sharding.auto_axes(run, axes=axes, out_sharding=target)
        return on_auto(key, arrays)


def _result_sharding(
    checked: Any, result: Any, key: Any, arrays: Any, out_sharding: Any
) -> Any:
    """The sharding in the result's type: JAX's choice, where it has a rule."""

    def jaxs(**extra: Any) -> Any:
        traced: Any = jax.make_jaxpr(functools.partial(checked, **extra))(arrays)
        return traced.out_avals[0].sharding

    if out_sharding is not None:
        return jaxs(out_sharding=out_sharding)
    avals = [jax.typeof(x) for x in jax.tree.leaves((key, arrays))]
    sharded = [aval for aval in avals if any(aval.sharding.spec)]
    if sharded:
        # The call is valid without a mesh, so an error means that JAX has no rule.
        with contextlib.suppress(ShardingTypeError, TypeError, ValueError):
            return jaxs()
    for aval in sharded:
        if aval.shape == result.shape[: aval.ndim]:
            return aval.sharding
    meshes = [jax.sharding.get_abstract_mesh(), *(a.sharding.mesh for a in avals)]
    return jax.NamedSharding(max(meshes, key=lambda mesh: not mesh.empty), jax.P())
