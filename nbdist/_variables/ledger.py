"""What each rank holds, and whose assignment to each name came last."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from enum import Enum, auto

from .._protocol import messages as m
from .._serialize import definitions
from . import notebook_objects
from .blocks import ATOMS
from .fingerprint import ObjectNode
from .notebook_objects import Namespace, known_objects
from .staleness import Staleness
from .trail import Edit, Trail, Use

RANK_NAMES = frozenset({"rank", "local_rank", "world_size", "device"})
_ABSENT = object()


class Origin(Enum):
    COPY = auto()  # the notebook's value
    EDITED = auto()  # the notebook's value, which the rank has changed in place
    OWN = auto()  # the rank bound or deleted the name
    LOST = auto()  # a dead rank had written it


@dataclass
class Slot:
    """One name on one rank."""

    origin: Origin
    since: int  # the notebook's assignments up to this time are superseded, or delivered
    inert: bool = False  # an atom or an import, which leads to nothing else
    hidden: bool = False  # out of date, and so taken from the rank's namespace
    shadow: int | None = None  # the digest of the notebook's value when the rank bound its own
    set_up: bool = False  # by an `--everywhere` cell, and not assigned since, so a new rank can make it again
    deleted: bool = False  # by the rank, so there is no value to lose
    resized: bool = False  # it was lost to another number of ranks
    current: int = 0  # the quiet period in which a cell last read it, and so brought all that it leads to up to date
    tokens: Set[int] = frozenset()  # the notebook's objects in it, when a cell last saw it


@dataclass(slots=True)
class Twin:
    """One of the notebook's objects on one rank."""

    node: ObjectNode  # as it was when last sent
    synced: int
    replaced: int = 0  # when it last became another object there
    held: bool = True
    edited: bool = False  # by the rank
    diverged: bool = False  # a change of the notebook's was turned down


@dataclass
class Holdings:
    slots: dict[str, Slot] = field(default_factory=dict)
    twins: dict[int, Twin] = field(default_factory=dict)
    lost: set[int] = field(default_factory=set)  # the objects that a dead forerunner had changed
    unchecked: set[int] = field(default_factory=set)  # the objects that it may have changed, and has not said yet
    setups: set[int] = field(default_factory=set)  # the `--everywhere` cells that it has run
    quiet: int = 0
    seen: set[int] = field(default_factory=set)  # the objects that its cells could see in that quiet period
    to_hide: set[str] = field(default_factory=set)
    deaths_seen: int = 0


@dataclass
class _Binding:
    """One name in the notebook."""

    identity: object
    assignments: int
    changed: int = 0
    assigned: int = 0  # like `changed`, but a pulled copy of the ranks' work does not count
    pulled: bool = False


