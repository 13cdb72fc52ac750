"""The notebook's record of what each rank holds, and of whose assignment to each name came last.

The notebook cannot look into a rank for free. So it writes down all that it sends and all that the ranks report, and
decides from that record what the next cell needs. Names and objects are recorded apart, because one object can have
several names: a `Slot` describes one name on one rank, and a `Twin` one object on one rank.

Every time in this module is a value of `Ledger.now`, which ticks once for each cell.
"""

import logging
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from .._protocol import messages as m
from .._serialize import definitions
from . import notebook_objects
from .blocks import ATOMS
from .fingerprint import ObjectNode
from .notebook_objects import Namespace, known_objects
from .staleness import Staleness
from .trail import Edit, NameUse, Trail

_log = logging.getLogger(__name__)

RANK_NAMES = frozenset({"rank", "local_rank", "world_size", "device"})
_ABSENT = object()


class Origin(Enum):
    """Whose value a rank has under a name. The docstring of `Ledger` shows the transitions."""

    COPY = auto()  # the notebook's value
    EDITED = auto()  # the notebook's value, which the rank has changed in place
    OWN = auto()  # the rank bound or deleted the name
    LOST = auto()  # a dead rank had written it


FROM_NOTEBOOK = (Origin.COPY, Origin.EDITED)
WRITTEN_BY_RANK = (Origin.OWN, Origin.EDITED)


@dataclass
class Slot:
    """One name on one rank."""

    origin: Origin
    since: int  # the notebook's assignments up to this time were either delivered, or superseded by the rank's
    inert: bool = False  # the value is an atom or an import, which leads to no other object
    hidden: bool = False  # the value is out of date, and so was taken from the rank's namespace
    shadow: int | None = None  # the digest of the notebook's value when the rank bound its own
    set_up: bool = False  # an `--everywhere` cell was the last to assign it, so a new rank can make it again
    deleted: bool = False  # the rank deleted the name, so there is no value to lose
    resized: bool = False  # it was lost because the number of ranks changed
    current: int = 0  # the quiet period in which a cell last read it, and so brought all that it leads to up to date
    tokens: Set[int] = frozenset()  # the notebook's objects in it, when a cell last saw it


@dataclass(slots=True)
class Twin:
    """One of the notebook's objects on one rank."""

    node: ObjectNode  # the notebook's object as it was when last sent
    synced: int  # when that was
    replaced: int = 0  # when the rank last got a new object in its place
    held: bool = True  # false if the rank has let go of it, or never got it as an object of its own
    edited: bool = False  # the rank has changed it in place
    diverged: bool = False  # a change that the notebook made was withheld, in favour of the rank's


@dataclass
class Holdings:
    """All that is known of one rank. Anybody may read it, but only the `Ledger` should write it."""

    slots: dict[str, Slot] = field(default_factory=dict)
    twins: dict[int, Twin] = field(default_factory=dict)
    lost: set[int] = field(default_factory=set)  # the objects that the rank's dead predecessors had changed
    unchecked: set[int] = field(default_factory=set)  # the objects that it may have changed, and has not said yet
    setups: set[int] = field(default_factory=set)  # the `--everywhere` cells that it has run
    quiet: int = 0  # the quiet period of its last cell, or 0
    seen: set[int] = field(default_factory=set)  # the objects that its cells could see in that quiet period
    to_hide: set[str] = field(default_factory=set)  # the names to take from its namespace before its next cell
    deaths_seen: int = 0  # `notebook_objects.deaths`, when it was last told which objects have died


@dataclass
class _Binding:
    """One name in the notebook."""

    identity: object  # of its value, or _ABSENT
    assignments: int  # how often it was assigned, which shows `step = 0` even where `step` was 0 already
    changed: int = 0  # when it was last assigned or deleted
    assigned: int = 0  # like `changed`, but neither a deletion nor a pulled copy of the ranks' work counts
    pulled: bool = False  # its value was pulled from some world's ranks


