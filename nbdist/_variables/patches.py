"""What the notebook has put into imported modules and classes, as variables that every cell reads.

The user's `own_modules` are compared with what their import left. A library is too large for that, and changes itself
all the time, so there the cells are read. An assignment or a deletion shows in a cell's syntax tree. A registration
does not, so the libraries that a cell names are searched for the notebook's definitions. No call is repeated on the
ranks.
"""

import ast
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import BuiltinFunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple

from .._base import stacks, text
from .._compat import torch_recipes
from .._serialize import definitions, pickling
from . import notebook_code, own_modules, registrations
from .places import ABSENT, PREFIX, Place

Chain = tuple[str, tuple[tuple[bool, Any], ...]]  # a name, and the steps from it
# These serve one process, or are followed as settings.
_NOT_FOLLOWED: tuple[str, ...] = (
    "sys.",
    "os.environ",
    "nbdist",
    "IPython",
    "ipykernel",
    "__main__",
    "torch.backends",
    "matplotlib.rcParams",
)
_NOT_FOLLOWED += ("matplotlib.pyplot.rcParams", "pandas.options", "logging.root", "warnings.filters")
_SMALL_PACKAGE = 30  # modules

_places: dict[Place, Any] = {}  # with what stood there before the code could have run, if that is known
_sent: dict[str, tuple[Any, bool]] = {}  # each variable's last value, and whether that can be pickled
_deleted: set[Place] = set()
_imports: dict[str, list[str]] = {}
_read = 0  # sources
_UNKNOWN = object()


class _Code(NamedTuple):
    targets: list[Chain]
    deleted: list[Chain]
    mentioned: set[Chain]
    defines: bool
    imports: set[str]


@lru_cache(maxsize=8)
def _parse(python: str) -> _Code:
    code = _Code([], [], set(), False, set())
    with suppress(SyntaxError, ValueError):
        for node in (nodes := list(ast.walk(ast.parse(python)))):
            match node:
                case ast.Attribute() | ast.Subscript() | ast.Name() if chain := _chain(node):
                    kind = type(node.ctx)
                    code.mentioned.add(chain) if kind is ast.Load else code.targets.append(chain)
                    code.deleted.extend([chain] * (kind is ast.Del))
                case ast.Call(ast.Name("setattr" | "delattr" as verb), [owner, ast.Constant(str(key)), *_]):
                    if chain := _chain(owner):
                        code.targets.append(target := (chain[0], (*chain[1], (True, key))))
                        code.deleted.extend([target] * (verb == "delattr"))
                case ast.Import(names):
                    code.imports.update(alias.name for alias in names)
                case ast.ImportFrom(str(module), names, 0):
                    code.imports.update([module, *(f"{module}.{alias.name}" for alias in names)])
        return code._replace(defines=any(isinstance(one, ast.Lambda | ast.FunctionDef | ast.ClassDef) for one in nodes))
    return code


def _chain(node: ast.expr) -> Chain | None:
    match node:
        case ast.Name(name):
            return name, ()
        case ast.Attribute(owner, key) | ast.Subscript(owner, ast.Constant(str() | int() as key)) if chain := _chain(
            owner
        ):
            return chain[0], (*chain[1], (isinstance(node, ast.Attribute), key))
    return None


def _resolve(chain: Chain, last: bool) -> tuple[Place, Any] | None:
    """From the last importable thing on the way. Only with `last` is the last step taken, for the value there."""
    value: Any = definitions.main_namespace().get(chain[0])
    place = None
    with suppress(Exception):
        for index, (dot, key) in enumerate((*chain[1], (True, None))):
            if index == len(chain[1]) and not last:
                break
            if path := vars(value).get("__name__") if isinstance(value, ModuleType) else definitions.import_path(value):
                place = Place(path, ())
            if key is None:
                break
            if place is None:  # the user's own object, whose properties are not ours to run
                return None
            place = place.then(dot, key)
            if last or index < len(chain[1]) - 1:
                value = (
                    inspect.getattr_static(value, key) if dot and last else getattr(value, key) if dot else value[key]
                )
        if place is not None and not f"{place}.".startswith(_NOT_FOLLOWED):
            return place, value
    return None


def _targets(chains: list[Chain]) -> Iterator[Place]:
    return (found[0] for chain in chains if chain[1] and (found := _resolve(chain, last=False)))


def assigned_in(python: str) -> Iterator[Place]:
    """The places that the code may assign or delete, of those that can be found by now."""
    return _targets(_parse(python).targets)


