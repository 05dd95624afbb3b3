"""How first-order primitives move, compute and derive identities."""

from collections.abc import Callable, Sequence

import numpy as np
from jax.extend.core import JaxprEqn

from shardwise import _compat, _generators
from shardwise._jaxpr.types import aval_of, avals_of, is_key

from . import identities
from .identities import Ids, Numbering, digest, is_known, mix

# A rule takes an equation and its operands' identities. It gives the results', or
# None where it cannot tell.
Rule = Callable[..., Ids | list[Ids] | None]

_FOLD, _SPLIT = digest("fold_in"), digest("split")


def _shape(eqn: JaxprEqn) -> tuple[int, ...]:
    return aval_of(eqn.outvars[0]).shape


def _dtype(eqn: JaxprEqn) -> np.dtype:
    return aval_of(eqn.outvars[0]).dtype


def _broadcast(eqn: JaxprEqn, x: Ids) -> Ids:
    sizes = dict(zip(eqn.params["broadcast_dimensions"], x.shape))
    shape = _shape(eqn)
    return np.broadcast_to(
        x.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape
    )


def _iota(eqn: JaxprEqn) -> Ids:
    shape = _shape(eqn)
    return np.broadcast_to(
        np.indices(shape, sparse=True)[eqn.params["dimension"]], shape
    )


def _reshape(eqn: JaxprEqn, x: Ids) -> Ids:
    order = eqn.params["dimensions"]
    return (x if order is None else x.transpose(order)).reshape(_shape(eqn))


def _slice(eqn: JaxprEqn, x: Ids) -> Ids:
    p = eqn.params
    strides = p["strides"] or (1,) * x.ndim
    return x[tuple(map(slice, p["start_indices"], p["limit_indices"], strides))]


def _window(x: Ids, starts: Sequence[Ids], sizes: Sequence[int]) -> tuple[slice, ...]:
    firsts = [np.clip(s, 0, n - size) for s, n, size in zip(starts, x.shape, sizes)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes))


def _dynamic_slice(eqn: JaxprEqn, x: Ids, *starts: Ids) -> Ids | None:
    known = all(map(is_known, starts))
    return x[_window(x, starts, _shape(eqn))] if known else None


def _dynamic_update(eqn: JaxprEqn, x: Ids, update: Ids, *starts: Ids) -> Ids | None:
    if not all(map(is_known, starts)):
        return None
    x = x.copy()
    x[_window(x, starts, update.shape)] = update
    return x


def _gather(eqn: JaxprEqn, x: Ids, indices: Ids) -> Ids | None:
    """Whole rows taken along the first axis, which is how keys are indexed."""
    numbers, shape = eqn.params["dimension_numbers"], _shape(eqn)
    takes_rows = (
        numbers.start_index_map == numbers.collapsed_slice_dims == (0,)
        and numbers.offset_dims == tuple(range(indices.ndim - 1, len(shape)))
        and tuple(eqn.params["slice_sizes"]) == (1, *x.shape[1:])
    )
    if not (takes_rows and is_known(indices)):
        return None
    return np.take(x, indices[..., 0], axis=0, mode="clip")


def _select(eqn: JaxprEqn, which: Ids, *cases: Ids) -> Ids:
    if is_known(which):
        return np.choose(which, cases, mode="clip")
    agree = np.all([case == cases[0] for case in cases], axis=0)
    return np.where(agree, cases[0], mix(which, *cases))


def _convert(eqn: JaxprEqn, x: Ids) -> Ids:
    if is_known(x):
        return x.astype(_dtype(eqn))
    # A key takes 32 bits of its data, so only a narrower cast makes it another value.
    return x if _dtype(eqn).itemsize >= 4 else mix(digest(str(_dtype(eqn))), x)


def _arithmetic(function: Callable[..., Ids]) -> Rule:
    def rule(eqn: JaxprEqn, *args: Ids) -> Ids:
        if not all(map(is_known, args)):
            return mix(digest(eqn.primitive.name), *args)
        with np.errstate(all="ignore"):
            return np.asarray(function(*args)).astype(np.int64).astype(_dtype(eqn))

    return rule


