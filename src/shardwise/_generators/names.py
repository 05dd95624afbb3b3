"""Names of generators: JAX's own, and those that users register."""

from collections.abc import Hashable

from shardwise._compat import is_key_dtype, jax_generators, key_generator

_REGISTERED: dict[str, Hashable] = {}


def names() -> tuple[str, ...]:
    """Every name that `resolve` knows."""
    return (*sorted(jax_generators()), *_REGISTERED)


def add(name: str, impl: Hashable) -> None:
    """Make `name` resolve to the result of `jax.extend.random.define_prng_impl`."""
    if name in names():
        raise ValueError(
            f"A generator named {name!r} exists already. Keys and stores refer to a "
            "generator by its name, so choose another."
        )
    _REGISTERED[name] = impl


def resolve(name: str) -> Hashable:
    """The `impl` to give to `jax.random.key` or `jax.random.wrap_key_data`."""
    if name not in names():
        raise ValueError(
            f"Unknown generator {name!r}. The known ones are {', '.join(names())}. "
            "To add your own, call `shardwise.random.register` first."
        )
    return _REGISTERED.get(name, name)


def name_of(key: object) -> str:
    """The name of the generator of a typed key, or of a key dtype."""
    dtype = getattr(key, "dtype", key)
    if not is_key_dtype(dtype):
        raise TypeError(f"Expected a typed key, but got a value of dtype {dtype}.")
    return key_generator(dtype).name
