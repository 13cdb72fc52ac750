"""Takes a rank's variables apart into a `graph`, oldest first.

Each object becomes a node under the path by which it was first reached, and belongs to that variable. So objects that
were shared stay shared, and an object that cannot be stored costs only itself.
"""

import enum
import io
import logging
import marshal
import pickle
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist
import xxhash

from .._base import text
from .._compat import python, rank_models, rank_stored, recipes, torch_values
from .._faults.rank_families import Families
from .._protocol import snapshots as s
from .._serialize import anatomy, definitions, mapped_files, memory, remaking, small_values
from .._serialize.anatomy import Anatomy
from .._variables.blocks import ATOMS
from .._variables.tokens import TokenTable
from . import graph, rank_tensors, unstorable
from .graph import StoredObject
from .rank_memory import Buffer, Memory

_log = logging.getLogger(__name__)

# It makes no difference whether two objects hold one of these or two equal ones, and none holds anything of the user's.
_CONSTANTS = (ModuleType, BuiltinFunctionType, logging.Logger, torch.dtype, torch.layout, torch.memory_format)
_CONSTANTS += (np.dtype, np.generic, range, slice, type(NotImplemented))  # type: ignore[assignment]
_SURELY_NODES = {dict, OrderedDict, list, set, Buffer}
_LONG = 1 << 16  # characters, from which a string is stored once however many objects hold it
_FEW_ENTRIES = 200  # up to which each entry of a dict is a part of its own
_LONGEST_PATH = 300
# Their `__setstate__` is written in C, and is known to work more than once.
_SETTABLE_AGAIN = ("builtins", "functools", "itertools", "_random", "_io", "numpy.random", "torch._C")


