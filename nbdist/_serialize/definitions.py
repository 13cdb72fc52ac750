"""Functions and classes that no module can import, pickled by value.

cloudpickle alone would give each function a private copy of its globals, unshare closures, and overwrite the
methods of a class that comes home. Here a notebook function takes the receiver's `__main__` as its globals,
and a definition that the receiver already has is left as it is.

Saved folders name this module's `_make_*`, `_fill_*` and `_refill_*` functions, `_displaced` and `set_cell`. Their
names and arguments must not change.
"""

import builtins
import enum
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

_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE

# A definition has the same key in every process, which is how a receiver knows that it has it already.
_by_key: WeakValueDictionary[str, Any] = WeakValueDictionary()
_keys: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
displaced: dict[str, Any] = {}  # on a rank, what the notebook's patches have replaced
_unfilled: WeakSet[Any] = WeakSet()  # the definitions that unpickling has made, and not yet given their state


def main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def is_definition(value: object) -> bool:
    """Whether `value` is a function or class that must travel by value."""
    if not issubclass(type(value), FunctionType | type):
        return False
    name = getattr(value, "__module__", None)
    found: Any = sys.modules.get(name) if isinstance(name, str) else None
    if found is None or name == "__main__" or _travels_by_value(str(name)):
        return True
    for part in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    if found is value:
        return False
    # A class that was not made by a class statement, such as NoneType, cannot be rebuilt.
    return not isinstance(value, type) or bool(value.__flags__ & _HEAP_TYPE)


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
    """Return a class's own attributes, without the caches and slot descriptors that Python makes for it."""
    attributes = {}
    for name, item in vars(cls).items():
        if name not in _CLASS_CACHES and type(item) is not MemberDescriptorType:
            attributes[name] = item
    return attributes


def function_state(function: FunctionType, shares_globals: bool) -> dict[str, Any]:
    """Return all of a function but its closure. Unless it `shares_globals` with the receiver, add those it reads."""
    state = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
    state["__kwdefaults__"] = function.__kwdefaults__ and tuple(function.__kwdefaults__.items())
    state |= {"__code__": function.__code__, "attributes": tuple(vars(function).items())}
    if not shares_globals:
        scope = global_names.of_code(function.__code__)
        namespace = function.__globals__
        state["globals"] = tuple((name, namespace[name]) for name in sorted(scope.names) if name in namespace)
    return state


def set_function_state(function: FunctionType, state: dict[str, Any]) -> None:
    for name in (*_FUNCTION_FIELDS, "__code__"):
        value = state[name]
        if name == "__kwdefaults__" and value:
            value = dict(value)
        setattr(function, name, value)
    function.__dict__ = dict(state["attributes"])
    function.__globals__.update(state.get("globals", ()))


def cell_contents(cell: CellType) -> tuple[Any, ...]:
    """Return the value in a closure's cell as a tuple, which is empty if the cell is."""
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def set_cell(cell: CellType, contents: tuple[Any, ...]) -> None:
    if contents:
        cell.cell_contents = contents[0]
    else:
        del cell.cell_contents


def reduce_cell(cell: CellType) -> recipes.Recipe:
    return _make_cell, (), cell_contents(cell), None, None, set_cell


def reduce_cache(value: Any) -> tuple[Any, ...] | None:
    """Reduce one of functools' caches, which pickle would take by name or refuse. It arrives empty."""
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

    With `carry_globals`, functions also fill the receiver's `__main__` with what they read.
    """

    def __init__(self, homeward: bool, carry_globals: bool = False) -> None:
        self._homeward = homeward
        self._carry_globals = carry_globals
        self.met: list[Any] = []  # the definitions in the pickle
        self._namespaces: dict[int, dict[str, Any]] = {}  # by id, the stand-in for each dict of globals
        self._sources: dict[str, tuple[str, str, str] | None] = {}

    def reduce(self, value: Any, by_cloudpickle: Callable[[Any], Any]) -> Any:
        kind = type(value)
        if kind is CodeType:  # cloudpickle drops the file name, which tracebacks need
            return marshal.loads, (python.marshalled(value),)
        if kind is BuiltinFunctionType and type(value.__self__) is ModuleType:
            module = value.__module__ or value.__self__.__name__
            if getattr(sys.modules.get(module), value.__name__, value) is not value:  # a patch has taken its place
                return _displaced, (module, value.__name__)
        if kind is CellType:
            return reduce_cell(value)
        if kind is FunctionType and is_definition(value):
            self.met.append(value)
            return recipes.of(value) or self._function(value)
        reduced = reduce_cache(value) or by_cloudpickle(value)
        if issubclass(kind, type) and (recipe := cloudpickles.class_recipe(value, reduced)):
            self.met.append(value)
            key = self._key(value)
            # A class that the ranks made is updated in the notebook. The notebook's own class is never overwritten.
            refill = self._homeward and not key.startswith(_NOTEBOOK)
            filling = (recipe.fill, recipe.state, library_recipes.members_states(value), refill)
            return _make_class, (key, recipe.make, recipe.arguments), filling, None, None, _fill_class
        return reduced

    def _function(self, function: FunctionType) -> tuple[Any, ...]:
        key = _keys.get(function) if self._homeward else self._key(function)
        # A function made on a rank takes its globals along: the notebook has other values, or none.
        shares = function.__globals__ is main_namespace() and key is not None
        state = function_state(function, shares_globals=shares and not self._carry_globals)
        namespace = None
        if not shares:
            namespace = self._namespaces.setdefault(id(function.__globals__), _bare_globals(function))
        used = [value for _, value in state.get("globals", ())] + _closure_values(function)
        imports = list(submodules(used, global_names.of_code(function.__code__).attributes))
        extras = (dict(function.__annotations__), imports, self._source(function.__code__.co_filename))
        arguments = (key, function.__code__, namespace, function.__closure__)
        return _make_function, arguments, (state, *extras), None, None, _fill_function

    def _key(self, definition: Any) -> str:
        return _keys.get(definition) or identify(definition, ("" if self._homeward else _NOTEBOOK) + uuid.uuid4().hex)

    def _source(self, filename: str) -> tuple[str, str, str] | None:
        """Return the same tuple each time, so that pickle writes a cell's source only once."""
        if filename not in self._sources:
            self._sources[filename] = _cell_source(filename)
        return self._sources[filename]


