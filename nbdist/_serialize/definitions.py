"""Functions and classes that no module can import, pickled by value.

cloudpickle alone would give each function a private copy of its globals, unshare closures, and overwrite the
methods of a class that comes home. Here a notebook function takes the receiver's `__main__` as its globals,
and a definition that the receiver already has is left as it is.
"""

import builtins
import importlib
import linecache
import marshal
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import cloudpickle

from .._base import sources
from .._compat import cloudpickles, library_recipes, python, recipes
from . import global_names

_NOTEBOOK = "notebook:"
_CACHED_FUNCTION: Any = type(lru_cache(len))
_FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_CLASS_CACHES = {"__dict__", "__weakref__", "_abc_impl", "__slotnames__", "__annotations__", "__annotations_cache__"}

_by_key: WeakValueDictionary[str, Any] = WeakValueDictionary()
_keys: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
displaced: dict[str, Any] = {}  # on a rank, what the notebook's patches have replaced
_unfilled: WeakSet[Any] = WeakSet()


def main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def is_definition(value: object) -> bool:
    """Whether `value` is a function or class that must travel by value."""
    if not issubclass(type(value), FunctionType | type):
        return False
    name = getattr(value, "__module__", None)
    found: Any = sys.modules.get(name) if isinstance(name, str) else None
    if found is None or name == "__main__" or name in cloudpickle.list_registry_pickle_by_value():
        return True
    for part in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    # A class that was not made by a class statement, such as NoneType, cannot be rebuilt.
    return found is not value and (not isinstance(value, type) or bool(value.__flags__ & 1 << 9))


def import_path(value: object) -> str | None:
    """The name that gives this module, class or function in any process."""
    if type(value) is ModuleType:
        return value.__name__
    if issubclass(type(value), FunctionType | type) and not is_definition(value):
        return f"{value.__module__}:{getattr(value, '__qualname__', '')}"
    return None


def identify(definition: Any, key: str) -> str:
    """Give a definition the key under which every process knows it, unless it has one."""
    if definition not in _keys:
        _keys[definition], _by_key[key] = key, definition
    return _keys[definition]


def submodules(values: Iterable[object], attributes: Iterable[str]) -> Iterator[str]:
    """The loaded submodules of these values that code with these attribute names may use."""
    for value in values:
        if issubclass(type(value), ModuleType):
            for attribute in attributes:
                if (name := f"{vars(value).get('__name__')}.{attribute}") in sys.modules:
                    yield name
                    yield from submodules([sys.modules[name]], attributes)


def import_all(names: Iterable[str]) -> None:
    for name in names:
        if name not in sys.modules:
            with suppress(ImportError):  # only a guess that the code uses it
                importlib.import_module(name)


def class_attributes(cls: type) -> dict[str, Any]:
    own = vars(cls).items()
    return {name: item for name, item in own if name not in _CLASS_CACHES and type(item) is not MemberDescriptorType}


def function_state(function: FunctionType, shares_globals: bool) -> dict[str, Any]:
    state = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
    state["__kwdefaults__"] = function.__kwdefaults__ and tuple(function.__kwdefaults__.items())
    state |= {"__code__": function.__code__, "attributes": tuple(vars(function).items())}
    if not shares_globals:
        scope, namespace = global_names.of_code(function.__code__), function.__globals__
        state["globals"] = tuple((name, namespace[name]) for name in sorted(scope.names) if name in namespace)
    return state


def set_function_state(function: FunctionType, state: dict[str, Any]) -> None:
    for name in (*_FUNCTION_FIELDS, "__code__"):
        setattr(function, name, dict(state[name]) if name == "__kwdefaults__" and state[name] else state[name])
    function.__dict__ = dict(state["attributes"])
    function.__globals__.update(state.get("globals", ()))


