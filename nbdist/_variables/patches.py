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
from functools import lru_cache
from types import BuiltinFunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple

from .._base import debug_log, stacks, text
from .._compat import torch_recipes
from .._serialize import definitions, pickling
from . import notebook_code, own_modules, registrations
from .places import ABSENT, PREFIX, PatchPlace

Chain = tuple[str, tuple[tuple[bool, Any], ...]]  # a name, and the steps from it
# Patches under these prefixes are not sent. They concern only one process, or are followed as settings.
_NOT_FOLLOWED = (
    "sys.",
    "os.environ",
    "nbdist",
    "IPython",
    "ipykernel",
    "__main__",
    "torch.backends",
    "matplotlib.rcParams",
    "matplotlib.pyplot.rcParams",
    "pandas.options",
    "logging.root",
    "warnings.filters",
)
_SMALL_PACKAGE = 30  # modules

_places: dict[PatchPlace, Any] = {}  # with what stood there before the code could have run, if that is known
_sent: dict[str, tuple[Any, bool]] = {}  # each variable's last value, and whether that can be pickled
_deleted: set[PatchPlace] = set()
_imports: dict[str, list[str]] = {}  # each module that the notebook imported, with the packages that it may extend
_read = 0  # how many cells' sources have been read
_UNKNOWN = object()


class _Code(NamedTuple):
    """What a cell's syntax tree shows."""

    targets: list[Chain]  # what it assigns or deletes
    deleted: list[Chain]
    mentioned: set[Chain]  # what it reads
    defines: bool  # whether it defines any function or class
    imports: set[str]


@lru_cache(maxsize=8)
def _parse(python: str) -> _Code:
    code = _Code(targets=[], deleted=[], mentioned=set(), defines=False, imports=set())
    try:
        nodes = list(ast.walk(ast.parse(python)))
    except (SyntaxError, ValueError):
        return code
    for node in nodes:
        match node:
            case ast.Attribute() | ast.Subscript() | ast.Name() if chain := _chain(node):
                if isinstance(node.ctx, ast.Load):
                    code.mentioned.add(chain)
                else:
                    code.targets.append(chain)
                if isinstance(node.ctx, ast.Del):
                    code.deleted.append(chain)
            case ast.Call(ast.Name("setattr" | "delattr" as verb), [owner, ast.Constant(str(key)), *_]):
                if target := _extended_chain(owner, True, key):
                    code.targets.append(target)
                    if verb == "delattr":
                        code.deleted.append(target)
            case ast.Import(names):
                code.imports.update(alias.name for alias in names)
            case ast.ImportFrom(str(module), names, 0):
                code.imports.update([module, *(f"{module}.{alias.name}" for alias in names)])
    return code._replace(defines=any(isinstance(node, ast.Lambda | ast.FunctionDef | ast.ClassDef) for node in nodes))


def _chain(node: ast.expr) -> Chain | None:
    """Return the chain for an expression such as `a.b["c"]`, or None if it has anything but attributes and literals."""
    match node:
        case ast.Name(name):
            return name, ()
        case ast.Attribute(owner, attribute):
            return _extended_chain(owner, True, attribute)
        case ast.Subscript(owner, ast.Constant(str() | int() as key)):
            return _extended_chain(owner, False, key)
    return None


def _extended_chain(owner: ast.expr, dot: bool, key: str | int) -> Chain | None:
    chain = _chain(owner)
    if chain is None:
        return None
    name, steps = chain
    return name, (*steps, (dot, key))


def _resolve(chain: Chain, *, with_value: bool) -> tuple[PatchPlace, Any] | None:
    """Find the place that a chain names in the notebook, or return None if that lies in no module that is followed.

    The place starts from the last importable thing on the way, so that it does not depend on the notebook's aliases.
    Only `with_value` is the last step taken, since the target of an assignment need not exist yet.
    """
    name, steps = chain
    value: Any = definitions.main_namespace().get(name)
    with debug_log.ignoring_errors("following a name in a cell to its module"):
        place = _as_anchor(value)
        if place is None:  # It is the user's own object, whose properties are not ours to run.
            return None
        for number, (dot, key) in enumerate(steps, start=1):
            place = place.then(dot, key)
            if number == len(steps) and not with_value:
                break
            if not dot:
                value = value[key]
            elif with_value:
                value = inspect.getattr_static(value, key)
            else:
                value = getattr(value, key)
            place = _as_anchor(value) or place
        if _is_followed(place):
            return place, value
    return None


def _as_anchor(value: Any) -> PatchPlace | None:
    """Return the place of a module, or of a class or function that can be imported."""
    if isinstance(value, ModuleType):
        path = vars(value).get("__name__")
    else:
        path = definitions.import_path(value)
    return PatchPlace(path, ()) if path else None


def _is_followed(place: PatchPlace) -> bool:
    return not f"{place}.".startswith(_NOT_FOLLOWED)


def _targets(chains: list[Chain]) -> Iterator[PatchPlace]:
    for chain in chains:
        _, steps = chain
        if not steps:  # It is an ordinary variable.
            continue
        found = _resolve(chain, with_value=False)
        if found is not None:
            yield found[0]


def assigned_in(python: str) -> Iterator[PatchPlace]:
    """The places that the code may assign or delete, of those that can be found by now."""
    return _targets(_parse(python).targets)


def before_cell(python: str) -> None:
    """Note what stands at each place that the cell may assign, to tell afterwards whether it did."""
    for place in assigned_in(python):
        if not own_modules.covers(place):
            with debug_log.ignoring_errors("reading a place that a cell may patch"):
                _places.setdefault(place, place.get())


