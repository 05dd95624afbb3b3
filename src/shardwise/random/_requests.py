"""Give a sampler JAX's signature, checks and sharding rules, and compile it once."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Set
from typing import ParamSpec, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, NamedSharding, ShapeDtypeStruct

from shardwise import _compiler
from shardwise._compat import ShardingTypeError, key_generator, no_mesh
from shardwise._jaxpr.types import Params, avals_of, is_key

from ._draw import SMALL, Positions, draw, element_of, has_lanes, like
from ._variates.numbers import is_narrow

# What a sampler's docstring says of its values.
EQUAL = "The values are JAX's wherever JAX's distribution is right."
CLOSE = "The values agree with JAX's to rounding wherever its distribution is right."
OWN = "The distribution is the same, but the values are not JAX's."
# Unless a sampler says otherwise, its other parameters, but for its key, are arrays.
OPTIONS = frozenset(
    ("shape", "dtype", "axis", "replace", "mode", "method", "order", "out_sharding")
) | {"num_streams", "unroll"}

_P = ParamSpec("_P")
_Options = tuple[tuple[str, Hashable], ...]


@dataclasses.dataclass(frozen=True)
class Request:
    """A call of a sampler that JAX has accepted, with narrow floats made `float32`.

    JAX computes in the narrow type, from a uniform with as few as 128 values.

    Attributes:
        reference: JAX's sampler.
        arrays: The distribution's parameters, by name.
        options: The other arguments that were given, without `out_sharding`.
        result: The shape and dtype that JAX would return.
        final: The dtype that the result will be rounded to.
    """

    reference: Callable[..., Array]
    key: Array
    arrays: dict[str, Array]
    options: Params
    result: ShapeDtypeStruct
    final: np.dtype

    @property
    def dtype(self) -> np.dtype:
        """The `dtype` of a sampler of floats. Its parameters may promote the result."""
        return jax.dtypes.canonicalize_dtype(self.options.get("dtype", float))

    def floats(self, *names: str) -> list[Array]:
        """Some parameters, in the sampler's `dtype`."""
        return [self.arrays[name].astype(self.dtype) for name in names]

    def jax_sampler(self, **changes: object) -> Callable[..., Array]:
        """JAX's sampler as a function of `operands`, with some options changed."""

        def sampler(key: Array, *values: Array) -> Array:
            arrays = dict(zip(self.arrays, values))
            return self.reference(key, **arrays, **{**self.options, **changes})

        return sampler

    @property
    def operands(self) -> list[Array]:
        return [self.key, *self.arrays.values()]

    def by_jax(self) -> Array:
        """JAX's own draw."""
        return self.jax_sampler()(*self.operands)

    def by_jax_on_lanes(self) -> Array:
        """The same on lanes, for a sampler that treats each element by itself."""
        shape, size = self.result.shape, self.result.size
        if "order" in self.options or not has_lanes(self.key, shape) or size < SMALL:
            return self.by_jax()
        element = element_of(self.jax_sampler(shape=()), Positions(size))
        return draw(element, shape, self.operands)


Method = Callable[[Request], Array]


def sampler(
    reference: Callable[_P, Array],
    note: str,
    static: Callable[[Params], Set[str]] = lambda arguments: OPTIONS,
    check: Callable[[Params], None] = lambda arguments: None,
) -> Callable[[Method], Callable[_P, Array]]:
    """Turn a method of drawing into a function with the signature of `reference`.

    Of the arguments by name, `static` picks those that are not arrays, and `check`
    refuses bad values where they are known.
    """
    name, signature = reference.__name__, inspect.signature(reference)
    positional = [n for n, p in signature.parameters.items() if p.kind < p.KEYWORD_ONLY]
    optional = {n for n, p in signature.parameters.items() if p.default is None}

    def decorate(method: Method) -> Callable[_P, Array]:
        # The compiler's settings are an argument only so that JAX's cache sees them.
        def traced(key: Array, arrays: Params, options: _Options, _: object) -> Array:
            return _sample(reference, method, key, arrays, options)

        traced.__name__ = traced.__qualname__ = name
        # With the checks inside one `jit`, a repeated call costs less than JAX's.
        compiled = jax.jit(traced, static_argnums=(2, 3))

        @functools.wraps(reference, assigned=("__name__", "__qualname__"))
        def sample(*args: _P.args, **kwargs: _P.kwargs) -> Array:
            # `signature.bind` is too slow for every call, so it only words the errors.
            given: Params = dict(zip(positional, args), **kwargs)
            if len(given) != len(args) + len(kwargs) or "key" not in given:
                signature.bind(*args, **kwargs)
            key = _typed_key(name, given.pop("key"))
            given = {
                n: x for n, x in given.items() if x is not None or n not in optional
            }
            names = static(given)
            options = tuple((n, _hashable(x)) for n, x in given.items() if n in names)
            arrays = {n: x for n, x in given.items() if n not in names}
            result = compiled(key, arrays, options, _compiler.current_settings())
            check(given)  # Last, since it relies on JAX's checks of shapes and types.
            return result

        sample.__doc__ = f"`jax.random.{name}`. {note}"
        return sample

    return decorate


