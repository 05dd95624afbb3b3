"""A digest of what a traced function computes, the same in every process.

It covers primitives, their wiring and parameters, types and constants. It leaves out
what cannot change a result: names, source lines, addresses and placement. Python that
was not traced cannot be covered, so it is reported instead.
"""

import dataclasses
import enum
import functools
import hashlib
import itertools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var

from shardwise import _compat, _generators
from shardwise._compat import ClosedJaxpr
from shardwise._jaxpr.control import CALLBACKS
from shardwise._jaxpr.hashing import DERIVATIVE_RULES, outline
from shardwise._jaxpr.nesting import opened
from shardwise._jaxpr.sources import is_known
from shardwise._regions import job_of

from ..serialise.leaves import as_bytes, to_host
from ..serialise.statics import PLACEMENT, text
from .callbacks import EFFECTS, is_a_librarys

# Parameters of equations that name, place or differentiate, but do not compute.
IGNORED_PARAMS = DERIVATIVE_RULES | {
    *("name", "policy", "ctx_mesh", "sharding", "out_sharding"),
    *("in_layouts", "in_shardings", "out_layouts", "out_shardings"),
}
# `computation` repeats a reduction's jaxpr, and `impl` the type of the key it makes.
_REDUNDANT_PARAMS = frozenset({"computation", "impl", "transpose_thunk"})
# Primitives of JAX whose work is done by code that no jaxpr shows.
_UNTRACED = {
    **dict.fromkeys(CALLBACKS, "a host callback"),
    "custom_vmap_call": "a custom_vmap rule",
    "ffi_call": "an FFI target",
}
# Settings that change draws without showing in a jaxpr.
_SETTINGS = ("jax_threefry_partitionable", "jax_random_seed_offset")
LIBRARIES = ("equinox", "jax", "jaxlib", "shardwise")

# A tag, and what identifies a value of that kind. A memoryview is hashed as it is.
Tagged: TypeAlias = tuple[str, Iterable[object]]


class Identity(NamedTuple):
    """What is known of a traced function.

    Attributes:
        digest: SHA-256 of the jaxpr and the values it closes over, in hexadecimal.
        unproven: What can change its results without changing the digest.
        generators: The generators that it uses, at any depth.
    """

    digest: str
    unproven: tuple[str, ...]
    generators: frozenset[str]


def identify(jaxpr: ClosedJaxpr) -> Identity:
    hasher = Hasher()
    digest = hasher.of_function(jaxpr)
    return Identity(digest, tuple(hasher.unproven), frozenset(hasher.generators))


