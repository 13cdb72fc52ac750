"""What the notebook has changed in the user's own modules, found by comparing their contents.

A rank imports such a module from its file. So it needs exactly what differs from the module as its import left it.
"""

import ast
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from .._base import libraries
from . import module_contents, registrations
from .module_contents import ContentsRecord, Recorder, RecordKind
from .places import PatchPlace

_LARGEST_PACKAGE = 200  # in modules; a larger one is a library that was installed from its source

_records: dict[str, ContentsRecord] = {}
_adopted: set[str] = set()  # imported without our seeing it
_modules_searched = 0  # the size of `sys.modules` at the last search for such modules
_last_changes: tuple[int, dict[PatchPlace, Any]] = (0, {})  # a quiet period, and the changes that were found in it


def record(modules: list[ModuleType]) -> None:
    """Record the contents of modules that have just been imported or reloaded."""
    global _last_changes
    followed = _followed()
    modules = [module for module in modules if followed.get(module.__name__) is module]
    names = {module.__name__ for module in modules}
    others = [name for name in _records if name not in names]
    patched = set()  # the names that the notebook has changed in other modules, which these may have imported
    if modules:
        patched = {place.steps[0][1] for place in _changes_in(others)}

    recorder = Recorder()
    for module in modules:
        new = recorder.of_module(module)
        if patched:
            _forget(new, _computed_from(patched, _source_tree(module)))
        if module.__name__ in _records:
            # A reload leaves in place what the notebook had added.
            _forget(new, _not_from_source(new, _source_tree(module)) - _records[module.__name__].parts.keys())
        _records[module.__name__] = new
        _adopted.discard(module.__name__)
    _last_changes = (0, {})


def adopt_unseen() -> None:
    """Record the modules that were imported before nbdist. Their source tells most of what has changed since."""
    global _modules_searched
    if len(sys.modules) == _modules_searched:
        return
    _modules_searched = len(sys.modules)
    recorder = Recorder()
    for name, module in _followed().items():
        if name in _records and _records[name].value is module:
            continue
        if getattr(module.__spec__, "_initializing", False):
            _modules_searched = 0
            continue
        new = recorder.of_module(module)
        tree = _source_tree(module)
        _forget(new, _not_from_source(new, tree))
        _forget_notebooks_definitions(new)
        _go_back_to_literals(new, tree, recorder)
        _records[name] = new
        _adopted.add(name)


def changes(quiet_period: int) -> dict[PatchPlace, Any]:
    """Return each changed place with its value. The modules are compared only once in a quiet period other than 0."""
    global _last_changes
    if not quiet_period or quiet_period != _last_changes[0]:
        adopt_unseen()
        _last_changes = (quiet_period, _changes_in(list(_records)))
    return _last_changes[1]


def covers(place: PatchPlace) -> bool:
    """Whether comparing contents finds a change at this place."""
    module, _, qualified_name = place.anchor.partition(":")
    if module not in _records:
        return False
    steps = tuple((True, name) for name in qualified_name.split(".") if name)
    return module_contents.covers(_records[module], steps + place.steps)


def was_adopted(place: PatchPlace) -> bool:
    return place.anchor.partition(":")[0] in _adopted


def _followed() -> dict[str, ModuleType]:
    """Return the own modules that are compared, and drop the records of a package that has turned out to be large."""
    own = libraries.own_modules()
    sizes = Counter(name.partition(".")[0] for name in own)
    followed = {name: module for name, module in own.items() if sizes[name.partition(".")[0]] <= _LARGEST_PACKAGE}
    for name in _records.keys() - followed.keys():
        del _records[name]
    return followed


def _changes_in(names: Iterable[str]) -> dict[PatchPlace, Any]:
    found: dict[PatchPlace, Any] = {}
    for name in names:
        if sys.modules.get(name) is _records[name].value:
            found.update(module_contents.changes(_records[name], PatchPlace(name, ())))
        else:
            del _records[name]
    return found


def _source_tree(module: ModuleType) -> ast.Module | None:
    try:
        return ast.parse(Path(str(module.__file__)).read_bytes())
    except (OSError, SyntaxError, ValueError):  # the file has been edited or removed since
        return None


def _forget(module: ContentsRecord, names: Iterable[str]) -> None:
    """Take names out of a record, so that their values count as the notebook's changes and are sent."""
    for name in names:
        module.parts.pop(name, None)


def _mentions(tree: ast.AST) -> Counter[str]:
    """Count each identifier and each string in the code. Dotted names are split."""
    counts: Counter[str] = Counter()
    for node in ast.walk(tree):
        for _, value in ast.iter_fields(node):
            if isinstance(value, str):
                counts.update(value.split("."))
    return counts


def _not_from_source(module: ContentsRecord, tree: ast.Module | None) -> set[str]:
    """Return the module's globals that its source cannot have made, because it never mentions them."""
    if tree is None:
        return set()
    mentions = _mentions(tree)
    if mentions.keys() & {"*", "globals", "locals", "vars", "exec"}:
        return set()
    return module.parts.keys() - mentions.keys()


def _computed_from(patched: set[str], tree: ast.Module | None) -> set[str]:
    """Return the globals that a module made from these names.

    They must be sent too, since a rank may import the module before it has the changed values.
    """
    if tree is None:
        return set()
    computed: set[str] = set()
    for statement in tree.body:
        match statement:
            case ast.ImportFrom(names=[ast.alias("*")]):
                computed |= patched
            case ast.ImportFrom(names=aliases):
                for alias in aliases:
                    if alias.name in patched:
                        computed.add(alias.asname or alias.name)
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if _mentions(value).keys() & (patched | computed):
                    computed.add(name)
    return computed


def _forget_notebooks_definitions(holder: ContentsRecord) -> None:
    """No import can have put the notebook's functions and classes into a module, so they count as changes."""
    for key, part in list(holder.parts.items()):
        is_leaf = part.kind is RecordKind.FOREIGN
        if registrations.is_notebooks(key) or (is_leaf and registrations.is_notebooks(part.value, 2)):
            del holder.parts[key]
        else:
            _forget_notebooks_definitions(part)


def _go_back_to_literals(module: ContentsRecord, tree: ast.Module | None, recorder: Recorder) -> None:
    """Correct a late record from the source: a global that is assigned once, from a literal, began with that value."""
    if tree is None:
        return
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    stores = Counter(node.id for node in names if type(node.ctx) is ast.Store)
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if stores[name] == 1 and name in module.parts:
                    with suppress(ValueError, TypeError):  # it is no literal
                        _go_back(module, name, recorder.of(ast.literal_eval(value)))


def _go_back(holder: ContentsRecord, key: Any, literal: ContentsRecord) -> None:
    """Make one part of a record describe the literal, while it still stands for the objects that are there now."""
    present = holder.parts.get(key)
    if present is not None and type(literal.value) is type(present.value):
        # In the place of what is compared by identity, a literal would count as a change for good.
        if present.kind in (RecordKind.FOREIGN, RecordKind.ELSEWHERE, RecordKind.WHOLE):
            return
        if literal.value == present.value:
            return
        if literal.kind is present.kind and literal.kind in (RecordKind.ENTRIES, RecordKind.ITEMS):
            for inner_key, inner in literal.parts.items():
                _go_back(present, inner_key, inner)
            present.parts = {inner_key: present.parts[inner_key] for inner_key in literal.parts}
            return
    holder.parts[key] = literal
