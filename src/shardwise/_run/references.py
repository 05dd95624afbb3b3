"""What a host callback refers to. It is not traced, so its digest has to look.

The user's own code is followed everywhere: into containers, objects, classes and
modules. An installed library is known by its code and constants, as its other globals
are caches that differ from one process to the next.
"""

import dis
import functools
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

# These wrap callbacks, and keep tracebacks beside them.
_PLUMBING = ("equinox", "jax", "jaxlib", "shardwise")
_CONSTANTS = (int, float, complex, str, tuple, np.ndarray, np.generic, jax.Array)
_STANDARD_LIBRARY = (os.path.dirname(os.__file__) + os.sep, "<frozen ")
_READS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")


def is_plumbing(definition: Any) -> bool:
    """Whether a function or a class belongs to JAX or to a layer on it."""
    return str(getattr(definition, "__module__", "")).partition(".")[0] in _PLUMBING


def constants(values: Iterable[Any]) -> list[Any]:
    """Without lists, dictionaries and the like."""

    def is_frozen(value: Any) -> bool:
        return getattr(getattr(value, "__dataclass_params__", None), "frozen", False)

    return [
        v for v in values if isinstance(v, _CONSTANTS) or callable(v) or is_frozen(v)
    ]


def of_instance(value: Any) -> Any:
    """What pickle would save of an object. Nothing is pickled."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # A lock, an open file or a ufunc, each with its own error.
        return getattr(value, "__name__", None), getattr(value, "__dict__", None)
    if isinstance(reduced, str):
        return reduced
    return [list(x) if isinstance(x, Iterator) else x for x in reduced[1:5]]


def _is_installed(file: str) -> bool:
    in_packages = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return bool(in_packages) or file.startswith(_STANDARD_LIBRARY)


def _is_own(module: Any) -> bool:
    name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None)
    if name.partition(".")[0] in _PLUMBING:
        return False
    return name == "__main__" or (file is not None and not _is_installed(file))


def _function(value: types.FunctionType) -> Iterable[Any]:
    code = value.__code__
    held = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    cells = (cell for cell in value.__closure__ or () if cell != types.CellType())
    held += [cell.cell_contents for cell in cells]
    named = [value.__globals__.get(name) for name in _names(code, _READS_GLOBAL)]
    if is_plumbing(value) or _is_installed(code.co_filename):
        # Following functions into other modules would hash whole libraries.
        home = value.__module__
        near = (x for x in named if not callable(x) or _module_name(x) == home)
        return code, constants(held) if is_plumbing(value) else held, constants(near)
    attributes = _names(code, ("LOAD_ATTR", "LOAD_METHOD"))
    return code, held, named, list(_within_modules([*held, *named], attributes))


def _module_name(value: Any) -> str | None:
    return getattr(value, "__module__", None)


def _names(code: types.CodeType, operations: tuple[str, ...]) -> list[str]:
    """The names that some operations take, in this code and the code nested in it."""
    names = [i.argval for i in dis.get_instructions(code) if i.opname in operations]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names += _names(inner, operations)
    return list(dict.fromkeys(names))


def _within_modules(values: list[Any], attributes: list[str]) -> Iterator[Any]:
    """What `config.RATE` or `package.config.RATE` may stand for."""
    seen = set()
    while values:
        module = values.pop()
        if isinstance(module, types.ModuleType) and _is_own(module):
            found = [
                vars(module).get(name) for name in attributes if module not in seen
            ]
            seen.add(module)
            values += found
            yield found


def _class(value: type) -> Iterable[Any]:
    if not _is_own(sys.modules.get(value.__module__)):
        return [value.__name__]
    # Python's own entries hold line numbers, documentation and caches.
    members = {
        name: x
        for name, x in vars(value).items()
        if isinstance(x, types.FunctionType) or not name.startswith(("__", "_abc_"))
    }
    return value.__name__, members, value.__bases__


def _module(value: types.ModuleType) -> Iterable[Any]:
    return [value.__name__]


def _partial(value: functools.partial[Any]) -> Iterable[Any]:
    if is_plumbing(value.func):
        return value.func, constants([*value.args, *value.keywords.values()])
    return value.func, value.args, value.keywords


def _method(value: Any) -> Iterable[Any]:
    return getattr(value, "__func__", None) or value.__name__, value.__self__


def _descriptor(value: Any) -> Iterable[Any]:
    return [getattr(value, name, None) for name in ("fget", "func", "__func__")]


def _code(value: types.CodeType) -> Iterable[Any]:
    return value.co_code, value.co_consts, value.co_names


# Each rule lists the parts that identify a value.
RULES: list[tuple[Any, Callable[[Any], Iterable[Any]]]] = [
    (type, _class),
    (types.ModuleType, _module),
    (functools.partial, _partial),
    ((types.MethodType, types.BuiltinMethodType), _method),
    ((property, functools.cached_property, classmethod, staticmethod), _descriptor),
    (types.CodeType, _code),
    (types.FunctionType, _function),
]