def _cell_source(filename: str) -> tuple[str, str, str] | None:
    """Return the arguments for `sources.remember`, with which the receiver's tracebacks can show a cell's lines."""
    label = sources.label(filename)
    if not label:
        return None
    return filename, label, "".join(linecache.getlines(filename))


def _bare_globals(function: FunctionType) -> dict[str, Any]:
    """Return new globals for a function, with only what tells which module it came from."""
    scope = function.__globals__
    return {name: scope[name] for name in ("__name__", "__package__", "__file__") if name in scope}


def _closure_values(function: FunctionType) -> list[Any]:
    cells = function.__closure__ or ()
    return [value for cell in cells for value in cell_contents(cell)]


def stored_function(function: FunctionType) -> recipes.Recipe:
    """Return a recipe for a snapshot, with which a rank can make the function, or refill the one that it has."""
    scope = function.__globals__
    home = scope.get("__name__")
    namespace: str | dict[str, Any] | None
    if scope is main_namespace():
        namespace = None
    elif getattr(sys.modules.get(str(home)), "__dict__", None) is scope and not _travels_by_value(str(home)):
        # A library's decorator made it, as torch does for an optimizer's `step`. It reads the library's own state.
        namespace = home
    else:
        namespace = _bare_globals(function)
    state = function_state(function, shares_globals=type(namespace) is not dict)
    used = _closure_values(function)
    state["imports"] = tuple(submodules(used, sorted(global_names.of_code(function.__code__).attributes)))
    state["annotations"] = tuple(function.__annotations__.items())
    state["source"] = _cell_source(function.__code__.co_filename)
    arguments = (_keys.get(function), function.__code__, namespace, function.__closure__)
    return recipes.in_place(_make_stored_function, arguments, state, _refill_function)


def _travels_by_value(module: str) -> bool:
    return module in cloudpickle.list_registry_pickle_by_value()


def _make_stored_function(key: str | None, code: CodeType, namespace: Any, closure: Any) -> Any:
    if type(namespace) is str:
        namespace = vars(importlib.import_module(namespace))
    return _make_function(key, code, namespace, closure)


def _refill_function(function: FunctionType, state: dict[str, Any]) -> None:
    _unfilled.add(function)
    _fill_function(function, (state, dict(state["annotations"]), state["imports"], state["source"]))


def stored_class(cls: type, by_cloudpickle: Any) -> recipes.Recipe | None:
    """Like `stored_function`. `by_cloudpickle` is what cloudpickle reduces the class to."""
    recipe = cloudpickles.class_recipe(cls, by_cloudpickle, tracked=False)
    if recipe is None:
        return None
    key = identify(cls, uuid.uuid4().hex)
    state = dict(recipe.state[0])
    state.pop("__slotnames__", None)  # pickle's own cache
    state["<members>"] = library_recipes.members_states(cls)
    arguments = tuple(tuple(item.items()) if type(item) is dict else item for item in recipe.arguments)
    dicts = tuple(index for index, item in enumerate(recipe.arguments) if type(item) is dict)
    return recipes.in_place(_make_stored_class, (key, recipe.make, arguments, dicts), state, _refill_class)


def _make_stored_class(key: str, make: Callable[..., type], arguments: tuple[Any, ...], dicts: tuple[int, ...]) -> Any:
    """The dicts among the arguments are stored as tuples. A new dict in its frame would make it another class."""
    return _make_class(key, make, tuple(dict(item) if at in dicts else item for at, item in enumerate(arguments)))


def _refill_class(cls: Any, state: dict[str, Any]) -> None:
    members = state.pop("<members>")
    for subclass in state.pop("_abc_impl", ()):
        cls.register(subclass)
    if not issubclass(cls, enum.Enum):
        for name in class_attributes(cls).keys() - state.keys():
            if not name.startswith("__"):
                delattr(cls, name)
    for name, item in state.items():
        if vars(cls).get(name, state) is not item:
            type.__setattr__(cls, name, item)
    library_recipes.set_members_states(cls, members)
    _unfilled.discard(cls)


def _displaced(module: str, name: str) -> Any:
    """Return the builtin that had this name before a patch took its place."""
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
    cls = _by_key.get(key)
    if cls is None:
        cls = make(*arguments)
        _unfilled.add(cls)
        identify(cls, key)
    return cls


def _fill_class(cls: type, parts: tuple[Any, ...]) -> None:
    fill, state, members, refill = parts
    if refill or cls in _unfilled:
        fill(cls, state)
        library_recipes.set_members_states(cls, members)
        _unfilled.discard(cls)