def cell_contents(cell: CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def set_cell(cell: CellType, contents: tuple[Any, ...]) -> None:
    if contents:
        cell.cell_contents = contents[0]
    else:
        del cell.cell_contents


def reduce_cache(value: Any) -> tuple[Any, ...] | None:
    """functools' caches, which pickle by name or hold a lock. Each process fills its own."""
    if type(value) is cached_property:
        return _make_cached_property, (value.func, value.attrname)
    if issubclass(type(value), _CACHED_FUNCTION) and value.__module__ == "__main__":
        return _make_cached_function, (value.__wrapped__, *value.cache_parameters().values())
    return None


def _make_cached_property(function: Callable[..., Any], name: str | None) -> Any:
    made = cached_property(function)
    made.attrname = name
    return made


def _make_cached_function(function: Callable[..., Any], maxsize: int | None, typed: bool) -> Any:
    return lru_cache(maxsize, typed)(function)


class Reducer:
    """Reduces the definitions of one pickle. `homeward` is true for one that goes to the notebook.

    With `carry_globals`, functions also fill the receiver's `__main__` with what they read. `stored` is true for one
    that a rank keeps for itself or its successor.
    """

    def __init__(self, homeward: bool, carry_globals: bool = False, stored: bool = False) -> None:
        self._homeward, self._carry_globals, self._stored = homeward or stored, carry_globals, stored
        self.met: list[Any] = []
        self._namespaces: dict[int, dict[str, Any]] = {}
        self._sources: dict[str, tuple[str, str, str] | None] = {}

    def reduce(self, value: Any, by_cloudpickle: Callable[[Any], Any]) -> Any:
        kind = type(value)
        if kind is CodeType:  # cloudpickle drops the file name, which tracebacks need
            return marshal.loads, (python.marshalled(value),)
        if kind is BuiltinFunctionType and type(home := value.__self__) is ModuleType:
            module = value.__module__ or home.__name__
            if getattr(sys.modules.get(module), value.__name__, value) is not value:  # a patch has taken its place
                return _displaced, (module, value.__name__)
        if kind is CellType:
            return _make_cell, (), cell_contents(value), None, None, set_cell
        if kind is FunctionType and is_definition(value):
            self.met.append(value)
            return recipes.of(value) or self._function(value)
        reduced = reduce_cache(value) or by_cloudpickle(value)
        if issubclass(kind, type) and (recipe := cloudpickles.class_recipe(value, reduced, not self._stored)):
            self.met.append(value)
            key = self._key(value)
            filling = (
                recipe.fill,
                recipe.state,
                library_recipes.members_states(value),
                self._stored or (self._homeward and not key.startswith(_NOTEBOOK)),
            )
            return _make_class, (key, recipe.make, recipe.arguments), filling, None, None, _fill_class
        return reduced

    def _function(self, function: FunctionType) -> tuple[Any, ...]:
        key = _keys.get(function) if self._homeward else self._key(function)
        # A function made on a rank takes its globals along: the notebook has other values, or none.
        shares = function.__globals__ is main_namespace() and (key is not None or self._stored)
        state, original = function_state(function, shares and not self._carry_globals), function.__globals__
        namespace = None
        if not shares:
            basics: dict[str, Any] = {
                name: original[name] for name in ("__name__", "__package__", "__file__") if name in original
            }
            namespace = self._namespaces.setdefault(id(original), basics)
        used = [value for _, value in state.get("globals", ())]
        used += [value for cell in function.__closure__ or () for value in cell_contents(cell)]
        imports = list(submodules(used, global_names.of_code(function.__code__).attributes))
        extras = (dict(function.__annotations__), imports, self._source(function.__code__.co_filename))
        arguments = (key, function.__code__, namespace, function.__closure__)
        return _make_function, arguments, (state, *extras), None, None, _fill_function

    def _key(self, definition: Any) -> str:
        return _keys.get(definition) or identify(definition, ("" if self._homeward else _NOTEBOOK) + uuid.uuid4().hex)

    def _source(self, filename: str) -> tuple[str, str, str] | None:
        if filename not in self._sources:
            name = sources.label(filename)
            self._sources[filename] = (filename, name, "".join(linecache.getlines(filename))) if name else None
        return self._sources[filename]


def _displaced(module: str, name: str) -> Any:
    return displaced.get(f"{module}.{name}") or getattr(importlib.import_module(module), name)


def _make_cell() -> CellType:
    return CellType()


def _make_function(
    key: str | None, code: CodeType, namespace: dict[str, Any] | None, closure: tuple[CellType, ...] | None
) -> Any:
    if key is not None and (known := _by_key.get(key)) is not None:
        return known
    namespace = main_namespace() if namespace is None else namespace
    namespace.setdefault("__builtins__", builtins)
    function = FunctionType(code, namespace, None, None, closure)
    _unfilled.add(function)
    if key is not None:
        identify(function, key)
    return function


def _fill_function(function: FunctionType, parts: tuple[Any, ...]) -> None:
    state, annotations, imports, source = parts
    if function in _unfilled:
        import_all(imports)
        set_function_state(function, state)
        function.__annotations__ = annotations
        if source and source[0] not in linecache.cache:
            sources.remember(*source)
        _unfilled.discard(function)


def _make_class(key: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> Any:
    if (cls := _by_key.get(key)) is None:
        _unfilled.add(cls := make(*arguments))
        identify(cls, key)
    return cls


def _fill_class(cls: type, parts: tuple[Any, ...]) -> None:
    fill, state, members, refill = parts
    if refill or cls in _unfilled:
        fill(cls, state)
        library_recipes.set_members_states(cls, members)
        _unfilled.discard(cls)