class Hasher:
    """The `Sameness` across processes. Stores hold its digests: no tag may change."""

    def __init__(self) -> None:
        self.unproven: dict[str, None] = {}
        self.generators: set[str] = set()
        # Holding each value keeps its id from being reused by a temporary.
        self._seen: dict[int, tuple[object, bytes]] = {}

    def of_function(self, jaxpr: ClosedJaxpr) -> str:
        settings = [getattr(jax.config, name, None) for name in _SETTINGS]
        # Added only if set, so that it leaves the digests of format 1 as they were.
        if not getattr(jax.config, "jax_cpu_flush_subnormals", True):
            settings.append("with subnormals")
        return self._digest([settings, jaxpr]).hex()

    def equations(self, jaxpr: Jaxpr) -> list[JaxprEqn]:
        """All but prints, and what is computed only to be printed."""
        live, kept = set(map(id, jaxpr.outvars)), []
        for eqn in reversed(jaxpr.eqns):
            is_used = not live.isdisjoint(map(id, eqn.outvars))
            if is_used or (eqn.effects and eqn.primitive.name not in EFFECTS):
                live.update(map(id, eqn.invars))
                kept.append(eqn)
        return kept[::-1]

    def variables(self, variables: Sequence[Var]) -> str:
        return " ".join(self._type(var.aval) for var in variables)

    def literal(self, literal: Literal) -> object:
        return self._type(literal.aval), literal.val

    def equation(
        self, eqn: JaxprEqn, within: Jaxpr, operands: object, results: object
    ) -> Iterator[object]:
        yield eqn.primitive.name, operands, self._params(eqn, within), results
        if _compat.was_partitionable(eqn) != getattr(jax.config, _SETTINGS[0]):
            yield "the other Threefry"

    def _digest(self, value: object) -> bytes:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return hashlib.sha256(repr(value).encode()).digest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"cycle"
            tag, parts = self._tagged(value)
            state = hashlib.sha256(tag.encode())
            for part in parts:
                state.update(part if type(part) is memoryview else self._digest(part))
            self._seen[id(value)] = value, state.digest()
        return self._seen[id(value)][1]

    def _tagged(self, value: object) -> Tagged:
        match value:
            case Jaxpr() | ClosedJaxpr():
                consts = getattr(value, "consts", ())
                return "_jaxpr", itertools.chain(consts, outline(opened(value), self))
            case Tracer() | ShapedArray() | jax.ShapeDtypeStruct():
                return "_abstract", [self._type(getattr(value, "aval", value))]
            case np.ndarray() | np.generic() | jax.Array():
                return "_array", (self._type(value), as_bytes(to_host(value)).data)
            case enum.Enum() | np.dtype():
                return "_printed", [text(value)]
            case tuple() | list():
                return "_sequence", value
            case Mapping():
                return "_mapping", [(k, value[k]) for k in sorted(value, key=text)]
            case set() | frozenset():
                return "_set", sorted(value, key=text)
            case jax.tree_util.PyTreeDef():
                kind, data = value.node_data() or (None, None)
                name = getattr(kind, "__name__", None)
                return "_treedef", (name, data, value.children())
        return ("_nothing", ()) if isinstance(value, PLACEMENT) else self._other(value)

    def _other(self, value: object) -> Tagged:
        """No class's name or module counts here, so that sources can be rearranged."""
        if type(value) is object:  # A sentinel.
            return "_nothing", ()
        if isinstance(value, Primitive) and is_known(value):
            return "primitive", [value.name]
        if isinstance(value, type) and home(value) in ("builtins", "numpy", "jax"):
            return "type", [value.__name__]
        if isinstance(value, slice | range | types.EllipsisType):
            return "_printed", [text(value)]
        if home(type(value)) not in LIBRARIES or callable(value):
            name = getattr(value, "__name__", type(value).__name__)
            return "unproven", self._doubt(f"the Python object `{name}`")
        if dataclasses.is_dataclass(value):
            names = (field.name for field in dataclasses.fields(value))
            return "fields", [{name: getattr(value, name) for name in names}]
        slots = (getattr(kind, "__slots__", ()) for kind in type(value).__mro__)
        names = {*getattr(value, "__dict__", ())}.union(*slots) - {"__weakref__"}
        # A cached hash differs from one process to the next.
        fields = {x: getattr(value, x, None) for x in names if "hash" not in x}
        # A subclass of float, or an extension's type, shows its value only in print.
        return "fields", [fields, home(type(value)) == "shardwise" or text(value)]

    def _params(self, eqn: JaxprEqn, within: Jaxpr) -> object:
        name = eqn.primitive.name
        if job := job_of(eqn):  # What an inner ensemble means, however it is held.
            mapping = job.size, job.mapped, job.out_mapped, job.axis
            return job.jaxpr, mapping, job.backend
        if _is_its_lowering(eqn) and (f := _compat.lowering_function(eqn.primitive)):
            avals = [x.aval for x in eqn.invars]
            with eqn.ctx.manager:
                lowering = functools.partial(f, **eqn.params)
                return _compat.stage(lowering, avals, within.debug_info)
        if is_a_librarys(eqn):
            return getattr(_compat.callback_function(eqn), "__name__", None)
        if not is_known(eqn.primitive):
            self._doubt(f"the primitive `{name}`")
        elif name in _UNTRACED:
            self._doubt(_UNTRACED[name])
        elif name in ("rng_bit_generator", "rng_uniform"):
            self.generators.add(name)
        skipped = IGNORED_PARAMS | _REDUNDANT_PARAMS
        skipped |= {"callback", "rule"} if name in _UNTRACED else set()
        return {k: v for k, v in eqn.params.items() if k not in skipped}

    def _type(self, aval: object) -> str:
        dtype = getattr(aval, "dtype", "")
        if not isinstance(dtype, np.dtype | str) and _compat.is_key_dtype(dtype):
            name = _generators.name_of(dtype)
            self.generators.add(name)
            if not _is_jaxs_generator(dtype):
                self._doubt(f"the generator {name!r}")
        return f"{dtype}{getattr(aval, 'shape', '')}"

    def _doubt(self, what: str) -> list[str]:
        self.unproven[what] = None
        return [what]


def home(definition: object) -> str:
    """The package that defines a class or a function."""
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def _is_jaxs_generator(dtype: object) -> bool:
    generator = _compat.key_generator(dtype)
    is_listed = generator.name in _compat.jax_generators()
    return is_listed and home(generator.random_bits) == "jax"


def _is_its_lowering(eqn: JaxprEqn) -> bool:
    """Whether it holds Python, but a library's rules make it mean what it lowers to."""
    if eqn.primitive.name == "call_hi_primitive":
        return all(home(type(x)) == "jax" for x in eqn.params.values())
    # Under vmap, Equinox passes such a primitive to another as `prim`.
    solve = getattr(sys.modules.get("lineax._solve"), "linear_solve_p", False)
    return eqn.params.get("prim", eqn.primitive) is solve
