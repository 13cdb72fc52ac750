"""A rank's side of `sync.py`: it takes shipments in, and reports what each cell wrote.

For one cell, the notebook's requests arrive in this order. The first three come only where they are needed.

    trace     where do the rank's objects lead?
    compare   which twins has the rank changed?
    stage     unpickle a shipment, and hold it aside
    prepare   just before the cell: commit the shipment, and note the value of each name
    account   just after the cell: tell which names were bound or deleted, and which twins were changed
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from .._base import collector
from .._compat import torch_text
from .._protocol import messages as m
from .._protocol.channel import Link
from .._serialize import arrays, definitions, memory, pickling
from . import object_state, places, rank_patches, rank_references
from .blocks import ATOMS
from .ledger import RANK_NAMES
from .rank_changes import Changes
from .tokens import INDEX_BITS, TokenTable

_THINKING = 0.3  # seconds without a request, from which the user is taken to have paused
# Through these, code can reach objects that it does not name.
_INTROSPECTION = {"globals", "locals", "vars", "eval", "exec", "__import__", "get_ipython", "breakpoint"}
_ATOMS_AND_TUPLES = ATOMS | {tuple}


class _Unpickled(NamedTuple):
    """A shipment that is staged, and not yet committed."""

    shipment: Any  # as `shipment.pack` lays it out
    unpacker: arrays.Unpacker
    digests: dict[int, int]


class _LetGo(Exception):
    """A shipment refers to a member of the block with this token, and the rank has it no longer."""


def _resolve(needed: dict[int, Any], code: int) -> Any:
    """Return the object that a shipment refers to. `code` is a token, or the code of a block's member."""
    block_token, index = divmod(code, 1 << INDEX_BITS)
    if block_token:
        found = needed[block_token].members[index]
    else:
        found = needed[code]
    if found is None:
        raise _LetGo(block_token)
    return found


