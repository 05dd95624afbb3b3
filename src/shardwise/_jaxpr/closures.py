"""Find and replace the explicitly sharded arrays that a function closes over.

Such an array keeps its sharding in its type, and JAX refuses to index it or scan
over it before a trace ever sees it. So the function is copied, with a plainly typed
value in the array's place. The original is never changed.
"""

import copy
import functools
import sysconfig
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .types import constrains_layout

_LIBRARIES = sysconfig.get_path("purelib"), sysconfig.get_path("stdlib")
_JITTED: Any = type(jax.jit(abs))


def captured_arrays(root: Any) -> list:
    """The arrays with a layout in their type that can be reached from `root`."""
    found = []
    _Copier(lambda array: found.append(array) or array).visit(root)
    return found


def substitute(root: Any, arrays: Sequence, replacements: Sequence) -> Any:
    """A copy of `root` that holds `replacements` where it held `arrays`."""
    table = dict(zip(map(id, arrays), replacements, strict=True))
    return _Copier(lambda array: table.get(id(array), array)).visit(root)


class _Copier:
    """Copies just those objects through which a replaced array is reached."""

    def __init__(self, replace: Callable):
        self._replace = replace
        self._done: dict[int, tuple[Any, Any]] = {}

    def visit(self, value: Any) -> Any:
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # A cycle keeps the original.
            self._done[id(value)] = value, self._copy(value)
        return self._done[id(value)][1]

    def _changed(self, named: dict) -> dict:
        visited = {name: self.visit(value) for name, value in named.items()}
        return {name: new for name, new in visited.items() if new is not named[name]}

    def _rebuilt(self, value: Any, parts: Sequence, build: Callable) -> Any:
        changes = self._changed(dict(enumerate(parts)))
        parts = [changes.get(index, part) for index, part in enumerate(parts)]
        return build(*parts) if changes else value

    def _copy(self, value: Any) -> Any:
        if isinstance(value, jax.Array):
            is_wanted = constrains_layout(jax.typeof(value))
            return self._replace(value) if is_wanted else value
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            parts = value.__func__, value.__self__
            return self._rebuilt(value, parts, types.MethodType)
        if isinstance(value, functools.partial):
            parts = value.func, value.args, value.keywords
            return self._rebuilt(value, parts, lambda f, a, k: type(value)(f, *a, **k))
        if type(value) is _JITTED:
            # Inside a trace, a jitted function means what it wraps.
            return self._rebuilt(value, [value.__wrapped__], lambda f: f)
        return self._container(value)

    def _container(self, value: Any) -> Any:
        try:
            leaves, tree = jax.tree.flatten(value)
        except (TypeError, ValueError):  # A dict whose keys cannot be sorted.
            return value
        if len(leaves) != 1 or leaves[0] is not value:
            return self._rebuilt(value, leaves, lambda *parts: tree.unflatten(parts))
        is_opaque = isinstance(value, type | types.ModuleType | jax.Ref)
        changes = {} if is_opaque else self._changed(_attributes(value))
        if changes:
            value = copy.copy(value)
            for name, new in changes.items():
                object.__setattr__(value, name, new)
        return value

    def _function(self, fn: types.FunctionType) -> types.FunctionType:
        cells = dict(enumerate(fn.__closure__ or ()))
        captured = self._changed({k: _contents(cell) for k, cell in cells.items()})
        cells.update({k: types.CellType(value) for k, value in captured.items()})
        is_library = fn.__code__.co_filename.startswith(_LIBRARIES)
        names = set() if is_library else _names(fn.__code__) & fn.__globals__.keys()
        shared = self._changed({name: fn.__globals__[name] for name in sorted(names)})
        defaults = self._changed(
            {"__defaults__": fn.__defaults__, "__kwdefaults__": fn.__kwdefaults__}
        )
        if not (captured or shared or defaults):
            return fn
        scope = fn.__globals__ | shared if shared else fn.__globals__
        new = types.FunctionType(fn.__code__, scope, closure=tuple(cells.values()))
        for name in ("__defaults__", "__kwdefaults__"):
            setattr(new, name, defaults.get(name, getattr(fn, name)))
        return functools.update_wrapper(new, fn)  # pyright: ignore[reportReturnType]


def _attributes(value: Any) -> dict:
    """What an object holds in its `__dict__` and its `__slots__`."""
    slots = {
        name: getattr(value, name)
        for cls in type(value).__mro__
        if "__slots__" in vars(cls)
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType) and hasattr(value, name)
    }
    return {**slots, **getattr(value, "__dict__", {})}


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not assigned yet.
        return None


def _names(code: types.CodeType) -> set[str]:
    """Every global name that code, or a function defined in it, might read."""
    inner = [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return set(code.co_names).union(*map(_names, inner))