class ObjectSurvey:
    def __init__(
        self, values: dict[str, Any], twins: TokenTable, families: Families, device: torch.device, *, for_folder: bool
    ) -> None:
        """`values` are all the variables, oldest first. Only those that are `add`ed, or that those hold, get nodes."""
        mapped_files.refresh()
        self.values = values
        self.device = device
        self.key_of = families.key_of
        self.memory = Memory(for_folder=for_folder)
        self.nodes: graph.Graph = {}
        self.objects: dict[str, Any] = {}
        self.owners: dict[str, str] = {}  # by path, the variable
        self.parents: dict[str, str] = {}  # by path, the object through which it was first reached
        self.paths: dict[int, str] = {}  # by id
        self.needs: dict[str, set[str]] = {}  # by variable
        self.traits: dict[str, set[str]] = {}
        self.unstored: dict[str, str] = {}  # by path, with the reason
        self.placed: set[str] = set()
        self.effort = 0  # in the time that one small object takes
        self.on_growth: Callable[[], None] = lambda: None
        self._twins = twins
        self._pending: deque[str] = deque()
        self._current = ""  # the path of the object that is being taken apart
        self._constants: dict[int, tuple[Any, list[Any]]] = {}
        self._devices: dict[torch.device, list[Any] | None] = {}
        self._by_cloudpickle = cloudpickle.Pickler(io.BytesIO()).reducer_override
        self._gathered = {id(whole): shard for whole, shard in rank_models.fsdp_gathered()}
        self._frames = {kind: (self._constant(kind), (), None) for kind in (dict, OrderedDict)}
        self._age = {name: age for age, name in enumerate(values)}
        # An older variable that has not been added gets its nodes as soon as another turns out to hold its value.
        self._unadded = {id(value): name for name, value in reversed(values.items())}
        for name, value in reversed(values.items()):
            if type(value) is torch.Tensor and memory.is_array(value):
                self._unadded[id(value.untyped_storage())] = name

    def close(self) -> None:
        """Let go of the variables now, and not at the next garbage collection."""
        vars(self).clear()

    def add(self, names: Iterable[str]) -> None:
        for name in sorted(self.values.keys() & names, key=self._age.__getitem__):
            self._add_variable(name)
            self._drain()
        if self._twins.members:
            self._add_blocks()

    def add_part(self, path: str, step: str, value: object) -> None:
        self._current = path
        self.nodes[path].parts[step] = self._encode(value, path + step)
        self._drain()

    def add_objects(self, values: Iterable[object]) -> None:
        """Objects that live, though no variable may hold them."""
        self._open_variable("<other objects>")
        self._encode(tuple(values), "<other objects>")
        self._drain()

    def store_otherwise(self, path: str, error: Exception) -> None:
        """For an object that its own pickle does not bring back."""
        self._current = path
        value = self.objects[path]
        if _is_its_attributes(value):
            self.nodes[path] = self._encode_anatomy(value, anatomy.of_recipe(_as_attributes(value)), path)
        else:
            self.nodes[path] = self._unstored(unstorable.placeholder(graph.label(path), _reason(value, error)), path)
        self._drain()

    def paths_by_owner(self) -> dict[str, list[str]]:
        """Oldest variable first."""
        found: dict[str, list[str]] = {name: [] for name in self.values if name in self.needs}
        for path in self.nodes:
            found[self.owners[path]].append(path)
        return found

    def buffers(self) -> list[Buffer]:
        return [value for value in self.objects.values() if type(value) is Buffer]

    def note_kinds_of_memory(self) -> None:
        """Call this after the walk, since any tensor may be the one that shows its memory to be paged."""
        for buffer in self.buffers():
            if kind := buffer.kind(self.device):
                self.nodes[self.paths[id(buffer)]].parts[graph.KIND] = kind

    def temporaries(self) -> set[str]:
        """The objects that only this survey holds, because a `__getstate__` or a recipe made them for it."""
        # This is the count of an object that only a dict holds, measured in the same way as the others.
        unheld = next(map(sys.getrefcount, {"": []}.values()))
        counts = zip(self.objects, map(sys.getrefcount, self.objects.values()), strict=True)
        only_ours = [path for path, count in counts if count <= unheld]
        return {path for path in only_ours if self.nodes[path].kind != graph.MEMORY}

    # What recipes call

    def mark(self, trait: str) -> None:
        self.traits[self.owners[self._current]].add(trait)

    def mark_placed(self) -> None:
        self.placed.add(self._current)

    # The walk

    def _open_variable(self, name: str) -> None:
        self._current = graph.variable(name)
        self.owners[self._current] = name
        self.needs[name] = set()
        self.traits[name] = set()

    def _add_variable(self, name: str) -> None:
        if name in self.needs:
            return
        interrupted = self._current
        self._open_variable(name)
        self.nodes[graph.variable(name)] = node = StoredObject(graph.MUTABLE, (), {})
        node.parts[graph.VALUE] = self._encode(self.values[name], name)
        self._current = interrupted

    def _add_blocks(self) -> None:
        """Only with the blocks of which a value holds members can the notebook's changes find their place in it."""
        codes: dict[str, list[int | None]] = {}
        for address, path in self.paths.items():
            codes.setdefault(self.owners[path], []).append(self._twins.members.get(address))
        for name, own in codes.items():
            if tokens := self._twins.blocks_of(own):
                self.add_part(graph.variable(name), graph.BLOCKS, tuple(map(self._twins.get, tokens)))

    def _drain(self) -> None:
        while self._pending:
            self._current = path = self._pending.popleft()
            self.effort += _effort(self.objects[path])
            self.on_growth()
            self.nodes[path] = self._node(self.objects[path], path)

    def _refer(self, value: object, path: str) -> list[Any]:
        """Return a reference to the value's node. A value that is new gets this path, and is queued."""
        owner = self.owners[self._current]
        address = id(value.owner() if type(value) is Buffer else value)
        if address in self._unadded and id(value) not in self.paths:
            self._add_older_variable(self._unadded[address], owner)
        known = self.paths.get(id(value))
        if known is not None:
            if self.owners[known] != owner:
                self.needs[owner].add(self.owners[known])
            return [graph.REFERENCE, known]
        if len(path) > _LONGEST_PATH:
            path = f"{owner}<{xxhash.xxh3_64_hexdigest(path.encode(errors='replace'))}>"
        while path in self.objects:
            path += "'"
        self.paths[id(value)] = path
        self.objects[path] = value
        self.owners[path] = owner
        self.parents[path] = self._current
        self._pending.append(path)
        return [graph.REFERENCE, path]

    def _add_older_variable(self, name: str, holder: str) -> None:
        """An object belongs to the oldest variable that holds it, so walk that one first and then resume the holder."""
        if name in self.needs or self._age[name] > self._age.get(holder, -1):
            return
        interrupted = self._current
        waiting = self._pending
        self._pending = deque()
        self._add_variable(name)
        self._drain()
        self._current = interrupted
        self._pending = waiting

    def _encode(self, value: Any, path: str) -> Any:
        """Encode a value as `graph` describes. This runs for every value, so the common kinds come first."""
        kind = type(value)
        if kind in ATOMS:
            if (kind is str or kind is bytes) and len(value) >= _LONG:
                return self._refer(value, path)
            return value
        if kind is tuple:
            if _are_short_atoms(value):
                return value
            return tuple([self._encode(item, f"{path}[{index}]") for index, item in enumerate(value)])
        if kind in _SURELY_NODES or id(value) in self.paths:
            return self._refer(value, path)
        if id(value) in self._constants:
            return self._constants[id(value)][1]
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            return self._refer(self._gathered.get(id(value), value), path)
        if issubclass(kind, torch.Tensor):
            return self._refer(self._gathered.get(id(value), torch_values.unwrap(value)), path)
        return self._encode_if_value(value, path) or self._refer(value, path)

    def _encode_if_value(self, value: Any, path: str) -> list[Any] | None:
        """None for an object that has an identity, and so is a node."""
        kind = type(value)
        if kind is torch.device:  # torch makes a new one at each question
            if value not in self._devices:
                self._devices[value] = self._by_recipe(value, path)
            return self._devices[value]
        if value is self:
            return [graph.CONTEXT]
        if issubclass(kind, dist.ProcessGroup):
            if value.size() != dist.get_world_size():
                self.mark(s.LAID_OUT)
            return [graph.GROUP, value.group_name]
        if kind is CodeType:
            self.mark(s.CODE)
            return self._call(marshal.loads, (python.marshalled(value),), path)
        if kind is pickle.PickleBuffer:
            return self._call(bytearray, (value.raw().tobytes(),), path)
        if kind is frozenset:
            return self._call(frozenset, (anatomy.of_container(set(value)).items,), path)
        if rank_stored.is_fsdp_class(value):
            return self._by_recipe(value, path)
        if issubclass(kind, enum.Enum) and definitions.is_definition(kind):
            return self._call(kind, (value.value,), path)
        if _is_constant(value):
            return self._constant(value)
        return None

    def _by_recipe(self, value: Any, path: str) -> list[Any] | None:
        recipe = rank_stored.of(value, self)
        if recipe is None:
            return self._constant(value)
        return self._call(recipe[0], recipe[1], path)

    def _call(self, function: Any, arguments: tuple[Any, ...], path: str) -> list[Any]:
        return [graph.CALL, self._encode(function, f"{path}<make>"), self._encode(arguments, f"{path}<of>")]

    def _constant(self, value: Any) -> list[Any] | None:
        if id(value) in self._constants:
            return self._constants[id(value)][1]
        try:
            encoded = [graph.PICKLED, small_values.dumps(value, homeward=True)]
        except Exception:  # as a node, it gets a placeholder and a reason
            _log.debug("A %s could not be pickled as a constant.", type(value).__name__, exc_info=True)
            return None
        self._constants[id(value)] = value, encoded
        return encoded

    # One object

    def _node(self, value: Any, path: str) -> StoredObject:
        kind = type(value)
        if kind is Buffer:
            return StoredObject(graph.MEMORY, (), {})
        if kind is str or kind is bytes:
            return StoredObject(graph.FIXED, (self._encode(kind, path), (value,), None), {})
        if kind is dict and "__builtins__" in value and _is_namespace(value):
            return self._unstored(unstorable.placeholder(graph.label(path), "a module's variables"), path)
        if kind is dict or (kind is OrderedDict and not vars(value)):
            # Most objects of a model or of a list of records are these, so they skip the general way.
            parts: dict[str, Any] = {}
            self._encode_pairs(value.items(), path, parts)
            return StoredObject(graph.MUTABLE, self._frames[kind], parts)
        if kind in anatomy.MAPPINGS or kind in anatomy.COLLECTIONS:
            return self._encode_anatomy(value, anatomy.of_container(value), path)
        try:
            if _is_tied_to_process(value):
                return self._unstored(unstorable.recognise(value, graph.label(path)), path)
            node = self._encode_anatomy(value, self._take_apart(value), path)
        except Exception as error:
            _log.debug("A %s cannot be stored.", kind.__name__, exc_info=True)
            return self._unstored(unstorable.placeholder(graph.label(path), _reason(value, error)), path)
        if unstorable.has_own_resources(kind):
            return node._replace(kind=graph.UNSTORED)
        return node

    def _unstored(self, stand_in: unstorable.Unstorable, path: str) -> StoredObject:
        self.mark(s.UNPICKLABLE)
        if stand_in.reason:
            self.unstored[path] = stand_in.reason
        return StoredObject(graph.UNSTORED, (self._encode(stand_in.make, path), stand_in.arguments, None), {})

    def _take_apart(self, value: Any) -> Anatomy:
        try:
            recipe = self._recipe(value) or anatomy.reduce(value)
        except Exception:
            if not _is_its_attributes(value):
                raise
            # It refuses to be pickled, but there may be weights among its attributes.
            _log.debug("A %s is stored as its bare attributes.", type(value).__name__, exc_info=True)
            self.mark(s.UNPICKLABLE)
            recipe = _as_attributes(value)
        if isinstance(recipe, str):
            recipe = _by_name(value)
        return anatomy.of_recipe(recipe)

    def _recipe(self, value: Any) -> recipes.Recipe | None:
        kind = type(value)
        if issubclass(kind, torch.Tensor | np.ndarray):
            if torch_values.is_dtensor(value) and any(placement.is_partial() for placement in value.placements):
                self.mark(s.LAID_OUT)
            return rank_tensors.recipe(value, self.memory) or remaking.recipe(value)
        if kind is CellType:
            return definitions.reduce_cell(value)
        try:
            recipe = rank_stored.of(value, self) or remaking.recipe(value) or definitions.reduce_cache(value)
        except recipes.MadeForOneProcess:  # this one was made on the ranks
            recipe = None
        if recipe is None and kind is FunctionType:
            return definitions.stored_function(value)
        if recipe is None and issubclass(kind, type):
            return definitions.stored_class(value, self._by_cloudpickle(value))
        return recipe

    def _encode_anatomy(self, value: Any, found: Anatomy, path: str) -> StoredObject:
        make = self._encode(found.make, f"{path}<make>")
        frame = (make, self._encode(found.arguments, f"{path}<of>"), self._encode(found.setter, f"{path}<setter>"))
        parts: dict[str, Any] = {}
        if found.items is not None:
            parts[graph.ITEMS] = self._encode(found.items, path)
        if found.pairs is not None:
            self._encode_pairs(found.pairs, path, parts)
        is_filled_dict = type(found.state) is dict and found.state
        if is_filled_dict and all(type(name) is str for name in found.state):
            for name, item in found.state.items():
                parts[f".{name}"] = self._encode(item, f"{path}.{name}")
        elif found.state is not None:
            parts[graph.STATE] = self._encode(found.state, path + graph.STATE)
        if omitted := _omitted_attributes(value, found):
            parts[graph.OMITTED] = omitted
        is_mutable = found.state is None or found.setter is not None or _can_be_set_again(type(value))
        return StoredObject(graph.MUTABLE if is_mutable else graph.FIXED, frame, parts)

    def _encode_pairs(self, pairs: Collection[tuple[Any, Any]], path: str, parts: dict[str, Any]) -> None:
        if len(pairs) <= _FEW_ENTRIES and all(type(key) is str for key, _ in pairs):
            parts[graph.PAIRS] = ()
            for key, item in pairs:
                parts[f"[{key}]"] = self._encode(item, f"{path}[{key}]")
            return
        encoded = []
        for index, (key, item) in enumerate(pairs):
            step = f"[{key}]" if type(key) in (str, int) else f"[#{index}]"
            encoded.append((self._encode(key, f"{path}<key {index}>"), self._encode(item, path + step)))
        parts[graph.PAIRS] = tuple(encoded)