def before_cell(python: str) -> None:
    for place in assigned_in(python):
        if not own_modules.covers(place):
            with suppress(Exception):
                _places.setdefault(place, place.get())


def notice() -> None:
    """Read the code that has run since the last call, and the code that is running."""
    global _read
    own_modules.adopt_unseen()
    is_first_reading = not _read
    if not notebook_code.sources(start=max(0, _read - 1)):  # `%reset` has emptied the history
        _read = 0
    sources = notebook_code.sources(start=max(0, _read - 1))
    _read = max(0, _read - 1) + len(sources)
    namespace = definitions.main_namespace()
    for code in map(_parse, sources):
        for place in _targets(code.targets):
            # What was done to a module before it was recorded shows only in the cells.
            if not own_modules.covers(place) or (is_first_reading and own_modules.was_adopted(place)):
                _places.setdefault(place, _UNKNOWN)
        _deleted.update(_targets(code.deleted))
        if code.defines or any(registrations.is_notebooks(namespace.get(name)) for name, _ in code.mentioned):
            named = dict(filter(None, (_resolve(chain, last=True) for chain in code.mentioned)))
            for place in registrations.find(named):
                if not own_modules.covers(place) and not f"{place}.".startswith(_NOT_FOLLOWED):
                    _places.setdefault(place, _UNKNOWN)
        _imports.update({name: _extended_by(name) for name in (code.imports & sys.modules.keys()) - _imports.keys()})


def variables(quiet_period: int) -> dict[str, Any]:
    """`quiet_period` numbers a time in which no code of the user's has run, or is 0."""
    notice()
    changed = own_modules.changes(quiet_period)
    found = {place.name: value for place, value in changed.items() if not is_original(place, value)}
    for place, before in list(_places.items()):
        with suppress(Exception):
            value = registrations.entries(place.get()) if place.registry else place.get()
            # What a function assigns counts once it has changed. A library's own function in its own place is no patch.
            if value is not before:
                _places[place] = _UNKNOWN
                if (value is not ABSENT or place in _deleted) and not is_original(place, value):
                    found[place.name] = value
    if ops := tuple(op for op, function in torch_recipes.custom_ops() if registrations.is_notebooks(function)):
        found[PREFIX + repr(("torch.ops", ()))] = ops
    for name, value in found.items():
        if name not in _sent or not _is_same(_sent[name][0], value):
            _sent[name] = (value, _can_travel(name, value))
    for name in _sent.keys() - found.keys():
        del _sent[name]
    return {name: value for name, (value, travels) in _sent.items() if travels}


def is_original(place: Place, value: Any) -> bool:
    home = place.anchor + ("." if ":" in place.anchor else ":") + str(place.steps[-1][1])
    if isinstance(value, BuiltinFunctionType | MethodDescriptorType | WrapperDescriptorType):
        return bool(value.__name__ == place.steps[-1][1])
    return len(place.steps) == 1 and definitions.import_path(value) == home


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) is tuple and len(old) == len(new) and all(map(_is_same, old, new)))


def _can_travel(name: str, value: Any) -> bool:
    try:
        pickling.Dumper().dump(value)
    except Exception as error:
        advice = "To make it there too, use `%%distributed --everywhere`."
        print(f"`{Place.named(name)}` is not changed on the ranks ({text.summary(error)}). {advice}", file=sys.stderr)
        return False
    return True


def _extended_by(name: str) -> list[str]:
    """The packages with which a module may register something as it loads. None, if it is not worth importing."""
    package, module = name.partition(".")[0], sys.modules[name]
    size = sum(other == package or other.startswith(f"{package}.") for other in list(sys.modules))
    own = stacks.is_users(getattr(module, "__dict__", {}).get("__file__") or "<frozen")
    if package in (*sys.stdlib_module_names, "nbdist") or (size > _SMALL_PACKAGE and not own):
        return []
    items = list(vars(module).values())
    homes = [vars(one).get("__name__") for one in items if isinstance(one, ModuleType)]
    homes += [path.partition(":")[0] for one in items if (path := definitions.import_path(one))]
    used = {str(home).partition(".")[0] for home in homes} - {package}
    return sorted(used - sys.stdlib_module_names or (used if own else ()))


def imports() -> tuple[tuple[str, str], ...]:
    """Pairs of a package, and a module that a rank should import once it has that package."""
    return tuple((package, name) for name, packages in _imports.items() for package in packages)
