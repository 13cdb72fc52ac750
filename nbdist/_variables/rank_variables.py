"""The rank's half of the variable rules: it takes shipments in, and tells what became of them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from .._base import collector
from .._compat import torch_text
from .._protocol import messages as m
from .._protocol.channel import Link
from .._serialize import arrays, definitions, memory, pickling
from . import object_state, rank_patches, rank_references
from .blocks import ATOMS
from .ledger import RANK_NAMES
from .rank_changes import Changes
from .tokens import INDEX_BITS, TokenTable

_THINKING = 0.3  # seconds without a request, from which the user is taken to have paused
_DOORS = {"globals", "locals", "vars", "eval", "exec", "__import__", "get_ipython", "breakpoint"}
_LIGHT = ATOMS | {tuple}


class _LetGo(Exception):
    """A shipment refers to a member of the block with this token, and the rank has it no longer."""


def _resolve(needed: dict[int, Any], code: int) -> Any:
    token, index = divmod(code, 1 << INDEX_BITS)
    if (found := needed[token].members[index] if token else needed[code]) is None:
        raise _LetGo(token)
    return found


class Variables:
    def __init__(self, namespace: dict[str, Any], device: str, note: Callable[[str], None]) -> None:
        self.patches = rank_patches.Patches(note)
        self._namespace, self._device = namespace, device
        self.twins = TokenTable()
        self._changes = Changes(self.twins)
        self._parked: dict[int, Any] = {}  # lost their name here, but the notebook may have another for them
        self._replaced = TokenTable()  # the forerunners of what arrived for this cell
        self._staged: tuple[Any, arrays.Unpacker, dict[int, int]] | None = None
        self._before: dict[str, int] = {}
        self._held: list[object] = []
        self._in_use: Any = None
        self._aside: dict[str, Any] = {}
        self._ages: dict[str, None] = {}  # the names, in the order in which they were last bound
        self._running: m.Preamble | None = None

    @property
    def in_cell(self) -> bool:
        return self._running is not None

    def are_atoms(self, names: Iterable[str] | None) -> bool:
        """Whether code that uses only these names has nothing but numbers and strings to work with."""
        values = self._namespace
        return names is not None and all(type(values[n]) in ATOMS if n in values else n not in _DOORS for n in names)

    def trace(self, request: m.Trace) -> m.Traced:
        return rank_references.trace(request, self._namespace, self.twins)

    def compare(self, request: m.Compare) -> m.Compared:
        changed, reframed = self._changes.among(request.tokens)
        agreed = self._changes.agreeing(
            {token: request.notebooks[token] for token in changed & request.notebooks.keys()}
        )
        return m.Compared(changed, reframed, agreed, self._dropped())

    def stage(self, request: m.Stage) -> m.Staged:
        self._staged = None
        needed = {token: self.twins.get(token) for token in request.needs}
        if gone := [token for token, value in needed.items() if value is None]:
            return m.Staged(self._dropped() + gone, ok=False)
        loader = pickling.Loader(request.parcel, device=self._device, resolve=partial(_resolve, needed))
        try:
            with collector.paused():
                self._staged = loader.load(), loader.unpacker, request.digests
        except _LetGo as gone_from:
            return m.Staged([gone_from.args[0]], ok=False)
        except arrays.LayoutChanged as moved:
            self.twins.remove(moved.args[0])
            return m.Staged([moved.args[0]], ok=False)
        return m.Staged([], ok=True)

    def unstage(self, _: m.Unstage) -> m.Done:
        self._staged = None
        return m.Done()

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
                with collector.paused():
                    self._commit(*staged)
                self._replaced.sweep()
            with self._changes.retiring(set(preamble.release)):
                for token in preamble.release:
                    self.twins.remove(token)
                    self._forget(token)
            definitions.import_all(preamble.imports)
            rank_patches.import_with(preamble.extensions)
            if preamble.commit or preamble.hide:
                self.patches.follow(self._namespace)
        finally:
            self._mark(preamble)

    def _mark(self, preamble: m.Preamble) -> None:
        """Note each name's value, to recognise it after the cell.

        Holding one keeps a new object from taking its id, but also keeps the cell from freeing it. So a value is
        held only where a missed assignment would let the notebook's win. One that is set aside shows even the
        assignment of the same object.
        """
        self._running = preamble
        self._aside = {name: self._namespace.pop(name) for name in preamble.aside if name in self._namespace}
        values, known = list(self._namespace.values()), self.twins.addresses()
        self._before = dict(zip(self._namespace, map(id, values), strict=False))
        members = self.twins.members
        self._held = [value for value in values if type(value) in _LIGHT or id(value) in known or id(value) in members]
        self._held += map(self._namespace.get, preamble.contested)

    def _commit(self, shipment: Any, unpacker: arrays.Unpacker, digests: dict[int, int]) -> None:
        values, patches, self._in_use, arrivals = shipment
        for _, target, state in patches:
            object_state.set_layout(target, state)
            if memory.is_tensor(target) and target.is_leaf and self.twins.tokens(target.grad):
                target.grad = None  # it was the notebook's, and the patch brings whatever that has now
        unpacker.reseat()
        for _, target, state in patches:
            object_state.set_state(target, state)
        for name, value in values.items():
            self._unbind(name)
            self._namespace[name] = value
        self._note_bound(sorted(values, key=lambda name: not definitions.is_definition(values[name])))
        replaced = {
            token for token, value in arrivals if (old := self.twins.get(token)) is not None and old is not value
        }
        with self._changes.retiring(replaced):
            for token in replaced:
                self._replaced.add(token, self.twins.get(token))
                self._parked.pop(token, None)
            for token, value in arrivals:
                self.twins.add(token, value)
        self._changes.forget(token for token, _ in arrivals)
        self._changes.start_from([(token, value) for token, value, *_ in (*arrivals, *patches)], digests)

    def _unbind(self, name: str) -> None:
        value = self._namespace.pop(name, None)
        for item in value if type(value) is tuple else (value,):
            self._parked.update(dict.fromkeys(self.twins.tokens(item), item))

    def account(self, preamble: m.Preamble) -> m.Writes:
        bound = {name: self._namespace[name] for name in self._rebound()}
        deleted = tuple(self._before.keys() - self._namespace.keys())
        replaced = deleted or bound.keys() & (self._before.keys() | self._aside.keys())
        self._namespace.update({name: value for name, value in self._aside.items() if name not in bound})
        self._note_bound(bound)
        edits, self._running = self._changes.after_cell(preamble), None
        self._before, self._held, self._in_use, self._aside = {}, [], None, {}
        stranded = self._find_stranded(preamble.holders) if preamble.commit else frozenset()
        if replaced or preamble.commit or preamble.release:  # it takes time for each object
            self._changes.sweep()
            self.twins.sweep()
        atoms = frozenset(name for name, value in bound.items() if type(value) in ATOMS)
        paths = {name: definitions.import_path(value) for name, value in bound.items()}
        return m.Writes(paths, atoms, deleted, edits, stranded)

    def _note_bound(self, names: Iterable[str]) -> None:
        for name in names:
            self._ages.pop(name, None)
            self._ages[name] = None

    def by_age(self, names: Collection[str]) -> dict[str, Any]:
        """The values of those of these names that are bound, oldest first."""
        rebound = self._rebound() if self.in_cell else []
        values = self._aside | self._namespace
        order = [name for name in (*self._ages, *sorted(set(names) - self._ages.keys())) if name not in rebound]
        return {name: values[name] for name in (*order, *rebound) if name in names and name in values}

    def unreported(self, copies: Iterable[str]) -> tuple[frozenset[int], set[str]]:
        """The twins that were changed, and the names that were written, of which the notebook has not heard yet."""
        edited = self._changes.unreported(self._running)
        names = {
            name for name in copies if edited and edited & self.trace(m.Trace(frozenset([name]), frozenset())).tokens
        }
        return edited, names.union(self._rebound() if self.in_cell else ()) - RANK_NAMES

    def replace(
        self,
        values: dict[str, Any],
        unbind: Iterable[str],
        *,
        order: Iterable[str] = (),
        release: Iterable[int] = (),
        twins: Sequence[tuple[int, Any]] = (),
        edited: frozenset[int] = frozenset(),
    ) -> None:
        """Take in restored values. `twins` are the notebook's objects in them, and `order` has the oldest first."""
        for name in unbind:
            self._namespace.pop(name, None)
        self._namespace.update(values)
        self._ages = dict.fromkeys((*order, *self._ages, *values))
        for token in (*release, *dict(twins)):
            self.twins.remove(token)
            self._forget(token)
        for token, value in twins:
            self.twins.add(token, value)
        self._changes.start_from(twins, {})
        self._changes.take_as_changed(edited.intersection(dict(twins)))

    def use_idle_time(self, link: Link) -> None:
        """Until the next request, at most."""
        if self._changes.unchecked and not link.poll(_THINKING):
            link.send(0, self._changes.check(takewhile(lambda _: not link.poll(0), list(self._changes.unchecked))))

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
        rebound = [name for name, value in list(self._namespace.items()) if mark(name) != id(value)]
        return [name for name in rebound if not torch_text.is_compilers_global(name)]

    def _dropped(self) -> list[int]:
        dropped = [token for token in self.twins.take_dropped() if self.twins.get(token) is None]
        for token in dropped:
            self._forget(token)
        return dropped

    def _forget(self, token: int) -> None:
        self._changes.forget([token])
        self._parked.pop(token, None)