def _effort(value: Any) -> int:
    kind = type(value)
    if kind is str or kind is bytes:
        return len(value) // 2000
    if kind in anatomy.MAPPINGS or kind in anatomy.COLLECTIONS:
        return 1 + len(value) // 20
    return 1


def _omitted_attributes(value: Any, found: Anatomy) -> tuple[str, ...]:
    """Those that its `__getstate__` leaves out, such as a lock."""
    if type(found.state) is not dict or not found.starts_blank or found.setter is not None:
        return ()
    return tuple(sorted(getattr(value, "__dict__", {}).keys() - found.state.keys()))


def _are_short_atoms(items: tuple[Any, ...]) -> bool:
    kinds = set(map(type, items))
    if not kinds <= ATOMS:
        return False
    if kinds.isdisjoint((str, bytes)):
        return True
    return all(len(item) < _LONG for item in items if type(item) in (str, bytes))


def _is_constant(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, FunctionType | type):
        return not definitions.is_definition(value)
    if kind is BuiltinFunctionType:  # a method of a list is one too, and holds the list
        return value.__self__ is None or isinstance(value.__self__, ModuleType | type)
    if issubclass(kind, slice):
        return _are_short_atoms((value.start, value.stop, value.step))
    return issubclass(kind, (*_CONSTANTS, enum.Enum, torch.Size)) or str(kind.__module__).endswith(
        (".placement_types", "typing")
    )


