"""Identities of keys from a generator whose algebra is not known in advance.

With `unsafe_rbg`, `fold_in` commutes and undoes itself, and a registered generator may
have any such law. So each key gets two made-up values, and the generator itself derives
from them. Keys that agree in both are the same key, where one could agree by chance.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_context
from jax.extend.core import JaxprEqn

from shardwise import _generators
from shardwise._compat import key_generator, no_mesh
from shardwise._jaxpr.types import Atom, aval_of, is_key

from .identities import Ids, mix, positions

_COPIES = 2


def needs_witnesses(atom: Atom) -> bool:
    """Whether a jaxpr's variable holds keys of such a generator."""
    aval = atom.aval
    return is_key(aval) and _generators.name_of(aval) not in _generators.COUNTER_BASED


class Witnesses:
    """The made-up words of each key, and the key that has some words."""

    def __init__(self) -> None:
        self._words: dict[int, np.ndarray] = {}
        self._keys: dict[int, int] = {}

    def derive(self, eqn: JaxprEqn, keys: Ids, data: Ids | None = None) -> Ids:
        """The identities of the keys that a `split` or a `fold_in` returns."""
        aval = aval_of(eqn.outvars[0])
        dtype, shape = aval.dtype, aval.shape
        if data is not None:
            keys = np.broadcast_to(keys, shape)
        key_shape = key_generator(dtype).key_shape
        words = self._words_of(keys.ravel(), key_shape)

        def run(copy: int) -> np.ndarray:
            parents = jax.random.wrap_key_data(jnp.asarray(words[:, copy]), dtype=dtype)
            if data is None:
                split = lambda key: jax.random.split(key, tuple(eqn.params["shape"]))
                children = jax.vmap(split)(parents)
            else:
                # A known value is its own identity. Others differ between the copies.
                values = np.where(abs(data) < 2**33, data, data >> 32 * copy)
                values = np.broadcast_to(values, shape).ravel() if data.ndim else values
                fold = jax.vmap(jax.random.fold_in, (0, 0 if data.ndim else None))
                children = fold(parents, values.astype(np.uint32))
            return np.asarray(jax.random.key_data(children)).reshape(-1, *key_shape)

        with eval_context(), no_mesh():
            derived = np.stack([run(copy) for copy in range(_COPIES)], 1)
        return self._named(derived, _fingerprints(derived)).reshape(shape)

    def _words_of(self, keys: Ids, key_shape: tuple[int, ...]) -> np.ndarray:
        places = positions((_COPIES, *key_shape))
        words = mix(keys.reshape(-1, *[1] * places.ndim), places).astype(np.uint32)
        for row, key in enumerate(keys.tolist()):
            if key in self._words:
                words[row] = self._words[key]
        self._named(words, keys)
        return words

    def _named(self, words: np.ndarray, proposed: Ids) -> Ids:
        """The keys that have these words, which are new ones if none has yet."""
        pairs = zip(_fingerprints(words).tolist(), proposed.tolist())
        keys = [self._keys.setdefault(mark, key) for mark, key in pairs]
        self._words.update(zip(keys, words))
        return np.array(keys, np.int64)


def _fingerprints(words: np.ndarray) -> Ids:
    return mix(*words.reshape(len(words), -1).T)
