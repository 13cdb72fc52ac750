"""Records what a module holds, and finds the places at which it differs from that later.

A change is reported at the deepest place that can be named. So the ranks keep what the module computed for each of
them, even in the dict of which the notebook changed another key.
"""

import argparse
import dataclasses
import enum
import functools
import logging
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from .._base import libraries
from .._compat.library_recipes import is_dispatcher
from .._serialize import definitions, pickling
from .blocks import ATOMS
from .places import ABSENT, CONTENTS, PatchPlace

_log = logging.getLogger(__name__)

_MOST_ITEMS = 3000  # A larger container is compared as a whole,
_DEEPEST = 12  # and so is one that lies deeper than this.
_RANDOM_PACKAGES = ("numpy.random", "torch._C")


class RecordKind(enum.Enum):
    """How a value is compared."""

    ATOM = enum.auto()  # by equality
    ATTRIBUTES = enum.auto()  # part by part: a module, a class or function that it defines, or a closure's cell
    INSTANCE = enum.auto()  # as its `__dict__`
    ENTRIES = enum.auto()  # key by key: a dict, or the overloads of a function
    ITEMS = enum.auto()  # a list, a tuple or a set
    WHOLE = enum.auto()  # by a digest of its pickle
    ELSEWHERE = enum.auto()  # by identity, since it was recorded at another place in the module
    FOREIGN = enum.auto()  # by identity, since it is a library's, or cannot be looked into


_WITH_PARTS = (RecordKind.ATTRIBUTES, RecordKind.INSTANCE, RecordKind.ENTRIES, RecordKind.ITEMS)


@dataclass
class ContentsRecord:
    """One value in a module, as it was when it was recorded."""

    kind: RecordKind
    value: Any  # for a WHOLE, its digest, so that nothing keeps its memory
    parts: dict[Any, "ContentsRecord"] = field(default_factory=dict)

    @functools.cached_property
    def was_bare(self) -> bool:
        """For a function: whether it had no defaults, no attributes and no closure."""
        return len(self.parts) == 2 and all(part.value is None for part in self.parts.values())


class Recorder:
    """Records modules that were imported together, so that they share one listing of the libraries' globals."""

    def __init__(self) -> None:
        self._module = ""
        self._seen: set[int] = set()

    def of_module(self, module: ModuleType) -> ContentsRecord:
        self._module = module.__name__
        self._seen = set()
        return ContentsRecord(RecordKind.ATTRIBUTES, module, self._record_parts(RecordKind.ATTRIBUTES, module, 0))

    def of(self, value: Any, depth: int = 0) -> ContentsRecord:
        kind = self._kind(value, depth)
        if kind is RecordKind.WHOLE:
            digest = _digest(value)
            if digest is None:
                return ContentsRecord(RecordKind.FOREIGN, value)
            return ContentsRecord(kind, digest)
        return ContentsRecord(kind, value, self._record_parts(kind, value, depth))

    def _record_parts(self, kind: RecordKind, value: Any, depth: int) -> dict[Any, ContentsRecord]:
        parts = _parts(kind, value)
        if kind not in (RecordKind.ATOM, RecordKind.FOREIGN):
            self._seen.add(id(value))
        return {key: self.of(part, depth + 1) for key, part in parts.items()}

    def _kind(self, value: Any, depth: int) -> RecordKind:
        cls = type(value)
        if cls in ATOMS:
            return RecordKind.ATOM
        if id(value) in self._seen:
            return RecordKind.ELSEWHERE
        if cls is CellType:
            return RecordKind.ATTRIBUTES
        if issubclass(cls, FunctionType | type):
            if value.__module__ != self._module or issubclass(cls, enum.EnumMeta):
                return RecordKind.FOREIGN
            return RecordKind.ENTRIES if is_dispatcher(value) else RecordKind.ATTRIBUTES
        # Each rank keeps its own random state.
        if issubclass(cls, ModuleType | enum.Enum) or hasattr(cls, "__get__") or _is_random_generator(cls):
            return RecordKind.FOREIGN
        if id(value) in self._in_libraries:
            return RecordKind.FOREIGN
        if depth < _DEEPEST:
            if cls in (dict, OrderedDict, defaultdict) and len(value) <= _MOST_ITEMS:
                return RecordKind.ENTRIES
            if cls in (list, tuple, set, deque) and len(value) <= _MOST_ITEMS:
                return RecordKind.ITEMS
            if _is_plain_class(cls):
                return RecordKind.INSTANCE
        return RecordKind.WHOLE

    @functools.cached_property
    def _in_libraries(self) -> set[int]:
        """The ids of the libraries' globals, such as `os.environ`, which an own module may hold too."""
        ids: set[int] = set()
        for name, module in list(sys.modules.items()):
            if type(module) is not ModuleType or name.startswith("__"):
                continue
            filename = vars(module).get("__file__")
            if not isinstance(filename, str) or libraries.is_installed(filename):
                ids.update(map(id, list(vars(module).values())))
        return ids