def _is_its_attributes(value: Any) -> bool:
    kind: Any = type(value)
    return kind.__new__ is object.__new__ and bool(getattr(value, "__dict__", None))


def _as_attributes(value: Any) -> recipes.Recipe:
    return recipes.in_place(object.__new__, (type(value),), vars(value), recipes.set_attributes)


def _by_name(value: Any) -> recipes.Recipe:
    """For an object that pickles as the name under which its module has it."""
    return cloudpickle.loads, (small_values.dumps(value, homeward=True),)


def _is_namespace(mapping: dict[Any, Any]) -> bool:
    return getattr(sys.modules.get(str(mapping.get("__name__"))), "__dict__", None) is mapping


_tied: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def _is_tied_to_process(value: Any) -> bool:
    kind = type(value)
    if kind not in _tied:
        _tied[kind] = unstorable.is_tied_to_process(kind)
    is_standard_stream = _tied[kind] and isinstance(value, io.IOBase) and recipes.of(value) is not None
    return _tied[kind] and not is_standard_stream


def _can_be_set_again(kind: type) -> bool:
    """A `__setstate__` that is written in C may ignore a second call, as pybind11's does, or free memory in use."""
    setter = getattr(kind, "__setstate__", None)
    if setter is None or isinstance(setter, FunctionType):
        return True
    home = getattr(setter, "__objclass__", kind).__module__
    return type(kind).__name__ != "pybind11_type" and home.startswith(_SETTABLE_AGAIN)


def _reason(value: Any, error: Exception) -> str:
    name = type(value).__name__
    if isinstance(error, TypeError) and "pickle" in str(error):
        return f"a {name}"
    return f"a {name}: {text.shorten(text.summary(error), 100)}"