class Variables:
    def __init__(self, namespace: dict[str, Any], device: str, note: Callable[[str], None]) -> None:
        self.patches = rank_patches.Patches(note)
        self.twins = TokenTable()
        self._namespace = namespace
        self._preloaded = dict(namespace)  # such as `torch`, which come back when the notebook's value is withdrawn
        self._device = device
        self._changes = Changes(self.twins)
        self._parked: dict[int, Any] = {}  # twins that lost their name here, though the notebook may have another
        self._ages: dict[str, None] = {}  # the names, in the order in which they were last bound
        self._staged: _Unpickled | None = None

        # These last for one cell.
        self._running: m.Preamble | None = None
        self._replaced = TokenTable()  # the old twins that the cell's shipment replaced
        self._before: dict[str, int] = {}  # the id of each name's value
        self._held: list[object] = []  # the values whose ids must not be used again
        self._in_use: Any = None  # the shipment's definitions and blocks, which no name may be holding
        self._aside: dict[str, Any] = {}  # the variables that are out of the namespace, to see if they get assigned

    @property
    def in_cell(self) -> bool:
        return self._running is not None

    def are_atoms(self, names: Iterable[str] | None) -> bool:
        """Whether code that uses only these names has nothing but numbers and strings to work with."""
        if names is None:
            return False
        for name in names:
            if name in self._namespace:
                if type(self._namespace[name]) not in ATOMS:
                    return False
            elif name in _INTROSPECTION:
                return False
        return True

    def trace(self, request: m.Trace) -> m.Traced:
        return rank_references.trace(request, self._namespace, self.twins)

    def compare(self, request: m.Compare) -> m.Compared:
        changed, reframed = self._changes.among(request.tokens)
        changed_on_both_sides = changed & request.notebooks.keys()
        agreed = self._changes.agreeing({token: request.notebooks[token] for token in changed_on_both_sides})
        return m.Compared(changed=changed, reframed=reframed, agreed=agreed, dropped=self._dropped())

    def stage(self, request: m.Stage) -> m.Staged:
        """Unpickle a shipment. If it refers to an object that is gone, say so, and the notebook will send that too."""
        self._staged = None
        needed = {token: self.twins.get(token) for token in request.needs}
        gone = [token for token, value in needed.items() if value is None]
        if gone:
            return m.Staged(dropped=self._dropped() + gone, ok=False)
        loader = pickling.Loader(request.parcel, device=self._device, resolve=partial(_resolve, needed))
        try:
            with collector.paused():
                self._staged = _Unpickled(loader.load(), loader.unpacker, request.digests)
        except _LetGo as error:
            return m.Staged(dropped=[error.args[0]], ok=False)
        except arrays.LayoutChanged as error:
            self.twins.remove(error.args[0])
            return m.Staged(dropped=[error.args[0]], ok=False)
        return m.Staged(dropped=[], ok=True)

    def unstage(self, _: m.Unstage) -> m.Done:
        self._staged = None
        return m.Done()

    def disown(self, _: m.Disown) -> m.Done:
        for token, _value in self.twins:
            self.twins.remove(token)
            self._forget(token)
        self.twins.take_dropped()
        self._staged = None
        return m.Done()

    def attempt(self, request: m.Try) -> m.Done:
        pickling.Loader(request.parcel, device=self._device).load()
        return m.Done()

    def prepare(self, preamble: m.Preamble) -> None:
        """Do what the notebook asks for before a cell. `account` must follow, even if this raises."""
        staged, self._staged = self._staged, None
        try:
            for name in preamble.hide:
                self._unbind(name)
                if name in self._preloaded:
                    self._namespace[name] = self._preloaded[name]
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
        """Note the id of each name's value, to tell after the cell which names it has assigned.

        A new object can take the id of a freed one, and so hide an assignment. Holding the old value prevents that, but
        also keeps the cell from freeing it. So a value is held only where a missed assignment would let the notebook's
        win. A name that is set aside shows even the assignment of the very same object.
        """
        self._running = preamble
        self._aside = {name: self._namespace.pop(name) for name in preamble.aside if name in self._namespace}
        values = list(self._namespace.values())
        self._before = dict(zip(self._namespace, map(id, values), strict=False))
        twin_ids = self.twins.addresses()
        member_ids = self.twins.members
        self._held = []
        for value in values:
            if type(value) in _ATOMS_AND_TUPLES or id(value) in twin_ids or id(value) in member_ids:
                self._held.append(value)
        self._held += map(self._namespace.get, preamble.contested)

    def _commit(self, shipment: Any, unpacker: arrays.Unpacker, digests: dict[int, int]) -> None:
        """Patch the twins, assign the names, and start to track the objects that have arrived."""
        values, patches, self._in_use, arrivals = shipment
        for _, target, state in patches:
            object_state.set_layout(target, state)
            if memory.is_tensor(target) and target.is_leaf and self.twins.tokens(target.grad):
                target.grad = None  # It was the notebook's, and the patch brings whatever that has now.
        unpacker.reseat()
        for _, target, state in patches:
            object_state.set_state(target, state)

        for name, value in values.items():
            self._unbind(name)
            self._namespace[name] = value
        # Classes and functions count as older than the values that use them.
        self._note_bound(sorted(values, key=lambda name: not definitions.is_definition(values[name])))

        self._add_twins(arrivals)
        patched = [(token, target) for token, target, _ in patches]
        self._changes.start_from([*arrivals, *patched], digests)

    def _add_twins(self, arrivals: list[tuple[int, Any]]) -> None:
        replaced = set()
        for token, value in arrivals:
            old = self.twins.get(token)
            if old is not None and old is not value:
                replaced.add(token)
        with self._changes.retiring(replaced):
            for token in replaced:
                self._replaced.add(token, self.twins.get(token))
                self._parked.pop(token, None)
            for token, value in arrivals:
                self.twins.add(token, value)
        self._changes.forget(token for token, _ in arrivals)

    def _unbind(self, name: str) -> None:
        """Take a name away, but keep its twins, in case the notebook still has them under another name."""
        value = self._namespace.pop(name, None)
        items = value if type(value) is tuple else (value,)
        for item in items:
            self._parked.update(dict.fromkeys(self.twins.tokens(item), item))

    def account(self, preamble: m.Preamble) -> m.Writes:
        """Return what the cell that has just ended wrote."""
        bound = {name: self._namespace[name] for name in self._rebound()}
        deleted = tuple(self._before.keys() - self._namespace.keys())
        overwritten = bound.keys() & (self._before.keys() | self._aside.keys())
        self._namespace.update({name: value for name, value in self._aside.items() if name not in bound})
        self._note_bound(bound)
        edits = self._changes.after_cell(preamble)

        self._running = None
        self._before = {}
        self._held = []
        self._in_use = None
        self._aside = {}
        stranded = self._find_stranded(preamble.holders) if preamble.commit else frozenset()
        # A sweep takes time for each twin, so it is done only if some may have lost their last holder.
        lost_a_value = bool(deleted or overwritten)
        if lost_a_value or preamble.commit or preamble.release:
            self._changes.sweep()
            self.twins.sweep()

        atoms = frozenset(name for name, value in bound.items() if type(value) in ATOMS)
        import_paths = {name: definitions.import_path(value) for name, value in bound.items()}
        return m.Writes(bound=import_paths, atoms=atoms, deleted=deleted, edits=edits, stranded=stranded)

    @contextmanager
    def set_aside(self) -> Iterator[m.Writes]:
        """Account for the running cell so far, and afterwards begin to follow it again.

        It can then reach what other cells have brought meanwhile too.
        """
        running = self._running
        assert running is not None
        in_use = self._in_use
        known = {token for token, _ in self.twins}
        watched = {*running.watch, *self._changes.watched_again(running)}
        try:
            yield self.account(running)
        finally:
            watched |= {token for token, _ in self.twins} - known
            self._mark(m.Preamble(contested=running.contested, watch=tuple(watched)))
            self._in_use = in_use

    def _note_bound(self, names: Iterable[str]) -> None:
        for name in names:
            self._ages.pop(name, None)
            self._ages[name] = None

    def by_age(self, names: Collection[str]) -> dict[str, Any]:
        """Return the values of those of these names that are bound, oldest first."""
        rebound = self._rebound() if self.in_cell else []
        values = self._aside | self._namespace
        of_unknown_age = sorted(set(names) - self._ages.keys())
        older = [name for name in (*self._ages, *of_unknown_age) if name not in rebound]
        present = values.keys() & names
        return {name: values[name] for name in (*older, *rebound) if name in present}

    def has_long_check_due(self) -> bool:
        """Whether cells have reached more of the notebook's values than could be checked for changes at their end."""
        return bool(self._changes.unchecked)

    def unreported(self, copies: Iterable[str]) -> tuple[frozenset[int], set[str]]:
        """Return the changed twins and the written names of which the notebook has not heard yet.

        `copies` are the names that the notebook takes for unchanged copies of its own values.
        """
        edited = self._changes.unreported(self._running)
        written = set()
        if edited:
            for name in copies:
                reached = self.trace(m.Trace(names=frozenset([name]), tokens=frozenset()))
                if edited & reached.tokens:
                    written.add(name)
        if self.in_cell:
            written.update(self._rebound())
        return edited, written - RANK_NAMES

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
        if any(name.startswith(places.PREFIX) for name in values):
            self.patches.follow(self._namespace)

    def use_idle_time(self, link: Link) -> None:
        """Once the user has paused, check twins until all are done or the next request arrives."""
        if not self._changes.unchecked or link.poll(_THINKING):
            return
        while_idle = takewhile(lambda _: not link.poll(0), list(self._changes.unchecked))
        link.send(0, self._changes.check(while_idle))

    def _find_stranded(self, holders: tuple[str, ...]) -> frozenset[int]:
        """Return the tokens of the replaced twins that these variables of the rank's still hold."""
        replaced, self._replaced = self._replaced, TokenTable()
        if not replaced.addresses():
            return frozenset()
        start = m.Trace(names=frozenset(holders), tokens=frozenset())
        return rank_references.trace(start, self._namespace, replaced).tokens

    def identify_classes(self, serial: int) -> None:
        """Give each class that the cell defined the same key on every rank, so that the notebook sees one class."""
        for name in self._rebound():
            value = self._namespace[name]
            if issubclass(type(value), type) and definitions.is_definition(value):
                definitions.identify(value, f"{serial}:{name}")

    def _rebound(self) -> list[str]:
        """The names that have another value than before the cell."""
        id_before = self._before.get
        rebound = [name for name, value in list(self._namespace.items()) if id_before(name) != id(value)]
        return [name for name in rebound if not torch_text.is_compilers_global(name)]

    def _dropped(self) -> list[int]:
        """Return the tokens of the twins that have died since the last call."""
        dropped = [token for token in self.twins.take_dropped() if self.twins.get(token) is None]
        for token in dropped:
            self._forget(token)
        return dropped

    def _forget(self, token: int) -> None:
        self._changes.forget([token])
        self._parked.pop(token, None)
