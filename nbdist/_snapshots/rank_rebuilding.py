"""Makes a rank's objects what a stored graph says: by refilling those that have a living partner, or else anew."""

import logging
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .._compat import rank_groups, rank_stored
from .._faults.rank_families import Families
from .._protocol.snapshots import Region
from .._serialize import anatomy
from .._serialize.anatomy import Anatomy
from . import graph, unstorable
from . import rank_memory_kinds as kinds
from .graph import Graph, StoredObject
from .rank_memory import Buffer
from .rank_sources import ChunkReader

_log = logging.getLogger(__name__)


class Context:
    """What recipes ask of the process in which they are restored."""

    def __init__(self, reader: ChunkReader, families: Families, groups: Mapping[str, str], era: object) -> None:
        """An `era` keeps the keys of DDP models from a folder apart from those that this world gave out."""
        self.reader = reader
        self.device = reader.device
        self._families = families
        self._groups = groups
        self._era = era

    def group(self, name: str) -> Any:
        found = rank_groups.by_name().get(self._groups.get(name, name))
        if found is None:
            raise LookupError("it holds a process group that is gone")
        return found

    def adopt(self, ddp: Any, key: object) -> None:
        self._families.adopt(ddp, key if self._era is None else (self._era, key))


class Rebuilder:
    def __init__(self, stored: Graph, regions: Mapping[str, Region], context: Context) -> None:
        self.objects: dict[str, Any] = {}
        self._stored = stored
        self._regions = regions
        self._reader = context.reader
        self._context = context
        self._living: set[str] = set()
        self._done: set[str] = set()
        self._untouched: set[str] = set()
        self._errors: dict[str, Exception] = {}
        self._constants: dict[bytes, Any] = {}
        self._filled: list[str] = []

    def stand_in(self, path: str, living: Any) -> None:
        """Use this object for the path. Neither it nor anything that it holds is looked at."""
        self.objects[path] = living
        self._done.add(path)

    def reuse(self, path: str, living: Any, *, unchanged: bool) -> None:
        """Refill this object as the path's node says, unless it is like that already."""
        self.objects[path] = living
        self._living.add(path)
        if unchanged and not rank_stored.needs_finishing(living):
            self._untouched.add(path)

    def value_of(self, name: str) -> Any:
        """Restore a variable's objects. If that fails, so does every other variable that holds one of them."""
        root = graph.variable(name)
        order = list(self._children_first(root))
        already_filled = len(self._filled)
        try:
            for path in order:
                if path in self._errors:
                    raise self._errors[path]
                if path != root:
                    self._complete(path)
            value = self.decode(self._stored[root].parts[graph.VALUE])
            self._finish(self._filled[already_filled:])
        except Exception as error:
            self._errors.update(dict.fromkeys(order, error))
            raise
        self._done.update(order)
        return value

    def try_out(self, path: str) -> None:
        """Make one object, and what it holds, without the steps that would change the process."""
        for other in list(self._children_first(path)):
            self._done.add(other)
            self._complete(other)

    def _children_first(self, root: str) -> Iterator[str]:
        """The order in which pickle would complete them, which a `__setstate__` or a `__hash__` may rely on."""
        seen = {root}
        stack = [(root, iter(graph.children(self._stored[root])))]
        while stack:
            path, children = stack[-1]
            child = next(children, None)
            if child is None:
                stack.pop()
                yield path
            elif child not in seen and child not in self._done:
                seen.add(child)
                stays = child in self._living and self._stored[child].kind == graph.UNSTORED
                stack.append((child, iter([] if stays else graph.children(self._stored[child]))))

    def _complete(self, path: str) -> None:
        node = self._stored[path]
        target = self._get(path)
        is_living = path in self._living
        if node.kind == graph.MEMORY:
            if is_living:
                self._reader.overwrite(target, self._regions[path])
            return
        if type(target) is unstorable.Placeholder:
            return
        if is_living and (node.kind != graph.MUTABLE or path in self._untouched):
            return
        found = self._anatomy(node)
        if is_living:
            blank = found.setter is None and (found.starts_blank or type(target) in anatomy.MAPPINGS)
            anatomy.refill(target, found, blank=blank, spared=node.parts.get(graph.OMITTED, ()))
        else:
            self._fill_new(node, target, found)
        self._filled.append(path)

    def _fill_new(self, node: StoredObject, target: Any, found: Anatomy) -> None:
        try:
            anatomy.fill(target, found)
        except Exception:
            if self._placeholder_in(node) is None or type(found.state) is not dict:
                raise
            # Its `__setstate__` has tried to use what is missing. The other attributes are still of value.
            _log.debug("A %s with a missing part gets its bare attributes.", type(target).__name__, exc_info=True)
            vars(target).update(found.state)

    def _placeholder_in(self, node: StoredObject) -> unstorable.Placeholder | None:
        held = (self.objects.get(child) for child in graph.children(node))
        return next((value for value in held if type(value) is unstorable.Placeholder), None)

    def _make(self, node: StoredObject) -> Any:
        """What is made from a placeholder, as `enumerate(generator)` would be, is missing too."""
        make = self.decode(node.frame[0])
        arguments = self.decode(node.frame[1])
        try:
            return make(*arguments)
        except Exception:
            placeholder = self._placeholder_in(node)
            if placeholder is None:
                raise
            _log.debug("An object could not be made from a placeholder, and is missing too.", exc_info=True)
            return placeholder

    def _get(self, path: str) -> Any:
        """The object, which may not be filled yet if it is in a cycle."""
        if path not in self.objects:
            node = self._stored[path]
            if node.kind == graph.MEMORY:
                made: Any = self._new_buffer(path)
            else:
                made = self._make(node)
            self.objects.setdefault(path, made)
        return self.objects[path]

    def _new_buffer(self, path: str) -> Buffer:
        region = self._regions[path]
        kind = kinds.stored_in(self._stored[path])
        if not kinds.is_special(kind):
            return self._reader.new_buffer(region)
        buffer = Buffer(kinds.allocate(region.size, kind, graph.label(path)).untyped_storage())
        self._reader.overwrite(buffer, region)
        return buffer

    def _anatomy(self, node: StoredObject) -> Anatomy:
        parts = node.parts
        attributes = {step[1:]: self.decode(item) for step, item in parts.items() if step[0] == "."}
        pairs = self.decode(parts.get(graph.PAIRS))
        if pairs is not None:
            pairs += tuple((step[1:-1], self.decode(item)) for step, item in parts.items() if step[0] == "[")
        return Anatomy(
            make=self.decode(node.frame[0]),
            arguments=(),
            state=attributes or self.decode(parts.get(graph.STATE)),
            items=self.decode(parts.get(graph.ITEMS)),
            pairs=pairs,
            setter=self.decode(node.frame[2]),
        )

    def decode(self, encoded: Any) -> Any:
        if type(encoded) is tuple:
            return tuple([self.decode(item) for item in encoded])
        if type(encoded) is not list:
            return encoded
        tag = encoded[0]
        if tag == graph.REFERENCE:
            return self._get(encoded[1])
        if tag == graph.PICKLED:
            if encoded[1] not in self._constants:
                self._constants[encoded[1]] = pickle.loads(encoded[1])
            return self._constants[encoded[1]]
        if tag == graph.CALL:
            return self.decode(encoded[1])(*self.decode(encoded[2]))
        if tag == graph.GROUP:
            return self._context.group(encoded[1])
        return self._context

    def _finish(self, paths: Iterable[str]) -> None:
        """Do what needs whole objects around it."""
        filled = {path: self.objects[path] for path in paths}
        rank_stored.finish(filled.values(), self._context)
        for path, value in filled.items():
            if graph.STATE_DICT in self._stored[path].parts:
                value.load_state_dict(self.decode(self._stored[path].parts[graph.STATE_DICT]))