def notice() -> None:
    """Read the code that has run since the last call, and the code that is running, for places to follow."""
    own_modules.adopt_unseen()
    is_first_reading = not _read
    namespace = definitions.main_namespace()
    for code in map(_parse, _take_new_sources()):
        for place in _targets(code.targets):
            # What was done to a module before it was recorded shows only in the cells.
            if not own_modules.covers(place) or (is_first_reading and own_modules.was_adopted(place)):
                _places.setdefault(place, _UNKNOWN)
        _deleted.update(_targets(code.deleted))
        if code.defines or any(registrations.is_notebooks(namespace.get(name)) for name, _ in code.mentioned):
            _notice_registrations(code)
        for module in (code.imports & sys.modules.keys()) - _imports.keys():
            _imports[module] = _extended_by(module)


def _take_new_sources() -> list[str]:
    """The last source that was read comes again, since its cell may not have finished then."""
    global _read
    start = max(0, _read - 1)
    sources = notebook_code.sources(start=start)
    if not sources:  # `%reset` has emptied the history.
        start = 0
        sources = notebook_code.sources(start=start)
    _read = start + len(sources)
    return sources


def _notice_registrations(code: _Code) -> None:
    """Search the libraries that a cell mentions for the notebook's functions and classes."""
    resolved = [_resolve(chain, with_value=True) for chain in code.mentioned]
    for place in registrations.find(dict(filter(None, resolved))):
        if not own_modules.covers(place) and _is_followed(place):
            _places.setdefault(place, _UNKNOWN)


def variables(quiet_period: int) -> dict[str, Any]:
    """Return the patches as variables with hidden names. `quiet_period` is 0 if code of the user's may have run."""
    notice()
    changed = own_modules.changes(quiet_period)
    found = {place.name: value for place, value in changed.items() if not is_original(place, value)}
    found |= _patches_at_noticed_places()
    custom_ops = tuple(op for op, function in torch_recipes.custom_ops() if registrations.is_notebooks(function))
    if custom_ops:
        found[PREFIX + repr(("torch.ops", ()))] = custom_ops

    # An unchanged patch must stay the same object, or it would count as assigned, and be sent again.
    for name, value in found.items():
        if name not in _sent or not _is_same(_sent[name][0], value):
            _sent[name] = (value, _can_travel(name, value))
    for name in _sent.keys() - found.keys():
        del _sent[name]
    return {name: value for name, (value, travels) in _sent.items() if travels}


def _patches_at_noticed_places() -> dict[str, Any]:
    found = {}
    for place, before in list(_places.items()):
        with debug_log.ignoring_errors("reading a place that the notebook may have patched"):
            value = place.get()
            if place.registry:
                value = registrations.entries(value)
            if value is before:  # The assignment has not run, as in a function that nobody has called yet.
                continue
            _places[place] = _UNKNOWN
            if value is ABSENT and place not in _deleted:
                continue
            if not is_original(place, value):
                found[place.name] = value
    return found


def is_original(place: PatchPlace, value: Any) -> bool:
    """Whether this is a library's own function or class in its own place, as after a patch was taken back."""
    _, key = place.steps[-1]
    if isinstance(value, BuiltinFunctionType | MethodDescriptorType | WrapperDescriptorType):
        return bool(value.__name__ == key)
    separator = "." if ":" in place.anchor else ":"
    return len(place.steps) == 1 and definitions.import_path(value) == f"{place.anchor}{separator}{key!s}"


def _is_same(old: Any, new: Any) -> bool:
    """Compare by identity, but look into tuples, since a registry's entries are gathered anew each time."""
    if old is new:
        return True
    return type(old) is type(new) is tuple and len(old) == len(new) and all(map(_is_same, old, new))


def _can_travel(name: str, value: Any) -> bool:
    try:
        pickling.Dumper().dump(value)
    except Exception as error:
        advice = "To make it there too, use `%%distributed --everywhere`."
        print(
            f"`{PatchPlace.named(name)}` is not changed on the ranks ({text.summary(error)}). {advice}", file=sys.stderr
        )
        return False
    return True


def _extended_by(name: str) -> list[str]:
    """Return the packages with which a module may register something as it loads.

    A cell can depend on such a registration without naming the module, so the ranks import it too. The list is empty
    for the standard library and for large packages, which are not worth importing on a guess.
    """
    package = name.partition(".")[0]
    module = sys.modules[name]
    if package in sys.stdlib_module_names or package == "nbdist":
        return []
    size = sum(other == package or other.startswith(f"{package}.") for other in list(sys.modules))
    is_own = stacks.is_users(getattr(module, "__dict__", {}).get("__file__") or "<frozen")
    if size > _SMALL_PACKAGE and not is_own:
        return []

    homes = []
    for item in list(vars(module).values()):
        if isinstance(item, ModuleType):
            homes.append(str(vars(item).get("__name__")))
        if path := definitions.import_path(item):
            homes.append(path.partition(":")[0])
    used = {home.partition(".")[0] for home in homes} - {package}
    third_party = used - sys.stdlib_module_names
    if is_own and not third_party:
        return sorted(used)
    return sorted(third_party)


def imports() -> tuple[tuple[str, str], ...]:
    """Pairs of a package, and a module that a rank should import once it has that package."""
    return tuple((package, name) for name, packages in _imports.items() for package in packages)
