"""Give a sampler JAX's signature, checks and sharding rules, and compile it once."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from shardwise import _lanes
from shardwise._compat_rand import no_mesh
from shardwise.random._draw import like
from shardwise.random._keys import typed_key

# Every other parameter of a sampler, but its key, is an array.
_STATIC = (
    *("shape", "dtype", "axis", "replace", "mode", "method", "num_streams", "unroll"),
    "out_sharding",
)


@dataclasses.dataclass(frozen=True)
class Call:
    """A call of a sampler that JAX has accepted.

    Attributes:
        reference: JAX's sampler.
        arrays: The distribution's parameters, by name.
        options: The other arguments that were given, without `out_sharding`.
        result: The shape and dtype that JAX would return.
    """

    reference: Callable[..., Any]
    key: jax.Array
    arrays: dict[str, Any]
    options: dict[str, Any]
    result: Any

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


def sampler(reference: Callable[..., Any], method: Method, note: str) -> Any:
    """A function with the signature of `reference`, which draws by `method`."""
    name, signature = reference.__name__, inspect.signature(reference)
    positional = [n for n, p in signature.parameters.items() if p.kind < p.KEYWORD_ONLY]

    def traced(key: Any, arrays: Any, options: Any, settings: Any) -> Any:
        return _sample(reference, method, key, arrays, dict(options))

    traced.__name__ = traced.__qualname__ = name
    # With the checks inside one `jit`, a repeated call costs less than JAX's.
    compiled = jax.jit(traced, static_argnums=(2, 3))

    @functools.wraps(reference, assigned=("__name__", "__qualname__"))
    def sample(*args: Any, **kwargs: Any) -> Any:
        arrays = dict(zip(positional, args), **kwargs)
        if len(arrays) != len(args) + len(kwargs) or "key" not in arrays:
            signature.bind(*args, **kwargs)  # Raises the usual TypeError.
        key = typed_key(name, arrays.pop("key"))
        options = tuple((n, _hashable(arrays.pop(n))) for n in _STATIC if n in arrays)
        if any(isinstance(value, Tracer) for _, value in options):
            return reference(*args, **kwargs)  # JAX explains what must be static.
        return compiled(key, arrays, options, _lanes.current_settings())

    sample.__doc__ = f"`jax.random.{name}`, on SIMD lanes. {note}"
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
        return reference(stand_in, **arrays, **options, **extra)

    with no_mesh():
        result = jax.eval_shape(checked, jax.tree.map(like, arrays))

    def run(key: Any, arrays: Any) -> Any:
        return method(Call(reference, key, arrays, options, result))

    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves((key, arrays))]
    if out_sharding is not None or any(any(s.spec) for s in shardings):
        extra = {} if out_sharding is None else {"out_sharding": out_sharding}
        typed: Any = jax.make_jaxpr(functools.partial(checked, **extra))(arrays)
        target = typed.out_avals[0].sharding
    else:
        meshes = [jax.sharding.get_abstract_mesh(), *(s.mesh for s in shardings)]
        mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        target = jax.NamedSharding(mesh, jax.P())
    if not target.mesh.explicit_axes:
        return run(key, arrays)
    # With Explicit axes made Auto, only the result's type needs a sharding rule.
    with jax.sharding.use_abstract_mesh(target.mesh):
        return jax.sharding.auto_axes(
            run, axes=target.mesh.explicit_axes, out_sharding=out_sharding or target
        )(key, arrays)
