"""The rank's half of the variable rules: it takes shipments in, and tells what became of them."""

from typing import Any

from .._protocol import messages as m
from .._protocol.messages import Fingerprint
from .._serialize import arrays, definitions, memory, pickling
from . import object_state, rank_references
from .fingerprint import ATOMS, Fingerprinter
from .tokens import TokenTable

# Noticing a change in place only serves later messages, so it looks at no more objects than this for each name.
_WATCH_LIMIT = 2000
_LIGHT = ATOMS | {tuple}


class Variables:
    def __init__(self, namespace: dict[str, Any], device: str) -> None:
        self._namespace, self._device = namespace, device
        self._table = TokenTable()
        self._fingerprints: dict[int, Fingerprint] = {}  # each object as it arrived
        self._glimpses: dict[int, Fingerprint] = {}  # the same for large arrays, by sampling
        self._parked: dict[int, Any] = {}  # lost their name here, but the notebook may have another for them
        self._replaced = TokenTable()  # the forerunners of what arrived for this cell
        self._staged: tuple[Any, arrays.Unpacker, dict[int, Fingerprint]] | None = None
        self._before: dict[str, int] = {}
        self._held: list[object] = []
        self._in_use: Any = None
        self._fingerprinter = Fingerprinter(self._token)
        self._glimpser = Fingerprinter(self._token, lambda a: (memory.sample if _is_large(a) else memory.digest)(a))

    def _token(self, value: object) -> int:
        tokens = self._table.tokens(value)
        return tokens[0] if tokens else -id(value)

    def trace(self, request: m.Trace) -> m.Traced:
        return rank_references.trace(request, self._namespace, self._table)

    def compare(self, request: m.Compare) -> m.Compared:
        changed, reframed = set(), set()
        for token in request.tokens:
            if (value := self._table.get(token)) is not None:
                now, then = self._fingerprinter.node(value).fingerprint, self._fingerprints[token]
                if now != then:
                    changed.add(token)
                if now.frame != then.frame:
                    reframed.add(token)
        return m.Compared(frozenset(changed), frozenset(reframed), self._dropped())

    def stage(self, request: m.Stage) -> m.Staged:
        self._staged = None
        needed = {token: self._table.get(token) for token in request.needs}
        if gone := [token for token, value in needed.items() if value is None]:
            return m.Staged(self._dropped() + gone, ok=False)
        loader = pickling.Loader(request.parcel, device=self._device, resolve=needed.__getitem__)
        try:
            self._staged = loader.load(), loader.unpacker, request.fingerprints
        except arrays.Moved as moved:
            self._table.remove(moved.args[0])
            return m.Staged([moved.args[0]], ok=False)
        return m.Staged([], ok=True)

    def attempt(self, request: m.Try) -> m.Done:
        pickling.Loader(request.parcel, device=self._device).load()
        return m.Done()

    def prepare(self, preamble: m.Preamble) -> None:
        staged, self._staged = self._staged, None
        try:
            for name in preamble.hide:
                self._unbind(name)
            if preamble.commit:
                assert staged is not None
                self._commit(*staged)
                self._replaced.sweep()
            for token in preamble.release:
                self._table.remove(token)
                self._forget(token)
            definitions.import_all(preamble.imports)
        finally:
            self._mark()

    def _mark(self) -> None:
        """Note each name's value, to recognise it after the cell.

        Holding one keeps a new object from taking its id, but also keeps the cell from freeing it. So only what
        may be the notebook's is held: the ranks' own value, replaced by another, is still their own.
        """
        values, known = list(self._namespace.values()), self._table.addresses()
        self._before = dict(zip(self._namespace, map(id, values), strict=False))
        self._held = [value for value in values if type(value) in _LIGHT or id(value) in known]

    def _commit(self, shipment: Any, unpacker: arrays.Unpacker, fingerprints: dict[int, Fingerprint]) -> None:
        values, patches, self._in_use, arrivals = shipment
        unpacker.reseat()
        for _, target, state in patches:
            object_state.set_state(target, state)
        for name, value in values.items():
            self._unbind(name)
            self._namespace[name] = value
        for token, value in arrivals:
            if (old := self._table.get(token)) is not None and old is not value:
                self._replaced.add(token, old)
                self._parked.pop(token, None)
            self._table.add(token, value)
        for token, value, *_ in (*arrivals, *patches):
            self._fingerprints[token] = fingerprints.get(token) or self._fingerprinter.node(value).fingerprint
            if memory.is_array(value) and _is_large(value):
                self._glimpses[token] = self._glimpser.node(value).fingerprint

    def _unbind(self, name: str) -> None:
        value = self._namespace.pop(name, None)
        for item in value if type(value) is tuple else (value,):
            self._parked.update(dict.fromkeys(self._table.tokens(item), item))

    def account(self, preamble: m.Preamble) -> m.Writes:
        bound = {name: self._namespace[name] for name in self._rebound()}
        deleted = tuple(self._before.keys() - self._namespace.keys())
        self._before, self._held, self._in_use = {}, [], None
        stranded = self._find_stranded(preamble.holders) if preamble.commit else frozenset()
        self._table.sweep()
        edited = tuple(name for name in preamble.watch if name not in bound and self._was_edited(name))
        atoms = frozenset(name for name, value in bound.items() if type(value) in ATOMS)
        paths = {name: definitions.import_path(value) for name, value in bound.items()}
        return m.Writes(paths, atoms, deleted, edited, stranded)

    def _find_stranded(self, holders: tuple[str, ...]) -> frozenset[int]:
        old, self._replaced = self._replaced, TokenTable()
        start = m.Trace(frozenset(holders if old.addresses() else ()), frozenset())
        return rank_references.trace(start, self._namespace, old).tokens

    def identify_classes(self, serial: int) -> None:
        """The class that a cell defines on each rank is one class to the notebook."""
        for name in self._rebound():
            if issubclass(type(value := self._namespace[name]), type) and definitions.is_definition(value):
                definitions.identify(value, f"{serial}:{name}")

    def _rebound(self) -> list[str]:
        mark = self._before.get
        return [name for name, value in list(self._namespace.items()) if mark(name) != id(value)]

    def _was_edited(self, name: str) -> bool:
        value = self._namespace.get(name)
        pending = [] if type(value) in ATOMS else list(self._fingerprinter.roots(value))
        seen = set(pending)
        for token in pending:
            if (value := self._table.get(token)) is None or len(seen) > _WATCH_LIMIT:
                continue
            node = self._glimpser.node(value)
            if node.fingerprint != self._glimpses.get(token, self._fingerprints[token]):
                return True
            pending += (fresh := {*node.in_frame, *node.in_state} - seen)
            seen |= fresh
        return False

    def _dropped(self) -> list[int]:
        dropped = [token for token in self._table.take_dropped() if self._table.get(token) is None]
        for token in dropped:
            self._forget(token)
        return dropped

    def _forget(self, token: int) -> None:
        for table in (self._fingerprints, self._glimpses, self._parked):
            table.pop(token, None)


def _is_large(array: Any) -> bool:
    return bool(array.nbytes >= memory.LARGE)