class Ledger:
    def __init__(self, size: int) -> None:
        self.ranks = [Holdings() for _ in range(size)]
        self.labels: dict[int, str] = {}  # the variable in which each object was first sent
        self.imported: list[set[object]] = [set() for _ in range(size)]
        self.stale = Staleness()
        self.trail = Trail()
        self.unpicklable: set[str] = set()  # the ranks' variables that a pull could not bring
        self.split: set[str] = set()  # and those that it could bring only from all ranks
        self.now = 0
        self.source = object()  # marks the copies that were pulled from these ranks
        self._bindings: dict[str, _Binding] = {}

    def go_on_from(self, other: "Ledger") -> None:
        """Of a world whose variables these ranks are about to get."""
        self.labels, self.stale, self.now, self.source = other.labels, other.stale, other.now + self.now, other.source
        self.trail = other.trail
        self._bindings |= other._bindings

    def observe(self, namespace: Namespace) -> None:
        """Notice what the notebook has assigned since the last cell."""
        self.now += 1
        for name, binding in self._bindings.items():
            key, assignments = _identity(namespace, name), namespace.assignments[name]
            if (key, assignments) == (binding.identity, binding.assignments):
                continue
            source = notebook_objects.pulled_from(name, key)
            binding.identity, binding.assignments, binding.changed = key, assignments, self.now
            binding.pulled = source is not None
            self.stale.forget([name])
            if source is self.source:
                self.disown(name)
            elif source is None and key is not _ABSENT:
                binding.assigned = self.now

    def disown(self, name: str) -> None:
        """The notebook's value came from these ranks, so whatever they have stands."""
        self.stale.forget([name])
        for holdings in self.ranks if name in self._bindings else ():
            slot = holdings.slots.setdefault(name, Slot(Origin.OWN, self.now))
            if slot.origin in (Origin.COPY, Origin.EDITED) and slot.since < self._bindings[name].assigned:
                holdings.to_hide.add(name)
            slot.origin = Origin.LOST if slot.origin is Origin.LOST else Origin.OWN
            slot.since, slot.shadow = self.now, None

    def is_outdated(self, name: str, slot: Slot) -> bool:
        binding = self._bindings[name]
        if slot.origin is Origin.COPY or (slot.origin is Origin.EDITED and not binding.pulled):
            return slot.since < binding.changed
        return slot.since < binding.assigned and binding.identity is not _ABSENT

    def is_written(self, name: str, ranks: Iterable[int]) -> bool:
        slots = [self.ranks[rank].slots.get(name) for rank in ranks]
        known = [slot for slot in slots if slot is not None]
        return any(
            one.origin is Origin.LOST or (one.origin is not Origin.COPY and not (one.hidden or one.inert))
            for one in known
        )

    def is_held(self, name: str) -> bool:
        """Whether some rank has assigned the name, and lives."""
        slots = filter(None, (holdings.slots.get(name) for holdings in self.ranks))
        return any(slot.origin is Origin.OWN and not slot.deleted for slot in slots)

    def take_stale(self, names: Iterable[str], assignments: Mapping[str, int]) -> set[str]:
        """Those of the notebook's variables that the ranks have a newer value of. Each is given once."""
        stale = set()
        for name in self.stale.among(names):
            binding = self._bindings.get(name)
            if binding is None or (binding.assignments == assignments.get(name, 0) and binding.identity is not _ABSENT):
                stale.add(name)
        self.stale.forget(stale)
        return stale

    def is_ranks_work(self, name: str) -> bool:
        """Whether some rank has a value under the name that neither the notebook nor an `--everywhere` cell made."""
        writers = [rank for rank in range(len(self.ranks)) if self.has_written(rank, name)]
        return any(not self.ranks[rank].slots[name].set_up for rank in writers)

    def use_of(self, rank: int, names: Iterable[str]) -> Use:
        """Whose values a cell that reads these names is about to find on the rank."""
        slots = self.ranks[rank].slots
        present = {name for name in names if name in slots and not slots[name].hidden}
        own = frozenset(name for name in present if slots[name].origin is Origin.OWN)
        return Use(frozenset(present - own), own)

    def is_pulled(self, name: str) -> bool:
        return name in self._bindings and self._bindings[name].pulled

    def set_slot(self, rank: int, name: str, slot: Slot, namespace: Namespace) -> None:
        self.ranks[rank].slots[name] = slot
        self.ranks[rank].to_hide.discard(name)
        if name not in self._bindings:
            key = _identity(namespace, name)
            pulled = notebook_objects.pulled_from(name, key) is not None
            self._bindings[name] = _Binding(key, namespace.assignments[name], pulled=pulled)

    def take_hidden(self, rank: int, spared: Set[str]) -> tuple[str, ...]:
        """The names to take from a rank, so that `eval` finds no outdated value and any assignment shows.

        An object that the rank made stays until a cell reads the name, so that it can still be pulled.
        """
        holdings = self.ranks[rank]
        hidden, holdings.to_hide = holdings.to_hide, set()
        for name, slot in holdings.slots.items():
            kept = slot.origin is Origin.EDITED and name in spared
            if (
                not (slot.hidden or kept)
                and (slot.origin is not Origin.OWN or slot.inert)
                and self.is_outdated(name, slot)
            ):
                slot.hidden = True
                hidden.add(name)
        return tuple(hidden)

    def contested(self, rank: int) -> list[str]:
        """The names under which the rank keeps an object of its own, although the notebook has assigned them since."""
        slots = self.ranks[rank].slots.items()
        return [
            name
            for name, slot in slots
            if slot.origin is Origin.OWN and not slot.hidden and self.is_outdated(name, slot)
        ]

    def take_released(self, rank: int) -> tuple[int, ...]:
        """The objects that have died in the notebook."""
        holdings = self.ranks[rank]
        if holdings.deaths_seen == notebook_objects.deaths:
            return ()
        holdings.deaths_seen = notebook_objects.deaths
        released = tuple(token for token in holdings.twins if known_objects.get(token) is None)
        for token in released:
            del holdings.twins[token]
            self.labels.pop(token, None)
        return released

    def record(self, rank: int, writes: m.Writes, assigned: frozenset[str], namespace: Namespace) -> list[str]:
        """Enter what a cell did on a rank, and return the names that it made its own."""
        slots, own = self.ranks[rank].slots, []
        for name in {*writes.bound, *writes.deleted, *assigned} - RANK_NAMES:
            path = writes.bound.get(name)
            if name not in writes.bound and name not in writes.deleted and name in slots:
                old = slots[name]  # assigned the object that it had
                if old.inert and old.origin is Origin.COPY and type(namespace.values.get(name)) not in ATOMS:
                    continue
                slot = Slot(Origin.OWN, self.now, old.inert)
            elif path is not None and path == definitions.import_path(namespace.values.get(name)):
                slot = Slot(Origin.COPY, self.now, inert=True)  # both sides imported the same thing
            else:
                is_inert = path is not None or name in writes.atoms
                slot = Slot(Origin.OWN, self.now, is_inert, deleted=name in writes.deleted)
            self.set_slot(rank, name, slot, namespace)
            own += [name] if slot.origin is Origin.OWN else []
        self.stale.changed.update(name for name in own if not writes.bound.get(name) and name not in writes.deleted)
        return own

    def note_contents(self, rank: int, name: str, tokens: set[int], *, whole: bool) -> None:
        """A cell has seen these objects of the variable's."""
        holdings = self.ranks[rank]
        if (slot := holdings.slots.get(name)) is None or slot.inert:
            return
        slot.tokens = tokens if whole else slot.tokens | tokens
        if slot.origin in (Origin.COPY, Origin.EDITED):
            edited = any(twin.edited for twin in filter(None, map(holdings.twins.get, slot.tokens)))
            if slot.origin is Origin.EDITED and not edited:  # the notebook has come to agree
                self.stale.forget([name])
            slot.origin = Origin.EDITED if edited else Origin.COPY

    def note_edits(self, rank: int, edits: m.Edits) -> None:
        holdings = self.ranks[rank]
        for token in edits.changed & holdings.twins.keys():
            holdings.twins[token].edited = True
            self.trail.edits.add(Edit(self.trail.now, token, self.labels.get(token, "")))
        for name, slot in holdings.slots.items() if edits.changed else ():
            if slot.origin is Origin.COPY and not edits.changed.isdisjoint(slot.tokens):
                slot.origin = Origin.EDITED
                self.stale.changed.add(name)
        if edits.complete:
            holdings.unchecked.clear()

    def recheck_all(self, rank: int) -> None:
        """The rank's objects have changed outside a cell, so nothing that an earlier cell found out still holds."""
        holdings = self.ranks[rank]
        holdings.quiet = 0
        holdings.deaths_seen = -1
        for slot in holdings.slots.values():
            slot.current = 0

    def in_doubt(self, rank: int) -> set[str]:
        """The notebook's values that the rank may have changed, and had no time to check."""
        slots, unchecked = self.ranks[rank].slots.items(), self.ranks[rank].unchecked
        return {name for name, slot in slots if slot.origin is Origin.COPY and not unchecked.isdisjoint(slot.tokens)}

    def mark_as_set_up(self, rank: int, names: Set[str]) -> None:
        for name in names & self.ranks[rank].slots.keys():
            self.ranks[rank].slots[name].set_up = True
        self.stale.forget(names)

    def is_lost(self, rank: int, name: str) -> bool:
        return name in self.ranks[rank].slots and self.ranks[rank].slots[name].origin is Origin.LOST

    def has_written(self, rank: int, name: str) -> bool:
        """Whether the rank has a value of its own under the name."""
        slot = self.ranks[rank].slots.get(name)
        return slot is not None and slot.origin in (Origin.OWN, Origin.EDITED) and not (slot.hidden or slot.deleted)

    def is_copy(self, rank: int, name: str) -> bool:
        return name in self.ranks[rank].slots and self.ranks[rank].slots[name].origin is Origin.COPY

    def lost_names(self, rank: int) -> list[str]:
        slots = self.ranks[rank].slots.items()
        return [name for name, slot in slots if slot.origin is Origin.LOST and not self.is_outdated(name, slot)]

    def withdraw(self, rank: int, name: str, *, lost: bool) -> None:
        """A late run of an `--everywhere` cell gave the name a value that is out of date."""
        self.ranks[rank].to_hide.add(name)
        if lost:
            self.ranks[rank].slots[name] = Slot(Origin.LOST, self.now, hidden=True)
        else:
            self.ranks[rank].slots.pop(name, None)

    def distrust(self, rank: int) -> None:
        """A shipment took effect only in part, so whatever came from the notebook is sent anew."""
        holdings = self.ranks[rank]
        holdings.twins.clear()
        for name in [name for name, slot in holdings.slots.items() if slot.origin is Origin.COPY]:
            del holdings.slots[name]
            holdings.to_hide.add(name)

    def lose(self, rank: int) -> None:
        """Start a rank over. The names that it had written are lost."""
        old, self.ranks[rank], self.imported[rank] = self.ranks[rank], Holdings(), set()
        self.ranks[rank].lost = old.lost | {token for token, twin in old.twins.items() if twin.edited}
        for name, slot in old.slots.items():
            if slot.deleted:
                self.ranks[rank].slots[name] = slot
            elif slot.origin is not Origin.COPY and not slot.set_up and not self.is_outdated(name, slot):
                self.ranks[rank].slots[name] = Slot(Origin.LOST, self.now, hidden=True, resized=slot.resized)

    def explain_missing(self, rank: int, name: str, namespace: Namespace) -> str | None:
        slot = self.ranks[rank].slots.get(name)
        if slot is not None and slot.origin is Origin.LOST and not self.is_outdated(name, slot):
            push = f", or send the notebook's with --push {name}" if name in namespace.values else ""
            holders = [other for other in range(len(self.ranks)) if self.has_written(other, name)]
            holders = [other for other in holders if not self.ranks[other].slots[name].inert]
            first = "Assign"
            if holders and name not in self.unpicklable | self.split:
                pull = f"%%distributed --ranks {holders[0]} --pull {name}"
                first = f"To keep rank {holders[0]}'s, run `{pull}` first. Then assign"
            cause = "the number of ranks changed" if slot.resized else f"rank {rank} was replaced"
            return f"`{name}` was lost when {cause}. {first} it again{push}."
        if name not in namespace.values:
            return None
        if slot is not None and slot.origin is Origin.OWN and not self.is_outdated(name, slot):
            why = "is a snapshot from the ranks" if self.is_pulled(name) else "is older than the rank's `del`"
            return f"The notebook's `{name}` {why}, and is sent only with --push {name}."
        return f"The notebook has `{name}`, but the cell does not read it by name. Send it with --push {name}."


def _identity(namespace: Namespace, name: str) -> object:
    return notebook_objects.identity(namespace.values[name]) if name in namespace.values else _ABSENT