def _typed_key(sampler: str, key: Array) -> Array:
    """One key, typed or raw, as a typed key."""
    if not is_key(key):
        default = jax.random.key_dtype()
        words = key_generator(default).key_shape
        shape, dtype = getattr(key, "shape", ()), getattr(key, "dtype", None)
        if dtype != np.uint32 or shape[-len(words) :] != words:
            got = type(key).__name__ if dtype is None else f"{dtype}{list(shape)}"
            raise TypeError(
                f"`key` of `{sampler}` must be a typed key or a raw uint32"
                f"{list(words)} array, but got {got}. Make one with `random.key(seed)`."
            )
        if jax.config.jax_legacy_prng_key != "allow":  # pyright: ignore
            jax.random.key_data(key)  # JAX warns or raises, as the setting says.
        key = jax.random.wrap_key_data(key, dtype=default)
    if key.ndim:
        raise ValueError(
            f"`{sampler}` accepts a single key, but `key` is a batch of shape "
            f"{key.shape}. Map over the batch with `jax.vmap` or `shardwise.ensemble`."
        )
    return key


def _hashable(value: object) -> Hashable:
    if isinstance(value, (tuple, list)) and not isinstance(value, jax.P):
        return tuple(x if type(x) is int else _hashable(x) for x in value)
    if isinstance(value, (np.ndarray, Array)):
        return _hashable(value.tolist())
    return value


def _sample(
    reference: Callable[..., Array],
    method: Method,
    key: Array,
    arrays: Params,
    given: _Options,
) -> Array:
    options: Params = dict(given)
    out_sharding = options.pop("out_sharding", None)

    # JAX checks the call. The key is a stand-in, as JAX refuses some generators here.
    def checked(arrays: Params, **extra: object) -> Array:
        stand_in = jax.random.key(0, impl="threefry2x32")
        return reference(stand_in, **arrays, **(options | extra))

    with no_mesh():
        result = jax.eval_shape(checked, jax.tree.map(like, arrays))

    def run(key: Array, arrays: Params) -> Array:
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
        request = Request(
            reference, key, arrays, options | dtype, computed, result.dtype
        )
        # JAX has held the user's arguments to the user's settings already.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            drawn = method(request)
        return drawn if drawn.dtype == result.dtype else drawn.astype(result.dtype)

    target = _result_sharding(checked, result, key, arrays, out_sharding)
    if not target.mesh.explicit_axes:
        return run(key, arrays)
    # With Explicit axes made Auto, only the result's type needs a sharding rule.
    with jax.sharding.use_abstract_mesh(target.mesh.abstract_mesh):
        axes = target.mesh.explicit_axes
        on_auto = jax.sharding.auto_axes(run, axes=axes, out_sharding=target)
        return cast(Callable[..., Array], on_auto)(key, arrays)


def _result_sharding(
    checked: Callable[..., Array],
    result: ShapeDtypeStruct,
    key: Array,
    arrays: Params,
    out_sharding: object,
) -> NamedSharding:
    """The sharding in the result's type: JAX's choice, where it has a rule."""

    def jaxs(**extra: object) -> NamedSharding:
        traced = jax.make_jaxpr(functools.partial(checked, **extra))(arrays)
        return avals_of(traced.jaxpr.outvars)[0].sharding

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
    return NamedSharding(max(meshes, key=lambda mesh: not mesh.empty), jax.P())