class Ledger:
    """Owns the slots and twins of one world. Each change to them is one of its methods.

    A slot's state is its `Origin`, and "none" below means that the rank has no slot for the name.

    | From          | To     | When                                                   | Method                  |
    | ------------- | ------ | ------------------------------------------------------ | ----------------------- |
    | any           | COPY   | the notebook's value is sent                           | `note_name_sent`        |
    | any           | COPY   | a cell imports what the notebook has under that name   | `record`                |
    | COPY          | EDITED | the rank reports that it changed an object in it       | `note_edits`            |
    | COPY          | EDITED | it turns out to hold an object that the rank changed   | `note_contents`         |
    | EDITED        | COPY   | it no longer holds any such object                     | `note_contents`         |
    | any           | OWN    | a cell assigns or deletes the name                     | `record`                |
    | all but LOST  | OWN    | the notebook's value was pulled from these ranks       | `disown`                |
    | COPY, EDITED  | OWN    | the rank's value is to stand for the notebook's        | `leave_to_rank`         |
    | any           | OWN    | the value was loaded from a saved folder               | `note_loaded`           |
    | any           | LOST   | only a dead rank, or a world of another size, had it   | `mark_lost`             |
    | any           | LOST   | a late `--everywhere` cell remade a lost name          | `withdraw`              |
    | any           | none   | a late `--everywhere` cell made an outdated value      | `withdraw`              |
    | EDITED, OWN   | LOST   | the rank died                                          | `lose`                  |
    | EDITED, OWN   | none   | the same, but the value was outdated or can be remade  | `lose`                  |
    | COPY          | none   | the rank died, or a shipment took effect only in part  | `lose`, `distrust`      |
    | any           | any    | a snapshot was restored                                | `restore_slot`          |
    | any           | none   | the snapshot had no such name                          | `remove_slot`           |

    When the notebook assigns a name, no slot changes state. The slot's `since` merely falls behind the binding, which
    `is_outdated` detects, and the next cell that reads the name gets the new value.

    A twin has three flags:

    | Flag       | Set by                        | Cleared by                                           |
    | ---------- | ----------------------------- | ---------------------------------------------------- |
    | `held`     | `note_objects_sent`           | `note_dropped`; `note_unsent` enters it cleared      |
    | `edited`   | `note_edits`, `note_compared` | `note_objects_sent`, `note_compared`, `forget_edits` |
    | `diverged` | `withhold_changes`            | `note_objects_sent`                                  |

    Twins are removed by `take_released`, `distrust` and `lose`, and put back by `restore_twins`.
    """

    def __init__(self, size: int) -> None:
        self.ranks = [Holdings() for _ in range(size)]
        self.labels: dict[int, str] = {}  # the variable in which each object was first sent
        self.imported: list[set[object]] = [set() for _ in range(size)]  # what each rank was told to import
        self.stale = Staleness()
        self.trail = Trail()
        self.unpicklable: set[str] = set()  # the ranks' variables that a pull could not bring
        self.split: set[str] = set()  # the ranks' variables that a pull could bring only from all ranks
        self.now = 0
        self.source = object()  # marks the copies that were pulled from these ranks
        self._bindings: dict[str, _Binding] = {}

    # Questions, which change nothing

    def is_outdated(self, name: str, slot: Slot) -> bool:
        """Whether the notebook has a newer say about the name than the slot has.

        A mere copy follows every change of the binding. The rank's own work gives way only to a real assignment, and
        not to a `del` or a pull in the notebook.
        """
        binding = self._bindings[name]
        if slot.origin is Origin.COPY or (slot.origin is Origin.EDITED and not binding.pulled):
            return slot.since < binding.changed
        return slot.since < binding.assigned and binding.identity is not _ABSENT

    def is_written(self, name: str, ranks: Iterable[int]) -> bool:
        """Whether sending the notebook's value could overwrite work of these ranks, or cover up its loss."""
        for rank in ranks:
            slot = self.ranks[rank].slots.get(name)
            if slot is None or slot.origin is Origin.COPY:
                continue
            if slot.origin is Origin.LOST or not (slot.hidden or slot.inert):
                return True
        return False

    def is_held(self, name: str) -> bool:
        """Whether some living rank has assigned the name."""
        slots = filter(None, (holdings.slots.get(name) for holdings in self.ranks))
        return any(slot.origin is Origin.OWN and not slot.deleted for slot in slots)

    def has_written(self, rank: int, name: str) -> bool:
        """Whether the rank has a value of its own under the name."""
        slot = self.ranks[rank].slots.get(name)
        if slot is None or slot.origin not in WRITTEN_BY_RANK:
            return False
        return not (slot.hidden or slot.deleted)

    def is_ranks_work(self, name: str) -> bool:
        """Whether some rank has a value under the name that neither the notebook nor an `--everywhere` cell made."""
        writers = [rank for rank in range(len(self.ranks)) if self.has_written(rank, name)]
        return any(not self.ranks[rank].slots[name].set_up for rank in writers)

    def is_pulled(self, name: str) -> bool:
        return name in self._bindings and self._bindings[name].pulled

    def is_lost(self, rank: int, name: str) -> bool:
        return name in self.ranks[rank].slots and self.ranks[rank].slots[name].origin is Origin.LOST

    def is_copy(self, rank: int, name: str) -> bool:
        return name in self.ranks[rank].slots and self.ranks[rank].slots[name].origin is Origin.COPY

    def lost_names(self, rank: int) -> list[str]:
        """The names that were lost, and that the notebook has not assigned since."""
        slots = self.ranks[rank].slots.items()
        lost = [(name, slot) for name, slot in slots if slot.origin is Origin.LOST]
        return [name for name, slot in lost if not self.is_outdated(name, slot)]

    def contested(self, rank: int) -> list[str]:
        """The names under which the rank keeps an object of its own, although the notebook has assigned them since."""
        names = []
        for name, slot in self.ranks[rank].slots.items():
            if slot.origin is Origin.OWN and not slot.hidden and self.is_outdated(name, slot):
                names.append(name)
        return names

    def in_doubt(self, rank: int) -> set[str]:
        """The notebook's variables that the rank may have changed, and had no time to check."""
        holdings = self.ranks[rank]
        copies = {name: slot for name, slot in holdings.slots.items() if slot.origin is Origin.COPY}
        return {name for name, slot in copies.items() if not holdings.unchecked.isdisjoint(slot.tokens)}

    def use_of(self, rank: int, names: Iterable[str]) -> NameUse:
        """Whose values a cell that reads these names is about to find on the rank."""
        slots = self.ranks[rank].slots
        present = {name for name in slots.keys() & names if not slots[name].hidden}
        own = frozenset(name for name in present if slots[name].origin is Origin.OWN)
        return NameUse(from_notebook=frozenset(present - own), own=own)

    def explain_missing(self, rank: int, name: str, namespace: Namespace) -> str | None:
        """Return a hint for the user, whose cell did not find this name on the rank."""
        slot = self.ranks[rank].slots.get(name)
        if slot is not None and slot.origin is Origin.LOST and not self.is_outdated(name, slot):
            return self._explain_loss(rank, name, namespace)
        if name not in namespace.values:
            return None
        if slot is not None and slot.origin is Origin.OWN and not self.is_outdated(name, slot):
            why = "is a snapshot from the ranks" if self.is_pulled(name) else "is older than the rank's `del`"
            return f"The notebook's `{name}` {why}, and is sent only with --push {name}."
        return f"The notebook has `{name}`, but the cell does not read it by name. Send it with --push {name}."

    def _explain_loss(self, rank: int, name: str, namespace: Namespace) -> str:
        if self.ranks[rank].slots[name].resized:
            cause = "the number of ranks changed"
        else:
            cause = f"rank {rank} was replaced"
        holders = [other for other in range(len(self.ranks)) if self.has_written(other, name)]
        holders = [other for other in holders if not self.ranks[other].slots[name].inert]
        advice = "Assign it again"
        if holders and name not in self.unpicklable | self.split:
            pull = f"%%distributed --ranks {holders[0]} --pull {name}"
            advice = f"To keep rank {holders[0]}'s, run `{pull}` first. Then assign it again"
        if name in namespace.values:
            advice += f", or send the notebook's with --push {name}"
        return f"`{name}` was lost when {cause}. {advice}."

    # What happens in the notebook

    def observe(self, namespace: Namespace) -> None:
        """Advance the clock, and notice what the notebook has assigned since the last cell."""
        self.now += 1
        for name, binding in self._bindings.items():
            identity = _identity(namespace, name)
            assignments = namespace.assignments[name]
            if identity == binding.identity and assignments == binding.assignments:
                continue
            source = notebook_objects.pulled_from(name, identity)
            binding.identity = identity
            binding.assignments = assignments
            binding.changed = self.now
            binding.pulled = source is not None
            self.stale.forget([name])
            if source is self.source:
                self.disown(name)
            elif source is None and identity is not _ABSENT:
                binding.assigned = self.now

    def disown(self, name: str) -> None:
        """Note that the notebook's value was pulled from these ranks, so that it is never sent back over theirs."""
        self.stale.forget([name])
        if name not in self._bindings:
            return
        for holdings in self.ranks:
            slot = holdings.slots.setdefault(name, Slot(Origin.OWN, self.now))
            # A copy that was outdated before the pull must not come to pass for the rank's own work.
            if slot.origin in FROM_NOTEBOOK and slot.since < self._bindings[name].assigned:
                holdings.to_hide.add(name)
            if slot.origin is not Origin.LOST:
                slot.origin = Origin.OWN
            slot.since = self.now
            slot.shadow = None

    def take_stale(self, names: Iterable[str], assignments: Mapping[str, int]) -> set[str]:
        """Return those of the notebook's variables that the ranks have a newer value of. Each is returned only once."""
        stale = set()
        for name in self.stale.among(names):
            binding = self._bindings.get(name)
            if binding is None or (binding.assignments == assignments.get(name, 0) and binding.identity is not _ABSENT):
                stale.add(name)
        self.stale.forget(stale)
        return stale

    # Before a cell: comparing the two sides

    def note_compared(self, rank: int, asked: Iterable[int], changed: Set[int]) -> None:
        """The rank was asked about some objects, and said which of them it has changed."""
        twins = self.ranks[rank].twins
        for token in asked:
            twins[token].edited = token in changed

    def note_dropped(self, rank: int, tokens: Iterable[int]) -> None:
        """The rank has let go of these objects, so a shipment can neither refer to them nor patch them."""
        for twin in filter(None, map(self.ranks[rank].twins.get, tokens)):
            twin.held = False

    def withhold_changes(self, rank: int, tokens: Iterable[int], nodes: Mapping[int, ObjectNode]) -> None:
        """Count the notebook's changes to these objects as delivered, so that the rank keeps its own versions."""
        for token in tokens:
            twin = self.ranks[rank].twins[token]
            twin.node = nodes[token]
            twin.synced = self.now
            twin.diverged = True

    def forget_edits(self, rank: int, tokens: Iterable[int]) -> None:
        """Stop protecting the rank's changes to these objects."""
        for token in tokens:
            self.ranks[rank].twins[token].edited = False

    def set_shadow(self, rank: int, name: str, digest: int | None) -> None:
        """Remember the notebook's value of a name that the rank has rebound, to notice if it changes in place."""
        self.ranks[rank].slots[name].shadow = digest

    def leave_to_rank(self, rank: int, name: str, shadow: int | None, namespace: Namespace) -> None:
        """Let the value that the rank has stand for the notebook's present one."""
        inert = self.ranks[rank].slots[name].inert
        self._set_slot(rank, name, Slot(Origin.OWN, self.now, inert=inert, shadow=shadow), namespace)

    # Before a cell: entering the shipment

    def note_objects_sent(
        self,
        rank: int,
        nodes: Mapping[int, ObjectNode],
        *,
        arrivals: Set[int],
        patched: Set[int],
        replaced: Set[int],
        held: Set[int],
    ) -> None:
        """A shipment brings the `arrivals` whole, and updates others. `held` are the objects that the rank keeps."""
        holdings = self.ranks[rank]
        for token in arrivals | patched | replaced:
            if token in replaced:
                replaced_at = self.now
            elif token in holdings.twins:
                replaced_at = holdings.twins[token].replaced
            else:
                replaced_at = 0
            is_held = token in arrivals or token in held
            holdings.twins[token] = Twin(nodes[token], self.now, replaced_at, is_held)
        holdings.lost -= arrivals

    def note_unsent(self, rank: int, tokens: set[int], nodes: Mapping[int, ObjectNode]) -> None:
        """Enter those of these objects that have no twin, such as a list that its owner's pickle copies.

        Should the notebook change one of them, the entry shows that whatever holds it must be sent again.
        """
        twins = self.ranks[rank].twins
        for token in tokens - twins.keys():
            twins[token] = Twin(nodes[token], self.now, held=False)

    def label_objects(self, tokens: Iterable[int], label: str, namespace: Namespace) -> None:
        """Choose what messages call these objects. An earlier label stays for as long as that variable exists."""
        labels = self.labels
        for token in tokens:
            if token not in labels or labels[token] not in namespace.values:
                labels[token] = label

    def note_name_sent(self, rank: int, name: str, namespace: Namespace) -> None:
        value = namespace.values[name]
        inert = type(value) in ATOMS or definitions.import_path(value) is not None
        self._set_slot(rank, name, Slot(Origin.COPY, self.now, inert=inert), namespace)

    def note_visible(self, rank: int, tokens: Set[int], quiet_period: int) -> None:
        """The rank's next cell can see these objects. They add up over the cells of one quiet period."""
        holdings = self.ranks[rank]
        if not quiet_period or quiet_period != holdings.quiet:
            holdings.quiet = quiet_period
            holdings.seen = set()
        holdings.seen |= tokens

    def note_imports(self, rank: int, imports: Iterable[object]) -> None:
        self.imported[rank].update(imports)

    def take_hidden(self, rank: int, spared: Set[str]) -> tuple[str, ...]:
        """Return the names to take from a rank, so that `eval` finds no outdated value and any assignment shows.

        An object that the rank made stays until a cell reads the name, so that it can still be pulled. So does an
        edited copy whose name is among the `spared`.
        """
        holdings = self.ranks[rank]
        hidden = holdings.to_hide
        holdings.to_hide = set()
        for name, slot in holdings.slots.items():
            if slot.hidden:
                continue
            if slot.origin is Origin.EDITED and name in spared:
                continue
            if slot.origin is Origin.OWN and not slot.inert:
                continue
            if self.is_outdated(name, slot):
                slot.hidden = True
                hidden.add(name)
        return tuple(hidden)

    def take_released(self, rank: int) -> tuple[int, ...]:
        """Remove the twins of the objects that have died in the notebook, and return their tokens."""
        holdings = self.ranks[rank]
        if holdings.deaths_seen == notebook_objects.deaths:
            return ()
        holdings.deaths_seen = notebook_objects.deaths
        released = tuple(token for token in holdings.twins if known_objects.get(token) is None)
        for token in released:
            del holdings.twins[token]
            self.labels.pop(token, None)
        return released

    # After a cell

    def record(self, rank: int, writes: m.Writes, assigned: frozenset[str], namespace: Namespace) -> list[str]:
        """Enter the names that a cell wrote on a rank, and return those that are now the rank's own.

        `writes` has what the rank saw change. `assigned` has what the cell's source surely assigns, and so adds the
        names that were assigned the very object that they had.
        """
        own = []
        for name in {*writes.bound, *writes.deleted, *assigned} - RANK_NAMES:
            slot = self._slot_after_write(rank, name, writes, namespace)
            if slot is None:
                continue
            self._set_slot(rank, name, slot, namespace)
            if slot.origin is Origin.OWN:
                own.append(name)
                is_import = bool(writes.bound.get(name))
                if not is_import and name not in writes.deleted:
                    self.stale.changed.add(name)
        return own

    def _slot_after_write(self, rank: int, name: str, writes: m.Writes, namespace: Namespace) -> Slot | None:
        """Return None if the old slot stays."""
        notebooks_value = namespace.values.get(name)
        old = self.ranks[rank].slots.get(name)
        has_same_object = name not in writes.bound and name not in writes.deleted
        if has_same_object and old is not None:
            if old.inert and old.origin is Origin.COPY and type(notebooks_value) not in ATOMS:
                return None  # The cell repeated one of the notebook's imports.
            return Slot(Origin.OWN, self.now, inert=old.inert)
        import_path = writes.bound.get(name)
        if import_path is not None and import_path == definitions.import_path(notebooks_value):
            return Slot(Origin.COPY, self.now, inert=True)  # Both sides imported the same thing.
        inert = import_path is not None or name in writes.atoms
        return Slot(Origin.OWN, self.now, inert=inert, deleted=name in writes.deleted)

    def note_contents(self, rank: int, name: str, tokens: set[int], *, whole: bool) -> None:
        """A cell could see these objects of a variable, which are all of them if `whole` is true."""
        holdings = self.ranks[rank]
        slot = holdings.slots.get(name)
        if slot is None or slot.inert:
            return
        slot.tokens = tokens if whole else slot.tokens | tokens
        if slot.origin not in FROM_NOTEBOOK:
            return
        if any(twin.edited for twin in filter(None, map(holdings.twins.get, slot.tokens))):
            slot.origin = Origin.EDITED
        elif slot.origin is Origin.EDITED:  # The two sides have come to agree.
            self.stale.forget([name])
            slot.origin = Origin.COPY

    def note_edits(self, rank: int, edits: m.Edits) -> None:
        """The rank has changed these objects in place, and so every variable that holds one."""
        holdings = self.ranks[rank]
        if edits.complete:
            holdings.unchecked.clear()
        if not edits.changed:
            return
        for token in edits.changed & holdings.twins.keys():
            holdings.twins[token].edited = True
            self.trail.edits.add(Edit(self.trail.now, token, self.labels.get(token, "")))
        for name, slot in holdings.slots.items():
            if slot.origin is Origin.COPY and not edits.changed.isdisjoint(slot.tokens):
                _log.debug("Rank %s has changed `%s` in place.", rank, name)
                slot.origin = Origin.EDITED
                self.stale.changed.add(name)

    def note_unchecked(self, rank: int, tokens: Set[int]) -> None:
        """The rank will tell later whether it changed these objects."""
        self.ranks[rank].unchecked |= tokens

    def note_read(self, rank: int, names: Set[str], quiet_period: int) -> None:
        """A cell has read these names. Later cells of the same quiet period need not check them, unless that is 0."""
        slots = self.ranks[rank].slots
        for name in names & slots.keys():
            slot = slots[name]
            slot.current = quiet_period
            if slot.origin in WRITTEN_BY_RANK and not slot.inert:
                self.stale.used.add(name)

    def note_setup(self, rank: int, number: int) -> None:
        """The rank runs the `--everywhere` cell with this number."""
        self.ranks[rank].setups.add(number)

    def mark_as_set_up(self, rank: int, names: Set[str]) -> None:
        """An `--everywhere` cell made these names, so they are not lost if the rank dies."""
        for name in names & self.ranks[rank].slots.keys():
            self.ranks[rank].slots[name].set_up = True
        self.stale.forget(names)

    # After a fault

    def lose(self, rank: int) -> None:
        """Start the record of a dead rank over.

        What it had written is marked as lost. Otherwise the next cell would silently get the notebook's older value.
        """
        old = self.ranks[rank]
        edited = {token for token, twin in old.twins.items() if twin.edited}
        new = Holdings(lost=old.lost | edited)
        for name, slot in old.slots.items():
            if slot.deleted:
                new.slots[name] = slot
            elif slot.origin is not Origin.COPY and not slot.set_up and not self.is_outdated(name, slot):
                new.slots[name] = Slot(Origin.LOST, self.now, hidden=True, resized=slot.resized)
        self.ranks[rank] = new
        self.imported[rank] = set()
        _log.debug("Rank %s starts over, and has lost %s.", rank, self.lost_names(rank))

    def mark_lost(self, rank: int, name: str, namespace: Namespace, *, resized: bool = False) -> None:
        """Keep the notebook's value from the rank, because a newer one has been lost."""
        _log.debug("`%s` counts as lost on rank %s.", name, rank)
        self._set_slot(rank, name, Slot(Origin.LOST, self.now, hidden=True, resized=resized), namespace)
        self.ranks[rank].to_hide.add(name)

    def withdraw(self, rank: int, name: str, *, lost: bool) -> None:
        """Take away a value that a late run of an `--everywhere` cell made, and that is out of date."""
        _log.debug("`%s` is withdrawn from rank %s (lost: %s).", name, rank, lost)
        holdings = self.ranks[rank]
        holdings.to_hide.add(name)
        if lost:
            holdings.slots[name] = Slot(Origin.LOST, self.now, hidden=True)
        else:
            holdings.slots.pop(name, None)

    def distrust(self, rank: int) -> None:
        """A shipment took effect only in part, so whatever came from the notebook is to be sent anew."""
        holdings = self.ranks[rank]
        copies = [name for name, slot in holdings.slots.items() if slot.origin is Origin.COPY]
        _log.debug("Rank %s did not commit its shipment, so its copies are distrusted: %s.", rank, copies)
        holdings.twins.clear()
        for name in copies:
            del holdings.slots[name]
            holdings.to_hide.add(name)

    # Restoring stored state

    def go_on_from(self, other: "Ledger") -> None:
        """Take over the notebook's side from the ledger of a world whose variables these ranks are about to get."""
        self.labels = other.labels
        self.stale = other.stale
        self.trail = other.trail
        self.source = other.source
        self.now += other.now
        self._bindings |= other._bindings

    def own_slot(self, *, inert: bool = False, deleted: bool = False) -> Slot:
        """Return a slot for `restore_slot` that outranks all that the notebook has assigned so far."""
        return Slot(Origin.OWN, self.now, inert=inert, deleted=deleted)

    def reclaimed_slot(self, stored: Slot) -> Slot:
        """Like `own_slot`, for a stored value that is to take the place of the notebook's newer one again."""
        return replace(stored, origin=Origin.OWN, since=self.now, shadow=None)

    def restore_slot(self, rank: int, name: str, stored: Slot, namespace: Namespace) -> None:
        """Enter a copy of the slot, so that later cells do not change the snapshot that it belongs to."""
        self._set_slot(rank, name, replace(stored), namespace)

    def remove_slot(self, rank: int, name: str) -> None:
        self.ranks[rank].slots.pop(name, None)

    def note_loaded(self, rank: int, name: str, namespace: Namespace, *, inert: bool) -> None:
        """The rank has a value from a saved folder, which is newer than the notebook's."""
        self._set_slot(rank, name, self.own_slot(inert=inert), namespace)
        self.stale.changed.add(name)

    def restore_twins(self, rank: int, stored: Mapping[int, Twin], *, held: Set[int], released: Iterable[int]) -> None:
        """Enter a snapshot's twins. The restore took the `released` objects from the rank, and gave it the `held`."""
        holdings = self.ranks[rank]
        for token in released:
            holdings.twins.pop(token, None)
        for token, twin in stored.items():
            if token in held or token not in holdings.twins:
                holdings.twins[token] = replace(twin, held=token in held)
        holdings.lost -= held

    def recheck_all(self, rank: int) -> None:
        """The rank's objects have changed outside a cell, so nothing that an earlier cell found out still holds."""
        holdings = self.ranks[rank]
        holdings.quiet = 0
        holdings.deaths_seen = -1
        for slot in holdings.slots.values():
            slot.current = 0

    def _set_slot(self, rank: int, name: str, slot: Slot, namespace: Namespace) -> None:
        """Enter a slot, and from now on follow what the notebook assigns to its name."""
        self.ranks[rank].slots[name] = slot
        self.ranks[rank].to_hide.discard(name)
        self.follow_name(name, namespace)

    def follow_name(self, name: str, namespace: Namespace) -> None:
        """From now on, notice what the notebook assigns to this name."""
        if name not in self._bindings:
            identity = _identity(namespace, name)
            pulled = notebook_objects.pulled_from(name, identity) is not None
            self._bindings[name] = _Binding(identity, namespace.assignments[name], pulled=pulled)


def _identity(namespace: Namespace, name: str) -> object:
    if name not in namespace.values:
        return _ABSENT
    return notebook_objects.identity(namespace.values[name])
