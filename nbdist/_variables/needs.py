"""Works out which of the notebook's values a cell can see.

The names in the cell's source are only the start. A function that it calls reads other globals. A trainer that an
earlier cell made on a rank holds the notebook's `cfg`, although the cell names only the trainer. So the search takes
turns on the two sides, until neither finds anything new:

    needs.read(names)         follows the notebook's values of these names, and the globals that their functions read
    needs.need(definitions)   does the same for the functions and classes that a call of the Python API refers to
    needs.complete()          asks the ranks where their own objects lead, and reads the names that they answer

After that, `values(rank)` is the result. Nothing is sent here: that is the job of `sync.py`.

Each name comes with the set of names that the cell has surely `assigned` by the time it reads that name. If the cell is
`lr = 0.1; train()`, then `train` finds the cell's own `lr`, and the notebook's is not needed.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from types import FunctionType
from typing import Any

from .._pool.pool import Pool
from .._protocol import messages as m
from .._serialize import definitions
from . import changes, shared_memory
from .ledger import RANK_NAMES, Ledger, Origin, Twin
from .notebook_objects import Namespace, known_objects
from .scan import Scan

_DEFINITIONS = (FunctionType, type)


class Action(Enum):
    """What a rank needs for a name that the cell reads."""

    SEND = auto()  # it lacks the notebook's value
    REFRESH = auto()  # it has the notebook's value, which may have changed in place
    KEEP = auto()  # it has its own, or there is nothing to send


@dataclass
class NeededValue:
    """A variable, or objects that the cell reaches without naming their variable."""

    label: str  # what messages call it
    roots: tuple[int, ...]  # the token of the value itself or, for a tuple, the tokens of its items
    tokens: set[int]  # the roots and all that they hold, short of classes


class Needs:
    """Serves one cell."""

    def __init__(self, ledger: Ledger, pool: Pool, ranks: tuple[int, ...], namespace: Namespace, pushed: Iterable[str]):
        self._ledger = ledger
        self._pool = pool
        self.ranks = ranks
        self.namespace = namespace
        self.pushed = frozenset(pushed)
        self.scan = Scan(quiet=bool(namespace.quiet))

        self.names: dict[str, frozenset[str]] = {}  # each name that may be read, with those assigned by then
        self.skipped: set[str] = set()  # those of the names that lead to nothing that can have changed
        self.variables: dict[str, NeededValue] = {}  # those of the names for which some rank takes the notebook's value
        self.attributes: set[str] = set()  # the attribute names in the code that may run
        self.covered: set[int] = set()  # every object that the cell can see on some rank
        self.neighbours: set[int] = set()  # the arrays on the ranks that share memory with arrays to be sent
        self.outgrown: set[int] = set()  # the neighbours that cannot move into that memory, and so are sent anew

        self._definitions: list[NeededValue] = []  # the classes and functions that are needed apart from any name
        self._reached: dict[int, set[int]] = {}  # by rank, the notebook's objects that its own objects lead to
        self._values_by_rank: dict[int, list[NeededValue]] = {}
        # The ranks have yet to be asked where these lead.
        self._untraced_names: set[str] = set()
        self._untraced_tokens: set[int] = set()

    # The search

    def read(self, names: Mapping[str, frozenset[str]]) -> None:
        """Add names that the cell reads, and all the globals that their values lead to in the notebook."""
        pending = list(names.items())
        while pending:
            name, assigned = pending.pop()
            if name in self.names:
                if self.names[name] <= assigned:
                    continue
                # This read comes when less is assigned, so the name's functions may need more of the notebook.
                assigned = self.names[name] & assigned
            self.names[name] = assigned
            if self._is_current(name):
                self.skipped.add(name)
                continue
            self._untraced_names.add(name)
            if {self.action(rank, name) for rank in self.ranks} == {Action.KEEP}:
                continue
            if name not in self.variables:
                self.variables[name] = self._cover(name, self.scan.roots(self.namespace.values[name]))
                self._withhold_if_lost(self.variables[name])
            pending += [(other, assigned) for other in self._globals_read_by(self.variables[name]) - assigned]

    def need(self, values: Iterable[Any]) -> tuple[int, ...]:
        """Add the functions and classes that a call refers to, and return their tokens."""
        tokens = tuple(token for value in values for token in self.scan.roots(value))
        for token in tokens:
            definition = self._cover_definition(token)
            self._untraced_tokens |= definition.tokens
            self.read(dict.fromkeys(self._globals_read_by(definition), frozenset[str]()))
        return tokens

    def complete(self) -> None:
        """Ask the ranks where their own objects lead, until nothing new turns up."""
        while True:
            requests = self._trace_requests()
            assigned = self._assigned_before_untraced()
            self._untraced_names = set()
            self._untraced_tokens = set()
            answers = self._pool.ask_all(requests)
            if not answers:
                break
            self._take_in_traces(answers, assigned)
        self._find_neighbours()

    # The results

    def action(self, rank: int, name: str) -> Action:
        if name not in self.namespace.values or name in RANK_NAMES:
            return Action.KEEP
        slot = self._ledger.ranks[rank].slots.get(name)
        if slot is None or name in self.pushed or self._ledger.is_outdated(name, slot):
            return Action.SEND
        if slot.origin in (Origin.OWN, Origin.LOST):
            return Action.KEEP
        if slot.origin is Origin.EDITED and self._ledger.is_pulled(name):
            return Action.KEEP
        return Action.REFRESH

    def values(self, rank: int) -> list[NeededValue]:
        """All that the cell can see of the notebook on one rank. The first call fixes the answer."""
        if rank not in self._values_by_rank:
            values = [value for name, value in self.variables.items() if self.action(rank, name) is not Action.KEEP]
            values += self._definitions
            self._values_by_rank[rank] = values + self._unnamed_values(rank, values)
        return self._values_by_rank[rank]

    def visible_tokens(self, rank: int) -> set[int]:
        return set().union(*(value.tokens for value in self.values(rank)))

    def blocks(self, rank: int) -> set[int]:
        """The tokens of the blocks that the cell can see on one rank."""
        found: set[int] = set()
        for value in self.values(rank):
            found |= value.tokens.intersection(self.scan.blocks)
        return found & self.covered

    def imports(self) -> set[str]:
        """The submodules that the cell may use. `import a.b` binds only `a`, so the ranks must be told about `a.b`."""
        values = [self.namespace.values[name] for name in self.variables]
        return set(definitions.submodules(values, self.attributes))

    def _unnamed_values(self, rank: int, named: list[NeededValue]) -> list[NeededValue]:
        """The objects that the cell reaches outside the `named` values, grouped by the variable that they came in."""
        reached = (self._reached.get(rank, set()) | self.neighbours) & self.covered
        roots_by_label: dict[str, list[int]] = {}
        for token in reached.difference(*(value.tokens for value in named)):
            roots_by_label.setdefault(self._ledger.labels.get(token, "a value"), []).append(token)
        return [NeededValue(label, tuple(roots), self.scan.graph(roots)[0]) for label, roots in roots_by_label.items()]

    # The notebook's side of the search

    def _is_current(self, name: str) -> bool:
        """Whether an earlier cell brought all that the name leads to up to date, and no user code has run here since.

        Such a name is not scanned at all, which is what makes a series of distributed cells over a large value quick.
        """
        quiet_period = self.namespace.quiet
        if not quiet_period or name in self.pushed:
            return False
        for rank in self.ranks:
            slot = self._ledger.ranks[rank].slots.get(name)
            if slot is None or slot.inert or slot.current != quiet_period:
                return False
        return True

    def _cover(self, label: str, roots: tuple[int, ...]) -> NeededValue:
        """Scan a value, and add its objects to `covered`. Each class that it uses becomes a value of its own."""
        tokens, classes = self.scan.graph(roots)
        self.covered |= tokens
        for token in classes:
            if token not in self.covered:
                self._cover_definition(token)
        return NeededValue(label, roots, tokens)

    def _cover_definition(self, token: int) -> NeededValue:
        definition = self._cover(self.scan.objects[token].__name__, (token,))
        self._definitions.append(definition)
        return definition

    def _globals_read_by(self, value: NeededValue) -> set[str]:
        """The globals that the notebook's functions in a value read, the methods of its classes included."""
        tokens, classes = self.scan.graph(value.roots)
        while classes:
            in_classes, classes = self.scan.graph(classes)
            tokens = tokens | in_classes
            classes = classes - tokens
        objects = self.scan.objects
        tokens = {token for token in tokens if issubclass(type(objects[token]), _DEFINITIONS)}
        # Pickle, and so torch.save, finds a class or function by its name in `__main__`. So that name counts as read.
        by_name = {objects[token].__qualname__: objects[token] for token in tokens}
        names: set[str] = {name for name, found in by_name.items() if self.namespace.values.get(name) is found}
        for scope in self.scan.scopes(tokens):
            names |= scope.names
            self.attributes |= scope.attributes
        return names

    def _withhold_if_lost(self, value: NeededValue) -> None:
        """Keep back a value that holds an object which a dead rank had changed.

        The notebook's copy lacks that change, under whatever name and through whatever view the cell reads it.
        """
        for rank in self.ranks:
            lost = self._ledger.ranks[rank].lost
            if not lost or value.label in self.pushed or self.action(rank, value.label) is not Action.SEND:
                continue
            if not lost.isdisjoint(value.tokens) or shared_memory.overlapping(value.tokens, lost):
                self._ledger.mark_lost(rank, value.label, self.namespace)

    # The ranks' side of the search

    def _trace_requests(self) -> dict[int, m.Trace]:
        requests = {}
        for rank in self.ranks:
            holdings = self._ledger.ranks[rank]
            names = set()
            tokens = set(self._untraced_tokens)
            for name in self._untraced_names:
                slot = holdings.slots.get(name)
                if self.action(rank, name) is Action.SEND:
                    # A value about to be sent may hold objects that the rank has, and has put its own things in.
                    tokens |= self.variables[name].tokens
                elif slot is not None and not slot.inert and not slot.hidden:
                    names.add(name)
            tokens = tokens & holdings.twins.keys()
            if names or tokens:
                requests[rank] = m.Trace(frozenset(names), frozenset(tokens))
        return requests

    def _assigned_before_untraced(self) -> frozenset[str]:
        """The names that are assigned before any untraced name is read. A trace does not tell which one led where."""
        assigned = [self.names[name] for name in self._untraced_names if self._leads_somewhere(name)]
        if not assigned or self._untraced_tokens:
            return frozenset()
        return frozenset.intersection(*assigned)

    def _leads_somewhere(self, name: str) -> bool:
        """Whether the name's value is more than an atom or an import, on some rank or in the notebook."""
        for rank in self.ranks:
            slot = self._ledger.ranks[rank].slots.get(name)
            if slot is not None and not slot.inert:
                return True
        return name in self.variables and bool(self.variables[name].tokens)

    def _take_in_traces(self, answers: Mapping[int, m.Traced], assigned: frozenset[str]) -> None:
        names: set[str] = set()
        tokens: set[int] = set()
        for rank, answer in answers.items():
            self._reached.setdefault(rank, set()).update(answer.tokens)
            self.attributes |= answer.attributes
            names |= answer.names
            tokens |= answer.tokens
        new_names = names - self.names.keys() - assigned
        self.read(dict.fromkeys(new_names, assigned))
        for name in new_names:
            # The ranks have followed their own values of this name already, so only a new value needs another trace.
            if all(self.action(rank, name) is not Action.SEND for rank in self.ranks):
                self._untraced_names.discard(name)
        self._reach(tokens, assigned)

    def _reach(self, tokens: set[int], assigned: frozenset[str]) -> None:
        """Add objects that the cell reaches by no name, as far as they still live in the notebook."""
        alive = {}
        for token in tokens - self.covered:
            value = known_objects.get(token)
            if value is not None:
                alive[token] = value
        self.scan.objects.update(alive)
        reached = self._cover("", tuple(alive))
        self.read(dict.fromkeys(self._globals_read_by(reached) - assigned, assigned))

    # Arrays that share memory

    def _find_neighbours(self) -> None:
        """Add the arrays that the cell does not read, but that share memory with one that it does.

        A slice and its base must share memory on the ranks as they do in the notebook, even if different cells send
        them. So a shipment has to know which of the earlier arrays its own ones overlap.
        """
        twins_by_rank = {rank: self._ledger.ranks[rank].twins for rank in self.ranks}
        arrays = {token for token in self.covered if self.scan.nodes[token].extent}
        unplaced: set[int] = set()
        outdated: set[int] = set()
        for twins in twins_by_rank.values():
            unplaced.update(token for token in arrays if not self._is_in_place(token, twins.get(token)))
            outdated |= changes.outdated(arrays, self.scan.nodes, twins)

        if unplaced:
            self.neighbours |= shared_memory.overlapping(unplaced, set().union(*twins_by_rank.values()))
            self.outgrown = shared_memory.outgrown(unplaced, self.neighbours - unplaced)
        to_reach = set(self.neighbours)
        # Arrays that share memory are updated together, or the update of one would pass for a rank's edit of another.
        if outdated:
            for rank, twins in twins_by_rank.items():
                self._reached.setdefault(rank, set()).update(shared_memory.overlapping(outdated, twins))
            to_reach.update(*self._reached.values())
        self._reach(to_reach, frozenset())

    def _is_in_place(self, token: int, twin: Twin | None) -> bool:
        """Whether a rank has this array, and its memory there still corresponds to the notebook's."""
        return twin is not None and twin.held and not changes.has_moved(twin.node, self.scan.nodes[token])