def _is_random_generator(cls: type) -> bool:
    if issubclass(cls, random.Random):
        return True
    return cls.__module__.startswith(_RANDOM_PACKAGES) and cls.__name__ in ("Generator", "RandomState")


def _is_plain_class(cls: type) -> bool:
    """Whether its instances are bags of settings or the user's own, with all their state in `__dict__`."""
    if cls in (SimpleNamespace, argparse.Namespace):
        return True
    filename = getattr(sys.modules.get(cls.__module__), "__file__", None)
    is_own = isinstance(filename, str) and not libraries.is_installed(filename)
    if not is_own and not dataclasses.is_dataclass(cls):
        return False
    return all("__dict__" in dir(base) and "__slots__" not in vars(base) for base in cls.__mro__[:-1])


def _digest(value: Any) -> int | None:
    dumper = pickling.Dumper()
    try:
        dumper.dump(value)
    except Exception:
        _log.debug("A module's %s cannot be pickled, so it is compared by identity.", type(value), exc_info=True)
        return None
    return dumper.digest()


def _parts(kind: RecordKind, value: Any) -> dict[Any, Any]:
    """Return what a value holds now, under the keys that `ContentsRecord.parts` uses."""
    if kind is RecordKind.ENTRIES:
        return dict(value.registry if is_dispatcher(value) else value)
    if kind is RecordKind.ITEMS:
        return dict(enumerate(value))
    if kind is RecordKind.INSTANCE:
        return {"__dict__": vars(value)}
    if kind is not RecordKind.ATTRIBUTES:
        return {}
    if isinstance(value, CellType):
        contents = definitions.cell_contents(value)
        return {"cell_contents": contents[0]} if contents else {}
    if isinstance(value, type):
        attributes = definitions.class_attributes(value).items()
        return {name: item for name, item in attributes if not _may_be_a_cache(name, item)}
    parts = {name: item for name, item in list(vars(value).items()) if not name.startswith("__")}
    if isinstance(value, FunctionType):
        parts |= {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
        if _has_own_closure(value):
            parts["__closure__"] = value.__closure__
        return parts
    # Importing a submodule makes it an attribute, which is no change.
    return {name: item for name, item in parts.items() if not _is_submodule(item, f"{value.__name__}.{name}")}


def _may_be_a_cache(name: str, item: object) -> bool:
    """Python and libraries keep caches under a class's special names, so of those only the methods are compared."""
    return name.startswith("__") and not hasattr(type(item), "__get__")


def _has_own_closure(function: FunctionType) -> bool:
    """The closure of a library's decorator belongs to the library, and the one that `super()` needs never changes."""
    is_wrapper = function.__globals__.get("__name__") != function.__module__
    return not is_wrapper and function.__code__.co_freevars not in ((), ("__class__",))


def _is_submodule(item: object, full_name: str) -> bool:
    return type(item) is ModuleType and sys.modules.get(full_name) is item


def _stands(record: ContentsRecord, value: Any) -> bool:
    """Whether this is still what was recorded, though its parts may have changed."""
    if record.kind is RecordKind.WHOLE:
        return bool(_digest(value) == record.value)
    if value is record.value:
        return True
    return record.kind is RecordKind.ATOM and type(value) is type(record.value) and value == record.value


def _may_differ_inside(record: ContentsRecord) -> bool:
    """Rule out atoms and bare functions quickly. They are most of a module, and every cell begins with this check."""
    function = record.value
    if record.kind is RecordKind.ATTRIBUTES and type(function) is FunctionType:
        is_bare = not (function.__defaults__ or function.__kwdefaults__ or vars(function))
        return not (is_bare and record.was_bare)
    return record.kind in _WITH_PARTS


def _is_untouched(record: ContentsRecord, value: Any) -> bool:
    return _stands(record, value) and not any(changes(record, PatchPlace("", ())))


def changes(record: ContentsRecord, place: PatchPlace) -> Iterator[tuple[PatchPlace, Any]]:
    """Yield each place within the recorded value that has changed, with its new value, or ABSENT for a deletion.

    `place` is where the recorded value itself lies.
    """
    now = _parts(record.kind, record.value)
    if record.kind is RecordKind.ITEMS:
        yield from _item_changes(record, now, place)
    elif record.kind is RecordKind.ENTRIES:
        yield from _entry_changes(record, now, place)
    else:
        if isinstance(record.value, type) and (path := definitions.import_path(record.value)):
            place = PatchPlace(path, ())
        yield from _attribute_changes(record, now, place)


def _attribute_changes(
    record: ContentsRecord, now: dict[str, Any], place: PatchPlace
) -> Iterator[tuple[PatchPlace, Any]]:
    for name in record.parts | now:
        value = now.get(name, ABSENT)
        part = record.parts.get(name)
        if part is None or not _stands(part, value):
            yield place.then(True, name), value
        elif _may_differ_inside(part):
            yield from changes(part, place.then(True, name))


def _entry_changes(record: ContentsRecord, now: dict[Any, Any], place: PatchPlace) -> Iterator[tuple[PatchPlace, Any]]:
    """Changed entries travel together, as additions to a registry. A dict whose order has changed travels whole."""
    kept_before = [key for key in record.parts if key in now]
    if list(now)[: len(kept_before)] != kept_before and isinstance(record.value, dict):
        yield place.then(False, CONTENTS), tuple(now.items())
        return

    entries = []
    for key in record.parts | now:
        value = now.get(key, ABSENT)
        part = record.parts.get(key)
        if part is not None and type(key) in (str, int) and _stands(part, value):
            if _may_differ_inside(part):
                yield from changes(part, place.then(False, key))
        elif part is None or not _is_untouched(part, value):
            entries.append((key, value))
    if entries:
        yield place._replace(registry=True), tuple(entries)


def _item_changes(record: ContentsRecord, now: dict[int, Any], place: PatchPlace) -> Iterator[tuple[PatchPlace, Any]]:
    """Once an item has been added, removed or replaced, indices mean little, so all the items travel."""
    same_items = len(now) == len(record.parts) and all(_stands(record.parts[index], now[index]) for index in now)
    if isinstance(record.value, set):
        same_items = same_items and all(_is_untouched(record.parts[index], now[index]) for index in now)
    if same_items:
        for index, part in record.parts.items():
            if _may_differ_inside(part):
                yield from changes(part, place.then(False, index))
    elif isinstance(record.value, tuple):
        yield place, record.value
    else:
        yield place.then(False, CONTENTS), tuple(now.values())


def covers(record: ContentsRecord, steps: tuple[tuple[bool, Any], ...]) -> bool:
    """Whether a change at the end of these steps would be found."""
    for _, key in steps[:-1]:
        if record.kind is RecordKind.INSTANCE:
            record = record.parts["__dict__"]
        if key not in record.parts:
            break
        record = record.parts[key]
    return record.kind is not RecordKind.FOREIGN