def _not(eqn: JaxprEqn, x: Ids) -> Ids | None:
    return ~x.astype(_dtype(eqn)) if is_known(x) else None


def _split_keys(eqn: JaxprEqn, keys: Ids) -> Ids:
    shape = tuple(eqn.params["shape"])
    # Where `split(key)[i]` is the very key that `fold_in(key, i)` gives, say so.
    name = _generators.name_of(_dtype(eqn))
    folds = name != "threefry2x32" or _compat.was_partitionable(eqn)
    kind = _FOLD if folds else mix(_SPLIT, digest(str(shape)))
    parents = keys.reshape(keys.shape + (1,) * len(shape))
    return mix(kind, parents, identities.positions(shape))


_UNCHANGED = (
    *("copy", "stop_gradient", "name", "device_put", "optimization_barrier"),
    *("sharding_constraint", "reshard", "mesh_cast", "pvary", "nonbatchable"),
)

_ARITHMETIC: dict[str, Callable[..., Ids]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda x, y: (x - np.fmod(x, y)) // y,
    "rem": np.fmod,
    "neg": np.negative,
    "sign": np.sign,
    "min": np.minimum,
    "max": np.maximum,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}

RULES: dict[str, Rule] = {
    **dict.fromkeys(_UNCHANGED, lambda eqn, *xs: list(xs)),
    **{name: _arithmetic(function) for name, function in _ARITHMETIC.items()},
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda eqn, *xs: np.concatenate(xs, eqn.params["dimension"]),
    "convert_element_type": _convert,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "iota": _iota,
    "not": _not,
    "reshape": _reshape,
    "rev": lambda eqn, x: np.flip(x, eqn.params["dimensions"]),
    "select_n": _select,
    "slice": _slice,
    "split": lambda eqn, x: np.split(
        x, np.cumsum(eqn.params["sizes"])[:-1], eqn.params["axis"]
    ),
    "squeeze": lambda eqn, x: x.reshape(_shape(eqn)),
    "stack": lambda eqn, *xs: np.stack(xs, eqn.params["axis"]),
    "tile": lambda eqn, x: np.tile(x, eqn.params["reps"]),
    "transpose": lambda eqn, x: x.transpose(eqn.params["permutation"]),
    "unstack": lambda eqn, x: list(np.moveaxis(x, eqn.params["axis"], 0)),
    "random_fold_in": lambda eqn, keys, data: mix(_FOLD, keys, data),
    "random_seed": lambda eqn, seeds: mix(digest(str(_dtype(eqn))), seeds),
    "random_split": _split_keys,
    "random_unwrap": lambda eqn, keys: identities.unwrap(keys, _shape(eqn)),
    "random_wrap": lambda eqn, words: identities.wrap(words, _shape(eqn)),
}


def apply(eqn: JaxprEqn, args: list[Numbering]) -> list[Numbering]:
    """The results of an equation that has no effects and no sub-jaxprs."""
    avals = avals_of(eqn.outvars)
    name = eqn.primitive.name
    followed = all(x.followed for x in args) and all(map(identities.is_followed, avals))
    if followed and name in RULES:
        results = RULES[name](eqn, *(x.ids for x in args))
        if results is not None:
            results = results if isinstance(results, list) else [results]
            return [Numbering.of(ids) for ids in results]
    if name in _UNCHANGED or _passes_a_key(eqn):
        return args
    origin = mix(digest(f"{name}{eqn.params}"), *(x.whole() for x in args))
    return [Numbering.opaque(mix(origin, i), aval) for i, aval in enumerate(avals)]


def _passes_a_key(eqn: JaxprEqn) -> bool:
    """Libraries mark values with identity primitives that no table can list."""
    if eqn.primitive.name in RULES or not len(eqn.invars) == len(eqn.outvars) == 1:
        return False
    before = aval_of(eqn.invars[0])
    return is_key(before) and (before.shape, before.dtype) == (_shape(eqn), _dtype(eqn))
