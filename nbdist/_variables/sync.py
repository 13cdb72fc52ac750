"""Brings the ranks' variables up to date for one cell, and enters in the ledger what the cell wrote.

`Sync.prepare` starts from the `Needs` of the cell, and takes four steps:

1. Compare. `conflicts.py` finds the objects that are out of date on each rank, and refuses if both sides changed one.
2. Plan. Each rank gets a `PackingList` of the names to bind and the objects to patch or replace (`changes.py`).
3. Stage. Each distinct list is pickled once (`shipment.py`), and the ranks unpickle it and hold it aside.
4. Commit. The ledger is updated, and each rank gets a `Preamble`, which it acts on just before it runs the cell.

A staged shipment takes effect only with the cell itself. So if a value cannot be pickled, or one rank cannot unpickle
it, no rank's variables have changed. After the cell, `Sync.record` takes in each rank's report.

A token is a number that means the same object on both sides. In the ledger, a slot describes one name on a rank and a
twin one object; `ledger.py` explains their flags. Atoms are numbers, strings and the like, which cannot change. In a
quiet period no code of the user's has run in the notebook, so `Needs` skips the names that an earlier cell brought up
to date. Otherwise it scans them, and the objects that it meets are `covered`. `neighbours` share memory with those.
"""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .._base import text
from .._base.errors import TransferError
from .._pool.pool import Died, Pool, successes
from .._protocol import messages as m
from .._protocol.spill import Spill
from .._serialize import definitions
from . import changes, places, shipment
from .blocks import ATOMS
from .conflicts import ConflictCheck, DueObjects
from .ledger import WRITTEN_BY_RANK, Ledger
from .needs import Action, Needs
from .shipment import PackingList

_log = logging.getLogger(__name__)

_BYTES_WORTH_A_NOTE = 32 << 20


class _StagedShipment(NamedTuple):
    """What one rank has unpickled, and holds until the cell runs."""

    packing: PackingList
    arrivals: set[int]  # the objects that the pickle holds whole
    size: int  # in bytes


