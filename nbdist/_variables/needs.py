"""Works out which of the notebook's values a cell can see."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from types import FunctionType
from typing import Any

from .._pool.pool import Pool
from .._protocol import messages as m
from .._serialize import definitions, memory
from . import changes
from .ledger import RANK_NAMES, Ledger, Origin, Slot, Twin
from .notebook_objects import Namespace, known_objects
from .scan import Scan

_DEFINITIONS = (FunctionType, type)


class Action(Enum):
    """What a rank needs for a name that the cell reads."""

    SEND = auto()
    REFRESH = auto()  # it has the notebook's value, which may have changed in place
    KEEP = auto()  # it has its own, or there is nothing to send


@dataclass
class NeededValue:
    """A variable, or objects that the cell reaches without naming their variable."""

    label: str
    roots: tuple[int, ...]
    tokens: set[int]


class Needs:
    def __init__(self, ledger: Ledger, pool: Pool, ranks: tuple[int, ...], namespace: Namespace, pushed: Iterable[str]):
        self._ledger, self._pool, self.ranks, self.namespace = ledger, pool, ranks, namespace
        self.pushed = frozenset(pushed)
        self.scan = Scan(bool(namespace.quiet))
        self.names: dict[str, frozenset[str]] = {}  # with the names that the cell has assigned by then
        self.variables: dict[str, NeededValue] = {}
        self._definitions: list[NeededValue] = []
        self._reached: dict[int, set[int]] = {}
        self._by_rank: dict[int, list[NeededValue]] = {}
        self.attributes: set[str] = set()
        self.neighbours: set[int] = set()  # arrays on the ranks that share memory with arrays to be sent
        self.outgrown: set[int] = set()  # those of them that cannot move into it, and so are sent anew
        self.skipped: set[str] = set()  # nothing can have changed that these lead to
        self.covered: set[int] = set()
        self._untraced: set[str] = set()
        self._untraced_tokens: set[int] = set()

    def action(self, rank: int, name: str) -> Action:
        if name not in self.namespace.values or name in RANK_NAMES:
            return Action.KEEP
        slot = self._ledger.ranks[rank].slots.get(name)
        if slot is None or name in self.pushed or self._ledger.is_outdated(name, slot):
            return Action.SEND
        theirs = slot.origin in (Origin.OWN, Origin.LOST) or (
            slot.origin is Origin.EDITED and self._ledger.is_pulled(name)
        )
        return Action.KEEP if theirs else Action.REFRESH

    def read(self, names: Mapping[str, frozenset[str]]) -> None:
        pending = list(names.items())
        while pending:
            name, known = pending.pop()
            if name in self.names and self.names[name] <= known:
                continue
            known = self.names[name] = self.names.get(name, known) & known
            if self._is_current(name):
                self.skipped.add(name)
                continue
            actions = {self.action(rank, name) for rank in self.ranks}
            self._untraced.add(name)
            if actions != {Action.KEEP}:
                if name not in self.variables:
                    self.variables[name] = self._value(name, self.scan.roots(self.namespace.values[name]))
                    self._withhold_if_lost(self.variables[name])
                pending += [(other, known) for other in self._follow(self.variables[name]) - known]

    def _is_current(self, name: str) -> bool:
        slots = [self._ledger.ranks[rank].slots.get(name) for rank in self.ranks]
        quiet_period = self.namespace.quiet if name not in self.pushed else 0
        return bool(quiet_period) and all(slot and slot.current == quiet_period and not slot.inert for slot in slots)

    def blocks(self) -> list[int]:
        return [token for token in self.scan.blocks if token in self.covered]

    def _withhold_if_lost(self, value: NeededValue) -> None:
        """Under any name, and through any view, the notebook's copy is older than what a dead rank had made of it."""
        for rank in self.ranks:
            lost = self._ledger.ranks[rank].lost
            if not lost or value.label in self.pushed or self.action(rank, value.label) is not Action.SEND:
                continue
            if not lost.isdisjoint(value.tokens) or _sharing_memory(value.tokens, lost):
                slot = Slot(Origin.LOST, self._ledger.now, hidden=True)
                self._ledger.set_slot(rank, value.label, slot, self.namespace)
                self._ledger.ranks[rank].to_hide.add(value.label)

    def need(self, values: Iterable[Any]) -> tuple[int, ...]:
        """Functions and classes that a call refers to. Return their tokens."""
        tokens = tuple(token for value in values for token in self.scan.roots(value))
        for token in tokens:
            self._definitions.append(value := self._value(self.scan.objects[token].__name__, (token,)))
            self._untraced_tokens |= value.tokens
            self.read(dict.fromkeys(self._follow(value), frozenset[str]()))
        return tokens

    def complete(self) -> None:
        """Ask the ranks where their own objects lead, until nothing new turns up."""
        while True:
            requests = {rank: self._trace(rank) for rank in self.ranks}
            assigned = [self.names[name] for name in self._untraced if self._leads_somewhere(name)]
            known = frozenset.intersection(*assigned) if assigned and not self._untraced_tokens else frozenset()
            self._untraced, self._untraced_tokens = set(), set()
            if not (by_rank := self._pool.ask_all({rank: one for rank, one in requests.items() if one})):
                break
            for rank, answer in by_rank.items():
                self._reached.setdefault(rank, set()).update(answer.tokens)
            answers = by_rank.values()
            names = {name for answer in answers for name in answer.names} - self.names.keys() - known
            self.attributes.update(*(answer.attributes for answer in answers))
            self.read(dict.fromkeys(names, known))
            # The ranks have followed their own values of these names already.
            self._untraced -= {
                name for name in names if all(self.action(r, name) is not Action.SEND for r in self.ranks)
            }
            self._reach({token for answer in answers for token in answer.tokens}, known)
        self._find_neighbours()

    def _leads_somewhere(self, name: str) -> bool:
        slots = filter(None, (self._ledger.ranks[rank].slots.get(name) for rank in self.ranks))
        return any(not slot.inert for slot in slots) or bool(name in self.variables and self.variables[name].tokens)

    def _trace(self, rank: int) -> m.Trace | None:
        slots, twins = self._ledger.ranks[rank].slots, self._ledger.ranks[rank].twins
        names = {name for name in self._untraced if name in slots and not (slots[name].inert or slots[name].hidden)}
        # A value about to be sent may hold objects that the rank has, and has put its own things in.
        sent = {name for name in self._untraced if self.action(rank, name) is Action.SEND}
        names -= sent
        tokens = self._untraced_tokens.union(*(self.variables[name].tokens for name in sent)) & twins.keys()
        return m.Trace(frozenset(names), frozenset(tokens)) if names or tokens else None

    def values(self, rank: int) -> list[NeededValue]:
        """All that the cell can see of the notebook on one rank."""
        if rank not in self._by_rank:
            named = [value for name, value in self.variables.items() if self.action(rank, name) is not Action.KEEP]
            values = self._by_rank[rank] = named + self._definitions
            by_label: dict[str, list[int]] = {}
            reached = (self._reached.get(rank, set()) | self.neighbours) & self.covered
            for token in reached.difference(*(value.tokens for value in values)):
                by_label.setdefault(self._ledger.labels.get(token, "a value"), []).append(token)
            values += [NeededValue(label, tuple(roots), self.scan.graph(roots)[0]) for label, roots in by_label.items()]
        return self._by_rank[rank]

    def _reach(self, tokens: set[int], known: frozenset[str]) -> None:
        alive = {token: value for token in tokens - self.covered if (value := known_objects.get(token)) is not None}
        self.scan.objects.update(alive)
        self.read(dict.fromkeys(self._follow(self._value("", tuple(alive))) - known, known))

    def _value(self, label: str, roots: tuple[int, ...]) -> NeededValue:
        tokens, classes = self.scan.graph(roots)
        self.covered |= tokens
        for token in classes:
            if token not in self.covered:
                self._definitions.append(self._value(self.scan.objects[token].__name__, (token,)))
        return NeededValue(label, roots, tokens)

    def _follow(self, value: NeededValue) -> set[str]:
        """The globals that the notebook's functions in a value read, those of its classes included."""
        tokens, classes = self.scan.graph(value.roots)
        while classes:
            more, classes = self.scan.graph(classes)
            tokens = tokens | more
            classes = classes - tokens
        # Pickle, and so torch.save, finds a class or function by its name in `__main__`.
        tokens = {token for token in tokens if issubclass(type(self.scan.objects[token]), _DEFINITIONS)}
        found = {self.scan.objects[token].__qualname__: self.scan.objects[token] for token in tokens}
        names: set[str] = {name for name, one in found.items() if self.namespace.values.get(name) is one}
        for scope in self.scan.scopes(tokens):
            names |= scope.names
            self.attributes |= scope.attributes
        return names

    def _find_neighbours(self) -> None:
        holdings = [self._ledger.ranks[rank].twins for rank in self.ranks]

        def is_placed(token: int, twin: Twin | None) -> bool:
            return twin is not None and twin.held and not changes.has_moved(twin.node, self.scan.nodes[token])

        arrays = [token for token in self.covered if self.scan.nodes[token].extent]
        if new := [token for token in arrays if not all(is_placed(token, one.get(token)) for one in holdings)]:
            self.neighbours |= _sharing_memory(new, set().union(*holdings))
            self.outgrown = _outgrown([known_objects.get(token) for token in new], self.neighbours - set(new))
        # Arrays that share memory are updated together, or the update of one would pass for a rank's edit of another.
        if edited := set().union(*(changes.outdated(set(arrays), self.scan.nodes, one) for one in holdings)):
            for rank, twins in zip(self.ranks, holdings, strict=True):
                self._reached.setdefault(rank, set()).update(_sharing_memory(edited, twins))
        self._reach(self.neighbours.union(*self._reached.values() if edited else ()), frozenset())

    def imports(self) -> set[str]:
        """`import a.b` binds only `a`, so the ranks are told which submodules the cell may use."""
        values = [self.namespace.values[name] for name in self.variables]
        return set(definitions.submodules(values, self.attributes))


def _sharing_memory(tokens: Iterable[int], others: Iterable[int]) -> set[int]:
    """Those of the `others` that are arrays in the same memory as one of the `tokens`."""
    theirs = [token for token in others if memory.is_array(known_objects.get(token))]
    ours = [token for token in tokens if memory.is_array(known_objects.get(token))] if theirs else []
    clusters = (
        memory.clusters([memory.Layout.of(known_objects.get(token)) for token in (*theirs, *ours)]) if ours else []
    )
    return {theirs[index] for one in clusters if max(one) >= len(theirs) for index in one if index < len(theirs)}


def _outgrown(arrays: list[Any], sent: set[int]) -> set[int]:
    """NumPy cannot move an array to other memory, as a slice must when its base comes after it."""
    layouts = {token: memory.Layout.of(known_objects.get(token)) for token in sent}
    fixed = {token: one for token, one in layouts.items() if not memory.is_tensor(known_objects.get(token))}
    found: set[int] = set()
    for layout in map(memory.Layout.of, arrays if fixed else ()):
        start, end = layout.extent
        if not any(one.dense and one.extent[0] <= start and end <= one.extent[1] for one in layouts.values()):
            found |= {token for token, one in fixed.items() if one.overlaps(layout)}
    return found