class Sync:
    """Serves one cell."""

    def __init__(self, ledger: Ledger, pool: Pool, needs: Needs, spill: Spill) -> None:
        self.needs = needs
        self._ledger = ledger
        self._pool = pool
        self._spill = spill
        self._ranks = needs.ranks
        self._namespace = needs.namespace
        self._conflicts = ConflictCheck(ledger, pool, needs)
        self._visible: dict[int, set[int]] = {}  # by rank, the objects that the cell can see

    def leave_to_ranks(self, names: Iterable[str]) -> None:
        """Take both sides to agree on these names, so that neither value is sent or counts as a conflict.

        That is so after an `--everywhere` cell has run on both, and after `--push` has loaded a parallel model.
        """
        for name in self._namespace.values.keys() & names:
            tokens = self.needs.scan.tokens_in(self._namespace.values[name])
            for rank in self._ranks:
                slot = self._ledger.ranks[rank].slots.get(name)
                if slot is None or slot.hidden:
                    continue
                shadow = None
                if not slot.inert and not self._ledger.is_pulled(name):
                    shadow = self._conflicts.digest(name)
                self._ledger.leave_to_rank(rank, name, shadow, self._namespace)
                self._conflicts.withhold_changes(rank, tokens)

    def prepare(
        self, needed: tuple[int, ...], stores: frozenset[str], only_pulled: set[str], *, is_in_pause: bool
    ) -> dict[int, m.Preamble]:
        """Stage what the ranks lack, and return each rank's preamble.

        `needed` are the tokens of the definitions that a function call refers to; a cell has none. `stores` are the
        names that the code may assign.
        `only_pulled` are the names that are pulled afterwards, and that the cell itself does not use.
        """
        staged = None
        # A rank may turn out to have dropped an object that its shipment refers to. The next round sends that too.
        # Each further round marks at least one more object as dropped, so the loop ends.
        while staged is None:
            due = self._conflicts.find_due(only_pulled)
            staged = self._stage({rank: self._plan(rank, needed, due[rank]) for rank in self._ranks})
        self._refuse_to_lose_edits(staged, only_pulled)
        self._note_overwritten(staged)
        self._note_stranded(self._stranded_labels(staged))
        self._note_large_shipment(staged)

        unread_stores = stores - self.needs.names.keys()
        preambles = {}
        for rank in self._ranks:
            self._enter_shipment(rank, staged[rank])
            # A cell that pauses goes on using its values, even if the notebook has newer ones.
            hide = () if is_in_pause else self._ledger.take_hidden(rank, spared=only_pulled)
            preambles[rank] = self._preamble(rank, staged[rank].packing, unread_stores, hide)
        return preambles

    def record(self, rank: int, writes: m.Writes, assigned: frozenset[str] | None, finished: bool = True) -> None:
        """Enter what the cell did on one rank.

        `assigned` are the names that the cell's source surely assigns, or None if the cell failed on the rank.
        `finished` is false if the rank died or was killed, so that `writes` is only a guess.
        """
        ledger = self._ledger
        self._note_stranded({ledger.labels.get(token, "a value") for token in writes.stranded})
        for value in self.needs.values(rank):
            ledger.note_contents(rank, value.label, value.tokens, whole=value.label in self.needs.variables)

        if not writes.edits.complete:
            # A skipped name was not scanned. It may lead to anything that this quiet period's cells have seen.
            reachable = ledger.ranks[rank].seen if self.needs.skipped else self._visible.get(rank, set())
            ledger.note_unchecked(rank, reachable)
        ledger.note_edits(rank, m.Edits(writes.edits.changed, complete=writes.edits.complete and finished))

        # A cell that failed vouches for nothing, so the next one scans these names again.
        quiet_period = 0 if assigned is None else self._namespace.quiet
        ledger.note_read(rank, self.needs.names.keys(), quiet_period)
        for name in ledger.record(rank, writes, assigned or frozenset(), self._namespace):
            if type(self._namespace.values.get(name)) not in ATOMS and not ledger.is_pulled(name):
                ledger.set_shadow(rank, name, self._conflicts.digest(name))

    # Planning

    def _plan(self, rank: int, needed: tuple[int, ...], due: DueObjects) -> PackingList:
        twins = self._ledger.ranks[rank].twins
        nodes = {}
        if due.tokens:
            nodes = {token: self.needs.scan.nodes[token] for token in self.needs.covered}
        updates = changes.updates(due.tokens, due.unpatchable, nodes, twins)
        held = frozenset(token for token in self.needs.covered & twins.keys() if twins[token].held) - updates.replaced
        names = frozenset(name for name in self.needs.variables if self._must_bind(rank, name, updates))
        # Definitions that the rank has are listed too, so that it cannot drop them before the task is unpickled.
        unnamed = frozenset(needed) | (self.needs.blocks(rank) - held)
        return PackingList(names=names, unnamed=unnamed, updates=updates, held=held)

    def _must_bind(self, rank: int, name: str, updates: changes.Updates) -> bool:
        """Whether the rank's variable must be assigned. A patch needs no assignment, but a replaced object does."""
        action = self.needs.action(rank, name)
        if action is not Action.REFRESH:
            return action is Action.SEND
        holdings = self._ledger.ranks[rank]
        roots = self.needs.variables[name].roots
        if not updates.replaced.isdisjoint(roots):
            return True
        # An earlier cell may have replaced the object while it read it under another name.
        return changes.any_replaced_since(roots, holdings.slots[name].since, holdings.twins)

    # Staging

    def _stage(self, packing_lists: Mapping[int, PackingList]) -> dict[int, _StagedShipment] | None:
        """Have the ranks unpickle their shipments. Return None if one lacked an object that its shipment refers to."""
        to_send = {rank: packing for rank, packing in packing_lists.items() if packing}
        packed: dict[PackingList, shipment.PackedShipment] = {}
        try:
            for packing in set(to_send.values()):
                self._pool.job.check()
                packed[packing] = self._pack(packing)
            self._pool.job.check()
            answers = self._pool.ask({rank: packed[packing].request for rank, packing in to_send.items()})
        finally:
            for pickled in packed.values():
                pickled.request.parcel.discard()

        if not self._check_staging(to_send, answers):
            _log.debug("A rank has dropped an object that its shipment refers to, so the shipment is made again.")
            return None
        staged = {}
        for rank, packing in packing_lists.items():
            if packing:
                staged[rank] = _StagedShipment(packing, packed[packing].arrivals, packed[packing].size)
            else:
                staged[rank] = _StagedShipment(packing, arrivals=set(), size=0)
        _log_shipments(to_send, packed)
        return staged

    def _pack(self, packing: PackingList) -> shipment.PackedShipment:
        try:
            return shipment.pack(packing, self._namespace.values, self.needs.scan, self.needs.neighbours, self._spill)
        except Exception as error:
            raise shipment.cannot_pickle(self._contents(packing), error) from None

    def _check_staging(self, sent: Mapping[int, PackingList], answers: Mapping[int, m.Staged | m.Failure]) -> bool:
        """Raise if a rank failed or died, or the user interrupted. Return whether all have staged their shipments."""
        replies = successes(answers)
        if self._pool.job.interrupts or len(replies) < len(sent):
            self._pool.ask(dict.fromkeys(replies, m.Unstage()))
        if self._pool.dead():
            raise Died
        for rank, reply in replies.items():
            self._ledger.note_dropped(rank, reply.dropped)
        self._pool.job.check()
        for rank, answer in answers.items():
            if isinstance(answer, m.Failure):
                reason = f"{answer.kind}: {answer.message}"
                raise shipment.cannot_unpickle(self._contents(sent[rank]), reason, self._pool, rank, self._spill)
        return all(reply.ok for reply in replies.values())

    def _contents(self, packing: PackingList) -> list[tuple[str, Any]]:
        """The values that a shipment carries in whole or in part, each with its label, for messages."""
        carried = packing.updates.patched | packing.unnamed
        names = []
        for name, variable in self.needs.variables.items():
            if name in packing.names or carried & variable.tokens:
                names.append(name)
        contents = [(name, self._namespace.values[name]) for name in names]

        reached = {}
        for rank in self._ranks:
            reached.update({value.label: value for value in self.needs.values(rank) if carried & value.tokens})
        for label, value in reached.items():
            if label not in names:
                contents += [(label, self.needs.scan.objects[root]) for root in value.roots]
        return contents

    def _refuse_to_lose_edits(self, staged: Mapping[int, _StagedShipment], only_pulled: set[str]) -> None:
        """Raise if a rank has changed an object and then let go of it, and the notebook's older one is to arrive.

        The cell would silently go on from the older state. The edit is forgotten here, so the next try goes through.
        """
        labels: set[str] = set()
        for rank, sent in staged.items():
            twins = self._ledger.ranks[rank].twins
            edited = [token for token in sent.arrivals & twins.keys() if twins[token].edited]
            gone = {token for token in edited if not twins[token].held}
            if gone:
                labels |= {value.label for value in self.needs.values(rank) if gone & value.tokens}
                self._ledger.forget_edits(rank, gone)
        labels = labels - self.needs.pushed - only_pulled
        if not labels:
            return
        _log.debug("The ranks have changed and then dropped an object in %s.", sorted(labels))
        self._ledger.trail.note_conflict(labels)
        self._pool.ask_all({rank: m.Unstage() for rank, sent in staged.items() if sent.packing})
        raise TransferError(
            f"The ranks changed an object in {text.names(labels)} and then let go of it, and the notebook's "
            "copy lacks that change. The cell did not run.\nTo use the notebook's copy, run the cell again."
        )

    # Notes to the user

    def _note_overwritten(self, staged: Mapping[int, _StagedShipment]) -> None:
        overwritten = {rank: self._overwritten_names(rank, sent.packing) for rank, sent in staged.items()}
        for names, ranks in text.alike(overwritten).items():
            if names:
                self._pool.job.note(f"The notebook's {text.names(names)} replaced what {text.who(ranks)} had written.")

    def _overwritten_names(self, rank: int, packing: PackingList) -> frozenset[str]:
        slots = self._ledger.ranks[rank].slots
        names = set()
        for name in packing.names & slots.keys():
            if slots[name].origin not in WRITTEN_BY_RANK:
                continue
            is_import = slots[name].inert and definitions.import_path(self._namespace.values[name])
            if not is_import:
                names.add(name)
        return frozenset(names)

    def _stranded_labels(self, staged: Mapping[int, _StagedShipment]) -> set[str]:
        """The values that need replacing, and that the cell reaches only through an object that the rank made.

        Such a value is stranded: no name or patch can lead the rank's object to the replacement.
        """
        labels = set()
        for rank, sent in staged.items():
            twins = self._ledger.ranks[rank].twins
            left_behind = {token for token in sent.packing.updates.replaced - sent.arrivals if twins[token].held}
            for value in self.needs.values(rank):
                if value.label not in self.needs.variables and not left_behind.isdisjoint(value.roots):
                    labels.add(value.label)
        return labels

    def _note_stranded(self, labels: set[str]) -> None:
        if labels:
            self._pool.job.note(
                f"{text.names(labels)} changed in the notebook, but cannot be updated in place. "
                "Objects that hold it on the ranks keep the old value."
            )

    def _note_large_shipment(self, staged: Mapping[int, _StagedShipment]) -> None:
        largest = max(staged.values(), key=lambda sent: sent.size)
        if largest.size >= _BYTES_WORTH_A_NOTE:
            labels = {label for label, value in self._contents(largest.packing) if not definitions.import_path(value)}
            labels = set(map(places.label, labels))
            self._pool.job.note(f"Sent {text.names(labels)} from the notebook ({text.size(largest.size)}).")

    # Committing

    def _enter_shipment(self, rank: int, sent: _StagedShipment) -> None:
        ledger = self._ledger
        nodes = self.needs.scan.nodes
        packing = sent.packing
        ledger.note_objects_sent(
            rank,
            nodes,
            arrivals=sent.arrivals,
            patched=packing.updates.patched,
            replaced=packing.updates.replaced,
            held=packing.held,
        )
        if not packing:
            return
        for value in self.needs.values(rank):
            ledger.note_unsent(rank, value.tokens, nodes)
            ledger.label_objects(value.tokens, value.label, self._namespace)
        for name in packing.names:
            ledger.note_name_sent(rank, name, self._namespace)
        self._note_deliveries(rank, sent)

    def _note_deliveries(self, rank: int, sent: _StagedShipment) -> None:
        trail = self._ledger.trail
        for name in sent.packing.names:
            trail.note_delivery(name, is_current=True)
        updated = sent.arrivals | sent.packing.updates.patched | sent.packing.updates.replaced
        for value in self.needs.values(rank):
            if not updated.isdisjoint(value.tokens):
                # Otherwise the cell reached it through a rank's object, and the label may be a name that it once had.
                trail.note_delivery(value.label, is_current=value is self.needs.variables.get(value.label))

    def _preamble(
        self, rank: int, packing: PackingList, unread_stores: frozenset[str], hide: tuple[str, ...]
    ) -> m.Preamble:
        """Tell a rank what to do before the cell, and what to look for after it. The ledger takes that as done."""
        ledger = self._ledger
        self._visible[rank] = self.needs.visible_tokens(rank)
        ledger.note_visible(rank, self._visible[rank], self._namespace.quiet)
        watch = self._objects_to_watch(rank)

        # If the notebook has assigned or changed a name, it matters whether the cell assigns it too, even to the same
        # object. To see that, the rank unbinds the names in `aside` during the cell.
        contested = ledger.contested(rank)
        slots = ledger.ranks[rank].slots
        aside = []
        for name in unread_stores:
            is_hidden = name in slots and slots[name].hidden  # A preloaded name has its first value again.
            if is_hidden or name in contested or self._conflicts.has_changed_under_shadow(rank, name):
                aside.append(name)

        imports = self.needs.imports() - ledger.imported[rank]
        # These are modules that register something with a package, and that the rank imports along with it.
        extensions = tuple(pair for pair in self._namespace.imports if pair not in ledger.imported[rank])
        ledger.note_imports(rank, (*imports, *extensions))
        return m.Preamble(
            commit=bool(packing),
            hide=hide,
            release=ledger.take_released(rank),
            imports=tuple(sorted(imports)),
            extensions=extensions,
            contested=tuple(contested),
            aside=tuple(aside),
            watch=watch,
            quiet=self._namespace.quiet,
            watch_again=bool(self.needs.skipped),
            holders=self._possible_holders(rank) if packing.updates.replaced else (),
        )

    def _objects_to_watch(self, rank: int) -> tuple[int, ...]:
        """The objects that the cell could change, apart from those that the rank is known to have changed."""
        twins = self._ledger.ranks[rank].twins
        watched = []
        for token in self._visible[rank]:
            twin = twins.get(token)
            if twin is not None and twin.held and not twin.edited:
                watched.append(token)
        return tuple(watched)

    def _possible_holders(self, rank: int) -> tuple[str, ...]:
        """The rank's variables that may go on holding an object after a shipment has replaced it."""
        names = []
        for name, slot in self._ledger.ranks[rank].slots.items():
            if slot.origin in WRITTEN_BY_RANK and not slot.inert:
                names.append(name)
        return tuple(names)


def _log_shipments(sent: Mapping[int, PackingList], packed: Mapping[PackingList, shipment.PackedShipment]) -> None:
    if not _log.isEnabledFor(logging.DEBUG):
        return
    for packing, pickled in packed.items():
        _log.debug(
            "Ranks %s staged %s bytes: the names %s, and %s new, %s patched and %s replaced objects.",
            [rank for rank in sent if sent[rank] == packing],
            pickled.size,
            sorted(packing.names),
            len(pickled.arrivals),
            len(packing.updates.patched),
            len(packing.updates.replaced),
        )
